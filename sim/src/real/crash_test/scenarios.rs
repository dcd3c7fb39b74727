//! The named scenarios, and the random rounds that are mixed from them.
//!
//! Every scenario begins by waiting until the program has relayed some records. It ends by healing its faults
//! and waiting for the rest. The steps here come in between.

use super::disk::Survivors::{Names, Nothing, Sizes};
use super::stage::SEGMENT_BYTES;
use super::stage::{
    Direction,
    Side::{Booblik, Kafka},
};
use super::state::Damage;
use super::step::Moment::{
    KillAfterAck, KillAfterLateCommit, KillAfterRemake, KillAfterSlowCommit, KillUnanswered,
    KillUnwritten, Terminate,
};
use super::step::Step::{
    self, Append, CatchUp, CutBooblikPower, DamageState, EmptyOwnTopics, Endure, Expire, Interrupt,
    LoseTail, MoveLeaders, OldTransactions, PowerCut, RemakeTopic, Resume, Silence, Start, Stop,
    StrikeBooblik, StrikeCommits, StrikeKafka, StrikeMarker,
};
use super::step::{Odd, Trouble};
use crate::brokers::booblik::RequestFault;
use crate::plan::TransactionFault::{LostCommit, LostReply, Timeout};
use crate::plan::{KafkaFault, MarkerFault};

/// How many scenarios a round puts one after another, before one that may stop the program for good.
const MIXED: usize = 3;

