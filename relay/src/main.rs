use std::process::ExitCode;

use booblik_relay::edge::app;
use booblik_relay::edge::cli::Cli;

fn main() -> ExitCode {
    let cli = Cli::read(std::env::args_os().skip(1));
    app::main(&cli, app::ports(&cli), app::member_ports(&cli, cli.dial()))
}
