//! The steps from which scenarios are made.

use super::disk::Survivors;
use super::stage::Side;
use super::state::Damage;
use crate::brokers::booblik::RequestFault;
use crate::plan::{KafkaFault, MarkerFault, TransactionFault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Appends this many records to each partition of the source.
    Append([u64; 3]),
    /// Waits until every record has arrived.
    CatchUp,
    /// Lets the program catch up and save, and ends it with SIGTERM.
    Stop,
    Start,
    /// Stops and starts the program, and learns from what it sends which position it had saved.
    Resume,
    /// Ends the program under load, and starts it again.
    Interrupt(Moment),
    /// Cuts the power, and starts the program again. The number counts the beginnings and ends of syncs until
    /// the cut. Without one, or if the program syncs less, the cut comes when the program has saved.
    PowerCut(Survivors, Option<u32>),
    /// This lasts for `--outage`, under load.
    Endure(Trouble),
    /// Each fault strikes one request, under load.
    StrikeKafka(&'static [KafkaFault]),
    StrikeBooblik(&'static [RequestFault]),
    StrikeCommits(&'static [TransactionFault]),
    StrikeMarker(MarkerFault),
    /// From now on, Kafka offers only version 1 of the transaction protocol, as before Kafka 4.
    OldTransactions,
    MoveLeaders,
    Silence(Side),
    CutBooblikPower,
    /// Appends a record that may be impossible to carry, among good ones.
    Odd(Odd),
    DamageState(Damage),
    /// Deletes the topics that the program has made for itself, and makes them again.
    EmptyOwnTopics,
    Expire,
    LoseTail,
    RemakeTopic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Moment {
    KillAfterAck,
    KillAfterSlowCommit,
    KillAfterLateCommit,
    KillUnanswered,
    KillUnwritten,
    /// The source's topic is made again while a commit is on its way, and the kill comes once that has arrived.
    KillAfterRemake,
    Terminate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    Away(Side),
    Refusing,
    Slow,
    Backlog,
    Rebalance,
    /// Kafka takes writes, and answers no fetch.
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Odd {
    Bytes(usize),
    /// Kafka's limit is raised to take it.
    AllowedBytes(usize),
    Tombstone,
    Empty,
}
