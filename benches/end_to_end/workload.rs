//! What a run is asked to carry, and where it counts what has arrived.

pub(crate) const TOPIC: &str = "in";
pub(crate) const STALLED_TOPIC: &str = "stalled";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The subject drains a backlog as fast as it can.
    Drain,
    /// The subject drains a backlog, and the destination freezes for a while after its first
    /// record.
    Stalled,
    /// There is no backlog, and 10,000 records a second arrive.
    Steady,
    /// The subject drains a backlog, and then idles for a second for every 300 records of it.
    Idle,
}

#[derive(Clone, Copy)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub(crate) struct Workload {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) records: u64,
    pub(crate) bytes: usize,
    pub(crate) partitions: u16,
    /// How many routes of a file carry the records, each from a topic of its own into the one topic of Kafka.
    /// With none, the relay runs without a file.
    pub(crate) routes: u16,
    /// Whether the relay also has a route with a backlog, whose Kafka never answers.
    pub(crate) has_stalled_route: bool,
    /// How long the mock cluster holds each answer back.
    pub(crate) round_trip_ms: u64,
    pub(crate) variables: &'static [(&'static str, &'static str)],
    /// Whether the other subjects and real Kafka also run this workload.
    pub(crate) is_compared: bool,
    /// Whether only exactly once runs it, which needs real Kafka.
    pub(crate) is_exactly_once: bool,
    /// Whether the relay runs from Kafka to booblik. `partitions` then counts Kafka's partitions.
    pub(crate) is_to_booblik: bool,
}

impl Workload {
    /// Every name starts with [`TOPIC`].
    pub(crate) fn topic_names(&self) -> Vec<String> {
        (0..self.routes.max(1))
            .map(|at| if at == 0 { TOPIC.to_owned() } else { format!("{TOPIC}-{at}") })
            .collect()
    }

    /// Whether the relay runs from a routes file, which no other subject can.
    pub(crate) fn has_routes(&self) -> bool {
        self.routes > 0
    }

    pub(crate) fn is_wrapped(&self) -> bool {
        self.variables.contains(&("RELAY_ENVELOPE", "on"))
    }
}

pub(crate) trait Destination {
    /// The records that have arrived.
    fn count(&self) -> anyhow::Result<u64>;
    fn freeze(&self, is_frozen: bool) -> anyhow::Result<()>;
}
