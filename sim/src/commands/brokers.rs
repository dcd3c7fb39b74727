//! `broker` and `kafka`, which serve until they are killed. The doc comments are help text.

use std::collections::BTreeMap;
use std::num::NonZero;

use anyhow::Context;
use booblik_sim::brokers::booblik::{self, DEFAULT_SEGMENT_BYTES, RequestFault, is_topic_name};
use booblik_sim::brokers::kafka;
use booblik_sim::brokers::recurring::Recurring;
use booblik_sim::plan::KafkaFault;
use clap::builder::RangedU64ValueParser;

use super::print;

fn topic(text: &str) -> Result<(String, u16), &'static str> {
    let (name, count) = text.split_once(':').unwrap_or((text, "1"));
    if !is_topic_name(name.trim()) {
        return Err("a topic's name is 1 to 249 letters, digits, '.', '_' or '-'");
    }
    let count = count.trim().parse().ok().filter(|count| (1..=4096).contains(count));
    Ok((name.trim().to_owned(), count.ok_or("write NAME:COUNT, with 1 to 4096 partitions")?))
}

#[derive(clap::Args)]
pub(crate) struct Broker {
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
    /// Faults that take turns to strike fetches and writes, with commas between
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    faults: Vec<RequestFault>,
    /// Strike every Nth fetch or write
    #[arg(long, value_name = "N", default_value = "10", requires = "faults")]
    every: NonZero<usize>,
}

impl Broker {
    pub(crate) fn serve(self) -> anyhow::Result<u8> {
        let broker = booblik::Broker::new(self.segment_bytes, self.retention_bytes);
        for (name, partitions) in self.topics {
            broker.set_partitions(&name, partitions.into());
        }
        broker.set_recurring(Some(Recurring::new(self.faults, self.every)));
        let server = booblik::Server::start(broker, &self.listen)
            .with_context(|| cannot_listen(&self.listen))?;
        print(format!("listening on {}", server.address()))?;
        server.wait().context("cannot accept a connection").map(|()| 0)
    }
}

fn cannot_listen(address: &str) -> String {
    format!("cannot listen on {address:?}; give --listen a free HOST:PORT")
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ProduceFault {
    /// Refuse the first batch as not authorised
    Refused,
    /// Refuse the first batch for lack of replicas, which asks for a retry
    Unavailable,
    /// Write the first batch, and answer with an unknown server error
    WrittenAndRefused,
    /// Move every leader to the next broker, and refuse the first batch
    MovedLeader,
    /// Answer a second late
    Slow,
    /// Close the connection without writing
    LostRequest,
    /// Close the connection, and write a second later
    LateRequest,
    /// Write, and close the connection in the middle of the reply
    CutReply,
}

impl From<ProduceFault> for KafkaFault {
    fn from(fault: ProduceFault) -> Self {
        match fault {
            ProduceFault::Refused => Self::Partial { at: 0 },
            ProduceFault::Unavailable => Self::FullQueue { at: 0 },
            ProduceFault::WrittenAndRefused => Self::Unacknowledged,
            ProduceFault::MovedLeader => Self::MovedLeader { written: false },
            ProduceFault::Slow => Self::SlowAck { ms: 1000 },
            ProduceFault::LostRequest => Self::LostRequest,
            ProduceFault::LateRequest => Self::LateRequest { ms: 1000 },
            ProduceFault::CutReply => Self::CutReply,
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Kafka {
    /// The address of the first broker; port 0 takes any free one
    #[arg(long, default_value = "127.0.0.1:19092")]
    listen: String,
    /// Topics and their partition counts, such as a:3,b:1
    #[arg(long, required = true, value_delimiter = ',', value_parser = topic)]
    topics: Vec<(String, u16)>,
    /// How many brokers share the partitions; all but the first take any free port
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=16))]
    brokers: u8,
    /// The newest version of the transaction protocol that it offers
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=2))]
    transaction_version: u8,
    /// Faults that take turns to strike produce requests, with commas between
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    faults: Vec<ProduceFault>,
    /// Strike every Nth produce request
    #[arg(long, value_name = "N", default_value = "10", requires = "faults")]
    every: NonZero<usize>,
}

impl Kafka {
    pub(crate) fn serve(self) -> anyhow::Result<u8> {
        // As for `broker`, the last count of a topic that is named twice holds.
        let counts: BTreeMap<_, _> = self.topics.into_iter().collect();
        let topics =
            counts.iter().map(|(name, &count)| kafka::Topic::new(name, count.into())).collect();
        let server = kafka::Server::start(topics, self.brokers.into(), &self.listen)
            .with_context(|| cannot_listen(&self.listen))?;
        let faults = Recurring::new(self.faults.into_iter().map(Into::into).collect(), self.every);
        server.change(move |cluster| {
            (cluster.has_transactions_v2, cluster.faults.recurring) =
                (self.transaction_version == 2, Some(faults))
        });
        print(format!("listening on {}", server.bootstrap()))?;
        server.wait().context("cannot accept a connection").map(|()| 0)
    }
}