/// A name, a sentence and the steps.
type Row = (&'static str, &'static str, &'static [Step]);

const MORE: Step = Append([100; 3]);

const REFUSED: KafkaFault = KafkaFault::Partial { at: 0 };
const NOT_NOW: KafkaFault = KafkaFault::FullQueue { at: 0 };
const SPARED: KafkaFault = KafkaFault::SlowAck { ms: 0 };

#[rustfmt::skip]
const BOTH: &[Row] = &[
    ("clean-run", "Records come in bursts, and nothing goes wrong.", &[MORE, MORE, CatchUp, Append([1, 2000, 30])]),
    ("clean-restart", "The program is stopped with its partitions at uneven offsets, and all of them grow before it starts again.",
        &[Resume, Append([663, 0, 0]), Stop, Append([1000; 3]), Start]),
    ("kill-after-ack", "SIGKILL comes just after DESTINATION's acknowledgement has left, which is between flush and checkpoint.",
        &[Resume, Interrupt(KillAfterAck), Interrupt(KillAfterAck), CatchUp, Interrupt(KillAfterAck)]),
    ("kill-unanswered", "SIGKILL comes when DESTINATION has written a request, and has not answered it.",
        &[Resume, Interrupt(KillUnanswered)]),
    ("kill-unwritten", "SIGKILL comes when DESTINATION has taken a request that it will never write or answer.",
        &[Resume, Interrupt(KillUnwritten)]),
    ("sigterm-under-load", "SIGTERM comes twice with requests in flight.", &[Resume, Interrupt(Terminate), Interrupt(Terminate)]),
    ("kafka-away", "Kafka closes every connection for a while, and records keep coming.", &[Endure(Trouble::Away(Kafka))]),
    ("booblik-away", "booblik closes every connection for a while, and records keep coming.", &[Endure(Trouble::Away(Booblik))]),
    ("kafka-silent", "The open connections to Kafka go silent without closing, and new ones work.", &[Silence(Kafka)]),
    ("booblik-silent", "The open connections to booblik go silent without closing, and new ones work.", &[Silence(Booblik)]),
    ("DESTINATION-refusing", "DESTINATION refuses every write for a while.", &[Endure(Trouble::Refusing)]),
    ("DESTINATION-slow", "DESTINATION answers each write 400 ms late for a while.", &[Endure(Trouble::Slow)]),
    ("backlog", "120,000 records pile up while DESTINATION is stalled.", &[Endure(Trouble::Backlog)]),
    ("retention", "SOURCE's retention passes the position while the program is stopped.", &[Stop, MORE, Expire, MORE, Start]),
    ("state-emptied", "The state files are empty after a stop.", &[Resume, Stop, DamageState(Damage::Emptied), Start]),
    ("state-cut-short", "The state files are cut short, so that 337 reads as 3.", &[Resume, Stop, DamageState(Damage::CutShort), Start]),
    ("state-bit-flipped", "One bit of each state file flips, so that 337 reads as 237.", &[Resume, Stop, DamageState(Damage::BitFlipped), Start]),
    ("power-cut", "The power fails after a save, and nothing that was not synced survives.", &[Resume, PowerCut(Nothing, None)]),
    ("power-cut-keeps-names", "The power fails after a save, and renames survive without the data that was not synced.",
        &[Resume, PowerCut(Names, None), PowerCut(Sizes, None)]),
    ("power-cut-mid-save", "The power fails as the program calls fsync, at each step of a save.",
        &[Resume, PowerCut(Names, Some(1)), PowerCut(Sizes, Some(3)), PowerCut(Nothing, Some(3))]),
];

#[rustfmt::skip]
const TO_KAFKA: &[Row] = &[
    ("leaders-move", "Kafka's leaders move, once after the old leader has written a batch and once before.",
        &[StrikeKafka(&[KafkaFault::MovedLeader { written: true }, SPARED, KafkaFault::MovedLeader { written: false }])]),
    ("one-batch-refused", "Kafka refuses one batch for good, and takes those around it.", &[StrikeKafka(&[SPARED, REFUSED, SPARED])]),
    ("one-batch-retried", "Kafka asks for a retry of one batch, with later ones in flight.", &[MORE, CatchUp, StrikeKafka(&[NOT_NOW])]),
    ("first-batch-refused", "Kafka asks for a retry of a new producer's first batch.",
        &[Stop, MORE, MORE, MORE, Start, StrikeKafka(&[NOT_NOW, SPARED, SPARED, NOT_NOW])]),
    ("broken-connections", "Connections to Kafka break before a write, and in the middle of an answer.",
        &[StrikeKafka(&[KafkaFault::LostRequest, SPARED, KafkaFault::CutReply])]),
    ("over-kafka-limit", "One record is just too large for Kafka's default limit.", &[Step::Odd(Odd::Bytes(1_048_560))]),
    ("over-fetch-size", "One record has 3 MB, which is more than a usual fetch, and Kafka would take it.", &[Step::Odd(Odd::AllowedBytes(3_000_000))]),
    ("rewound-log", "booblik loses 300 records and takes 500 others while the program is stopped.", &[MORE, Stop, LoseTail, Start]),
    ("rewound-log-live", "booblik restarts without 300 records and takes 500 others while the program runs.", &[MORE, CatchUp, LoseTail]),
];

#[rustfmt::skip]
const TO_BOOBLIK: &[Row] = &[
    ("leaders-move", "Kafka's leaders and the group's coordinator move.", &[MORE, MoveLeaders, MORE, CatchUp, MoveLeaders]),
    ("rebalance", "The group rebalances with writes in flight.", &[Endure(Trouble::Rebalance)]),
    ("one-batch-refused", "booblik refuses one write, and takes those around it.", &[StrikeBooblik(&[RequestFault::Unavailable])]),
    ("broken-connections", "Connections to booblik break before a write, and in the middle of an answer.",
        &[StrikeBooblik(&[RequestFault::LostRequest, RequestFault::CutReply])]),
    ("booblik-power-cut", "booblik loses what it was not asked to force to disk.", &[Stop, CutBooblikPower, Start]),
    ("over-segment-size", "One record is larger than booblik's segments.", &[Step::Odd(Odd::Bytes(SEGMENT_BYTES))]),
    ("over-request-size", "One record is larger than the 8 MiB that a request to booblik may have.", &[Step::Odd(Odd::Bytes(8 << 20))]),
    ("tombstone", "One record has no value, which booblik cannot store.", &[Step::Odd(Odd::Tombstone)]),
    ("empty-value", "One record has an empty value, which booblik cannot store.", &[Step::Odd(Odd::Empty)]),
    ("topic-made-again", "Kafka's topic is deleted and made again while the program is stopped.", &[Stop, RemakeTopic, Append([500; 3]), Start]),
    ("topic-made-again-live", "Kafka's topic is made again while a commit is on its way, and SIGKILL comes once that has arrived.", &[Interrupt(KillAfterRemake)]),
];

#[rustfmt::skip]
const TRANSACTIONAL: &[Row] = &[
    ("failed-commits", "Kafka loses a commit, loses the answer to another, and lets a third time out.",
        &[StrikeCommits(&[LostCommit, LostReply, Timeout])]),
    ("kill-after-late-commit", "Under the transaction protocol of Kafka 3, a commit that seemed to fail ends the next transaction early, and SIGKILL follows.",
        &[Stop, OldTransactions, Start, Interrupt(KillAfterLateCommit), Interrupt(KillAfterLateCommit)]),
    ("late-abort-marker", "An old abort marker takes back the records of a transaction that still commits.", &[StrikeMarker(MarkerFault::DelayedAbort)]),
    ("state-topic-unreadable", "The program starts while Kafka answers no fetch.", &[Resume, Stop, Start, Endure(Trouble::Unreadable)]),
    ("state-topic-emptied", "The topics that the program has made for itself are empty after a stop.", &[Resume, Stop, EmptyOwnTopics, Start]),
    ("kill-after-slow-commit", "SIGKILL comes after a commit that readers get to see only five seconds later.",
        &[Resume, Interrupt(KillAfterSlowCommit)]),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scenario {
    pub name: String,
    /// What happens, in a sentence.
    pub story: String,
    /// The seed of a random round.
    pub seed: Option<u64>,
    pub(super) steps: Vec<Step>,
}

impl Scenario {
    /// Whether a good relay may stop for good here, so that no other scenario can follow.
    fn is_final(&self) -> bool {
        self.steps.iter().any(|it| {
            matches!(
                it,
                Step::Odd(_)
                    | DamageState(_)
                    | EmptyOwnTopics
                    | Expire
                    | LoseTail
                    | RemakeTopic
                    | Interrupt(KillAfterRemake)
            )
        })
    }

    /// A round: some of `scenarios` in a row, with uneven records and no pause between them.
    pub fn mix(scenarios: &[Self], seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (last, others): (Vec<_>, Vec<_>) = scenarios.iter().partition(|it| it.is_final());
        let mut parts: Vec<_> = (0..MIXED).filter_map(|_| rng.choice(&others)).collect();
        parts.extend(rng.choice(&last).filter(|_| others.is_empty() || rng.bool()));
        let steps = parts.iter().flat_map(|part| {
            // A record that is still on its way would be taken for one that the last fault has stopped.
            let pause = part.is_final().then_some(Step::CatchUp);
            [Step::Append([(); 3].map(|()| rng.u64(1..200)))]
                .into_iter()
                .chain(pause)
                .chain(part.steps.clone())
        });
        let names: Vec<_> = parts.iter().map(|it| it.name.as_str()).collect();
        let (name, story) = (format!("seed-{seed}"), format!("In a row: {}.", names.join(", ")));
        Self { name, story, seed: Some(seed), steps: steps.collect() }
    }

    /// The named scenarios of a direction. Only a program that promises exactly-once delivery gets faults at its commits.
    pub fn all(direction: Direction, exactly_once: bool) -> Vec<Self> {
        let (source, destination, own) = match direction {
            Direction::BooblikToKafka => ("booblik", "Kafka", TO_KAFKA),
            Direction::KafkaToBooblik => ("Kafka", "booblik", TO_BOOBLIK),
        };
        let commits =
            TRANSACTIONAL.iter().filter(|_| exactly_once && direction == Direction::BooblikToKafka);
        let scenario = |&(name, story, steps): &Row| Self {
            name: name.replace("DESTINATION", &destination.to_lowercase()),
            story: story.replace("SOURCE", source).replace("DESTINATION", destination),
            seed: None,
            steps: steps.to_vec(),
        };
        BOTH.iter().chain(own).chain(commits).map(scenario).collect()
    }
}
