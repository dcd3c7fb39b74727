//! `booblik-sim victim` alone, since tests get the path of their own package's binaries only.

use booblik_sim::real::victim::Victim;
use clap::Parser;

#[derive(Parser)]
enum Command {
    Victim(Victim),
}

fn main() -> std::process::ExitCode {
    let Command::Victim(victim) = Command::parse();
    victim.main()
}
