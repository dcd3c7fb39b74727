//! Tracks until when the faults so far can keep a relay from draining. A stop that begins after
//! that time has no excuse for running out of time.

use crate::history::{Fact, Fault};
use crate::plan::{Action, GroupFault, KafkaFault, TransactionFault};

/// The sum of a relay's longest wait for an answer and its longest pause before the next try.
const RECOVERY_MS: u64 = 15_000;
/// How long the relay waits on a connection to booblik that has gone silent.
const SILENCE_MS: u64 = 30_000;

#[derive(Default)]
pub(super) struct Stalls {
    until_ms: u64,
    /// The longest delay that a step has armed, for a call that is yet to come.
    armed_ms: u64,
    /// How long the relay waits for a silent producer. This time doubles with each such producer.
    patience_ms: u64,
    /// Whether a slow disk or a quota has struck. Either lasts until the faults are healed.
    is_lasting: bool,
}

impl Stalls {
    pub(super) fn read(&mut self, fact: &Fact, now_ms: u64) {
        use Action::{
            CutBooblikPower, Delay, Expire, Group, Kafka, Leaderless, Outage, Pause,
            RestartBooblik, SlowDisk, Transaction,
        };
        let lasts_ms = match *fact {
            Fact::Step(
                Delay { ms }
                | Outage { ms }
                | Pause { ms, .. }
                | Expire { ms, .. }
                | Leaderless { ms, .. }
                | RestartBooblik { down_ms: ms }
                | CutBooblikPower { down_ms: ms },
            ) => ms.into(),
            Fact::Step(
                Kafka(KafkaFault::SlowAck { ms })
                | Group(GroupFault::SlowCommit { ms })
                | Transaction(
                    TransactionFault::SlowCommit { ms } | TransactionFault::SlowMarkers { ms },
                )
                | SlowDisk { ms },
            ) => return self.armed_ms = self.armed_ms.max(ms.into()),
            Fact::Fault(Fault::SlowAck | Fault::SlowCommit | Fault::SlowMarkers) => self.armed_ms,
            Fact::Fault(Fault::SlowDisk | Fault::Throttled) => return self.is_lasting = true,
            Fact::Healed if std::mem::take(&mut self.is_lasting) => self.armed_ms,
            Fact::Fault(Fault::Silence) => SILENCE_MS,
            Fact::Fault(Fault::SilentProducer) => {
                self.patience_ms = (2 * self.patience_ms).max(60_000);
                self.patience_ms
            }
            Fact::Fault(fault) if fault.is_kafka_fault() || fails_a_call(fault) => 0,
            _ => return,
        };
        self.until_ms = self.until_ms.max(now_ms + lasts_ms + RECOVERY_MS);
    }

    /// Whether a fault may have held a relay up at `since_ms` or later.
    pub(super) fn excuse(&self, since_ms: u64) -> bool {
        self.is_lasting || since_ms < self.until_ms
    }
}

fn fails_a_call(fault: Fault) -> bool {
    use Fault::{
        BooblikRestart, DiskFull, DiskIoError, DroppedMarker, FailedRead, LostCommit,
        LostCommitReply, PartitionUnavailable, RefusedConnect, Reset, SessionExpired,
    };
    matches!(
        fault,
        BooblikRestart
            | Reset
            | RefusedConnect
            | PartitionUnavailable
            | DiskFull
            | DiskIoError
            | SessionExpired
            | LostCommit
            | LostCommitReply
            | DroppedMarker
            | FailedRead
    )
}
