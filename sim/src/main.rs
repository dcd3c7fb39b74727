use std::process::ExitCode;

use anyhow::Context;
use booblik_sim::broker::{Broker, DEFAULT_SEGMENT_BYTES, Server, is_topic_name};
use booblik_sim::bugs::Bug;
use booblik_sim::demo;
use booblik_sim::victim::Victim;
use clap::Parser;
use clap::builder::RangedU64ValueParser;

/// Shows that booblik-relay loses nothing. Exits 1 when a guarantee is broken.
#[derive(Parser)]
#[command(name = "booblik-sim", version)]
enum Command {
    /// Kill the real relay between flush and checkpoint, restart it, and count what arrived
    Demo {
        /// Plant a bug in the relay
        #[arg(long)]
        bug: Option<Bug>,
    },
    /// Serve a booblik broker that keeps its records in memory
    Broker {
        /// The address to listen on; port 0 takes any free one
        #[arg(long, default_value = "127.0.0.1:9092")]
        listen: String,
        /// Topics and their partition counts, such as a:3,b:1
        #[arg(long, required = true, value_delimiter = ',', value_parser = topic)]
        topics: Vec<(String, u16)>,
        /// The size of a segment, which no record can exceed
        #[arg(long, default_value_t = DEFAULT_SEGMENT_BYTES, value_parser = RangedU64ValueParser::<usize>::new().range(9..1 << 31))]
        segment_bytes: usize,
        /// Drop a partition's oldest segments while it is larger than this [default: keep all]
        #[arg(long)]
        retention_bytes: Option<usize>,
    },
    /// The child process of the crash harness
    #[command(hide = true)]
    Victim(Victim),
}

fn topic(text: &str) -> Result<(String, u16), &'static str> {
    let (name, count) = text.split_once(':').unwrap_or((text, "1"));
    if !is_topic_name(name.trim()) {
        return Err("a topic's name is 1 to 249 letters, digits, '.', '_' or '-'");
    }
    let count = count.trim().parse().ok().filter(|count| (1..=4096).contains(count));
    Ok((name.trim().to_owned(), count.ok_or("write NAME:COUNT, with 1 to 4096 partitions")?))
}

fn main() -> ExitCode {
    let holds = match Command::parse() {
        Command::Victim(victim) => return victim.main(),
        Command::Demo { bug } => demo::run(bug),
        Command::Broker { listen, topics, segment_bytes, retention_bytes } => {
            serve(Broker::new(segment_bytes, retention_bytes), &topics, &listen)
        }
    };
    match holds {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn serve(broker: Broker, topics: &[(String, u16)], address: &str) -> anyhow::Result<bool> {
    for (name, partitions) in topics {
        broker.set_partitions(name, (*partitions).into());
    }
    let server = Server::start(broker, address)
        .with_context(|| format!("cannot listen on {address:?}; give --listen a free HOST:PORT"))?;
    println!("listening on {}", server.address());
    server.wait().context("cannot accept a connection")?;
    Ok(true)
}
