//! The real adapters that the settings call for.
#![allow(refining_impl_trait, reason = "the commands use more of an adapter than its port")]

use std::rc::Rc;

use super::cli::Cli;
use crate::adapters::disk::RealDisk;
use crate::adapters::kafka::{KafkaGroup, KafkaSink, KafkaState};
use crate::booblik::producer::BooblikSink;
use crate::core::address::Address;
use crate::kafka::pool::ConnectionPool;
use crate::pipeline::stores::checkpoint_file::CheckpointFile;
use crate::pipeline::stores::dead_letter_files::DeadLetterFiles;
use crate::pipeline::stores::start_mark::StartMarkFile;
use crate::ports::Adapters;

pub struct Wiring<'a> {
    pub cli: &'a Cli,
    /// Routes with the same client settings may share it.
    pub pool: Rc<ConnectionPool>,
}

impl Cli {
    /// The adapters of a route that has its process to itself.
    pub fn wiring(&self) -> Wiring<'_> {
        Wiring { cli: self, pool: ConnectionPool::new(self.client.clone()) }
    }
}

impl Adapters for Wiring<'_> {
    fn booblik(&self) -> Address {
        self.cli.booblik()
    }

    fn kafka_sink(&self) -> KafkaSink {
        KafkaSink::new(self.cli.kafka(), &self.cli.settings(), &self.pool)
    }

    fn booblik_sink(&self) -> BooblikSink<Address> {
        BooblikSink::new(
            self.booblik(),
            &self.cli.settings(),
            self.cli.booblik_ack,
            self.cli.key_hash,
        )
    }

    fn group(&self) -> KafkaGroup {
        KafkaGroup::new(self.cli.kafka(), &self.cli.settings(), &self.pool)
    }

    fn state_topic(&self) -> KafkaState {
        KafkaState::new(self.cli.kafka(), &self.cli.settings(), &self.pool)
    }

    fn checkpoint(&self) -> CheckpointFile<RealDisk> {
        CheckpointFile::new(RealDisk::default(), self.cli.state_dir.clone(), self.cli.topics())
    }

    fn handover(&self) -> CheckpointFile<RealDisk> {
        self.checkpoint()
    }

    fn dead_letters(&self) -> DeadLetterFiles<RealDisk> {
        DeadLetterFiles::new(RealDisk::private(), self.cli.dead_letters_dir(), &self.cli.settings())
    }

    fn start_mark(&self) -> StartMarkFile<RealDisk> {
        StartMarkFile::new(RealDisk::default(), self.cli.state_dir.clone(), &self.cli.settings())
    }
}
