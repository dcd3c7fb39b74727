//! The commands beside `run`. Each asks once and gives up, where the relay would keep trying.
//! They return whether all is well, and print their results to standard output.

mod check;
mod halts;
mod inspector;
mod offsets;
mod scan;
mod verify;

use std::io::{self, Write};

use serde_json::json;

pub(super) use self::check::check;
pub(super) use self::offsets::offsets;
pub(super) use self::verify::verify;
use super::cli::Cli;
use super::command_line::Output;
use super::http;
use crate::core::Result;

/// For a container's health check, where there is no other client.
pub(super) async fn health(cli: &Cli, output: Output) -> Result<bool> {
    http::ask(cli, "/health").await?;
    if output.json {
        print(json!({"ok": true}));
    }
    Ok(true)
}

/// Under `--json`, the one object of a command that could not finish.
pub(super) fn print_failure(reason: &str) {
    print(json!({"ok": false, "error": reason}));
}

/// A reader that has seen enough, such as `head`, is no error.
fn print(line: impl std::fmt::Display) {
    writeln!(io::stdout(), "{}", line.to_string().replace(char::is_control, " ")).ok();
}

/// Every column but the last is set to the right.
fn print_table<const N: usize>(head: [&str; N], rows: impl Iterator<Item = [String; N]>) {
    let rows: Vec<_> = std::iter::once(head.map(str::to_owned)).chain(rows).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].len()).max().filter(|_| column + 1 < N);
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:>width$}")).collect();
        print(cells.join("  ").trim_end());
    }
}

fn cell(number: Option<u64>) -> String {
    number.map_or("-".to_owned(), |number| number.to_string())
}
