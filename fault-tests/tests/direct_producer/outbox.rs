//! The state machine against one partition, on a network that loses, delays and reorders at will.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use booblik_relay::app::command_line;
use booblik_relay::core::address::Address;
use booblik_relay::core::window::Chunk;
use booblik_relay::core::{Failure, Report};
use booblik_relay::kafka::producer::config::ProducerConfig;
use booblik_relay::kafka::producer::encoder::Identity;
use booblik_relay::kafka::producer::outbox::{Outbox, Place, Target};
use booblik_relay::kafka::producer::queue::{Answer, RecordBatch};
use booblik_relay::kafka::record_format::RecordFormat;
use booblik_sim::history::message::Message;
use fastrand::Rng;
use kafka_protocol::ResponseError::{
    self, InvalidRecord, MessageTooLarge, NotLeaderOrFollower, OutOfOrderSequenceNumber,
};
use tokio::time::Instant;

const IDENTITY: Identity = Identity { id: 1, epoch: 0 };
const PLACE: Place = (Target::Destination, 0);

fn refused(error: ResponseError, culprits: Vec<u64>) -> Answer {
    Answer::Refused { error, reason: String::new(), culprits }
}

/// Records are known by their offsets in booblik, which count up from zero.
struct Run {
    rng: Rng,
    outbox: Outbox,
    now: Instant,
    /// The first record of each send, by its ticket, and how many were sent in all.
    sends: BTreeMap<u64, u64>,
    sent: u64,
    reports: Vec<(u64, Report)>,
    requests: VecDeque<RecordBatch>,
    /// Requests of a connection that has failed, which can still arrive.
    late: Vec<RecordBatch>,
    answers: Vec<(i32, Answer)>,
    most_in_flight: usize,
    log: Vec<u64>,
    /// The sequence number, size and offset of each batch that the partition has written.
    written: Vec<(i32, u64, u64)>,
    max_records: u64,
    invalid: u64,
}

impl Run {
    fn new(seed: u64, config: Rc<ProducerConfig>) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            outbox: Outbox::new(config, IDENTITY, rng.usize(1..200)),
            now: Instant::now(),
            sends: BTreeMap::new(),
            sent: 0,
            reports: Vec::new(),
            requests: VecDeque::new(),
            late: Vec::new(),
            answers: Vec::new(),
            most_in_flight: 0,
            log: Vec::new(),
            written: Vec::new(),
            max_records: rng.u64(1..20),
            invalid: rng.u64(..400),
            rng,
        }
    }

    fn write(&mut self, batch: &RecordBatch) -> Answer {
        let records: Vec<_> = batch
            .parts
            .iter()
            .flat_map(|it| it.chunk.batch.records().map(|(offset, _)| offset))
            .collect();
        if batch.records > self.max_records {
            return refused(MessageTooLarge, Vec::new());
        }
        if let Some(at) = records.iter().position(|&it| it == self.invalid) {
            return refused(InvalidRecord, vec![at as u64]);
        }
        let mut recent = self.written.iter().rev().take(5);
        if let Some(&(.., offset)) =
            recent.find(|it| (it.0, it.1) == (batch.sequence, batch.records))
        {
            return Answer::Written { offset, is_throttled: false };
        }
        if self
            .written
            .last()
            .is_some_and(|it| it.0 + i32::try_from(it.1).unwrap() != batch.sequence)
        {
            return refused(OutOfOrderSequenceNumber, Vec::new());
        }
        let offset = self.log.len() as u64;
        self.written.push((batch.sequence, batch.records, offset));
        self.log.extend(records);
        Answer::Written { offset, is_throttled: self.rng.u8(..10) == 0 }
    }

    /// Steps 0 to 4 are those of a network without faults.
    fn step(&mut self, step: u8) {
        match step {
            0 => self.now += Duration::from_millis(self.rng.u64(..1200)),
            1 | 2 => {
                if let Some(batch) = self.requests.pop_front() {
                    let answer = self.write(&batch);
                    self.answers.push((batch.sequence, answer));
                }
            }
            3 | 4 if !self.answers.is_empty() => {
                let (sequence, answer) = self.answers.remove(self.rng.usize(..self.answers.len()));
                self.outbox.answer(PLACE, sequence, answer, self.now);
            }
            5 => {
                let (first, count) = (self.sent, self.rng.u64(1..9));
                let batch = fault_tests::batch(first, (0..count).map(|_| b"record"));
                let chunk = Chunk { partition: 0, sequence: 0, batch };
                self.sends.insert(self.outbox.add(vec![(chunk, PLACE)], self.now, 0), first);
                self.sent += count;
            }
            6 if self.rng.u8(..4) == 0 => {
                self.answers.iter_mut().for_each(|it| it.1 = Answer::Lost);
                self.answers.extend(self.requests.iter().map(|it| (it.sequence, Answer::Lost)));
                self.late.extend(self.requests.drain(..));
            }
            7 if self.rng.u8(..4) == 0 => {
                if let Some(batch) = self.requests.pop_front() {
                    self.rng.bool().then(|| self.write(&batch));
                    self.answers.push((batch.sequence, refused(NotLeaderOrFollower, Vec::new())));
                }
            }
            8 if !self.late.is_empty() => {
                let batch = self.late.remove(self.rng.usize(..self.late.len()));
                self.write(&batch);
            }
            _ => {}
        }
        let leader = Address { host: "kafka".to_owned(), port: 1 };
        while let Some(request) = self.outbox.next_request(self.now, |_| Some(&leader)) {
            self.requests.extend(request.batches.into_iter().map(|it| it.1));
        }
        self.most_in_flight = self.most_in_flight.max(self.requests.len() + self.answers.len());
        self.reports.extend(self.outbox.take_reports());
    }
}

