use std::process::ExitCode;

use booblik_relay::app::{command_line, process};

fn main() -> ExitCode {
    let (command, cli) = command_line::read(std::env::args_os().skip(1));
    process::main(&command, &cli, async |route| route.run(&cli.wiring()).await)
}
