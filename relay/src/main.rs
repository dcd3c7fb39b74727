use std::process::ExitCode;

use booblik_relay::edge::{app, usage};

fn main() -> ExitCode {
    let (command, cli) = usage::read(std::env::args_os().skip(1));
    app::main(&command, &cli, app::relay)
}
