//! Plants bugs inside Kafka's protocol, by changing what passes between the direct producer and a broker.

use std::collections::BTreeMap;

use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{InitProducerIdResponse, ProduceRequest, ProduceResponse};

use crate::brokers::kafka::batch::seal;
use crate::brokers::kafka::faults::Tamper;
use crate::plan::bug::Bug;

/// Where a batch has its producer's id and epoch, and its first sequence number.
const PRODUCER_AT: usize = 43;
const SEQUENCE_AT: usize = 53;
const COUNT_AT: usize = 57;

pub struct BuggyWire {
    bug: Bug,
    last_identity: Option<InitProducerIdResponse>,
    /// Each partition's latest good answer.
    last_answers: BTreeMap<i32, PartitionProduceResponse>,
}

impl BuggyWire {
    pub fn plant(bug: Option<Bug>) -> Option<Box<dyn Tamper>> {
        let bug = bug.filter(|bug| bug.is_on_the_wire())?;
        Some(Box::new(Self { bug, last_identity: None, last_answers: BTreeMap::new() }))
    }
}

impl Tamper for BuggyWire {
    fn produce(&mut self, request: &mut ProduceRequest) {
        let partitions = request.topic_data.iter_mut().flat_map(|it| &mut it.partition_data);
        for records in partitions.filter_map(|it| it.records.as_mut()) {
            let mut batch = records.to_vec();
            match self.bug {
                Bug::ReusedSequence => batch[SEQUENCE_AT..COUNT_AT].fill(0),
                Bug::RetryOutOfOrder => batch[PRODUCER_AT..COUNT_AT].fill(0xFF),
                _ => {}
            }
            seal(&mut batch);
            *records = batch.into();
        }
    }

    fn produced(&mut self, reply: &mut ProduceResponse) {
        let answers = reply.responses.iter_mut().flat_map(|it| &mut it.partition_responses);
        for answer in answers.filter(|_| self.bug == Bug::StaleReply) {
            if answer.error_code == 0 {
                self.last_answers.insert(answer.index, answer.clone());
            } else if let Some(stale) = self.last_answers.get(&answer.index) {
                answer.clone_from(stale);
            }
        }
    }

    fn initialised(&mut self, reply: &mut InitProducerIdResponse) {
        // Only every second producer has the bug, so that the relay still gets on.
        match self.last_identity.take() {
            Some(last) if self.bug == Bug::EpochNotBumped => *reply = last,
            _ => self.last_identity = Some(reply.clone()),
        }
    }
}
