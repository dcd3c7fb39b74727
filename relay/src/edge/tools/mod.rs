//! The commands beside `run`. Each asks once and gives up, where the relay would keep trying.
//! They return whether all is well, and print their results to standard output.

mod check;
mod offsets;
mod peers;
mod scan;
mod verify;

use std::io::{self, Write};

pub(super) use self::check::check;
pub(super) use self::offsets::offsets;
pub(super) use self::verify::verify;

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
