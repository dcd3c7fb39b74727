use std::process::ExitCode;

use booblik_relay::app::command_line::{self, Routes};
use booblik_relay::app::process;

fn main() -> ExitCode {
    match command_line::read_routes(std::env::args_os().skip(1)) {
        (command, Routes::One(cli)) => {
            process::main(&command, &cli, async |route| route.run(&cli.wiring()).await)
        }
        (command, Routes::Many(config)) => process::main_of_many(&command, *config),
    }
}