fn config() -> ProducerConfig {
    let flags = "--direction booblik-to-kafka --kafka-bootstrap kafka:1 --booblik-topic in --kafka-topic out";
    ProducerConfig::new(&command_line::read(flags.split(' ').map(Into::into)).1.settings(), || 0)
}

/// An outbox that gives each record a batch of its own, and has three copies of `record` for `place`.
fn outbox(format: RecordFormat, place: Place, record: &[u8], now_ms: i64) -> Outbox {
    let mut outbox = Outbox::new(Rc::new(ProducerConfig { format, ..config() }), IDENTITY, 1);
    let chunk = Chunk { partition: 0, sequence: 0, batch: fault_tests::batch(0, [record; 3]) };
    outbox.add(vec![(chunk, place)], Instant::now(), now_ms);
    outbox
}

/// Takes every request that may go now, and counts them.
fn requests(outbox: &mut Outbox) -> usize {
    let leader = Address { host: "kafka".to_owned(), port: 1 };
    std::iter::from_fn(|| outbox.next_request(Instant::now(), |_| Some(&leader))).count()
}

fn acknowledge(outbox: &mut Outbox, sequence: i32) {
    outbox.answer(
        PLACE,
        sequence,
        Answer::Written { offset: 0, is_throttled: false },
        Instant::now(),
    );
}

#[test]
fn a_batch_without_an_answer_counts_as_on_its_way_even_once_it_is_given_up() {
    for is_lost in [false, true] {
        let mut outbox = outbox(RecordFormat::default(), PLACE, b"record", 0);
        assert!(!outbox.has_sent() && requests(&mut outbox) == 1);
        if is_lost {
            outbox.answer(PLACE, 0, Answer::Lost, Instant::now())
        } else {
            outbox.break_off("gone")
        }
        assert!(outbox.has_sent());
    }
}

#[test]
fn a_failure_during_a_commit_fails_only_the_next_transaction() {
    let mut outbox = Outbox::new(Rc::new(config()), IDENTITY, 1);
    outbox.break_off("the topic was made again");
    outbox.committed(IDENTITY, Instant::now());
    assert!(!outbox.is_flushed());
}

#[test]
fn the_limit_on_requests_refuses_a_record_but_never_a_position() {
    let format = RecordFormat { max_request_bytes: Some(2000), ..RecordFormat::default() };
    let sent = |target| requests(&mut outbox(format.clone(), (target, 0), &[0; 3000], 0));
    assert_eq!([Target::Destination, Target::StateTopic].map(sent), [0, 1]);
}

#[test]
fn batches_with_old_timestamps_travel_alone_since_kafka_may_forget_their_producer() {
    let follow = |now_ms| {
        let format = RecordFormat { is_envelope: true, ..RecordFormat::default() };
        let mut outbox = outbox(format, PLACE, &Message::default().envelope(), now_ms);
        assert_eq!(requests(&mut outbox), 1);
        acknowledge(&mut outbox, 0);
        requests(&mut outbox)
    };
    assert_eq!([1000, 86_400_000].map(follow), [2, 1]);
}

#[test]
fn records_are_written_once_and_in_order_and_every_report_is_true() {
    let (config, mut most_in_flight, mut blamed, mut whole) = (Rc::new(config()), 0, 0, 0);
    for seed in 0..2000 {
        let mut run = Run::new(seed, config.clone());
        for _ in 0..250 {
            let step = run.rng.u8(..9);
            run.step(step);
        }
        for step in (0..5).cycle().take(20_000) {
            if run.reports.len() < run.sends.len() {
                run.step(step);
            }
        }
        assert_eq!(run.reports.len(), run.sends.len(), "seed {seed} never reports");
        assert!(run.log.iter().copied().eq(0..run.log.len() as u64), "seed {seed}: {:?}", run.log);
        let failures = run.reports.iter().flat_map(|(ticket, report)| {
            report.iter().map(|(at, it)| (run.sends[ticket] + at, it))
        });
        let failures: BTreeMap<_, _> = failures.collect();
        // Every record that has no failure is acknowledged.
        assert!(
            (run.log.len() as u64..run.sent).all(|it| failures.contains_key(&it)),
            "seed {seed}"
        );
        for (&record, _) in
            failures.iter().filter(|it| matches!(it.1, Failure::Invalid { .. } | Failure::Bad(_)))
        {
            assert_eq!(record, run.invalid, "seed {seed}");
            blamed += 1;
        }
        assert_eq!(run.outbox.is_flushed(), failures.is_empty());
        whole += usize::from(failures.is_empty());
        most_in_flight = most_in_flight.max(run.most_in_flight);
    }
    assert!(
        most_in_flight == 5 && blamed > 100 && whole > 1000,
        "{most_in_flight} {blamed} {whole}"
    );
}
