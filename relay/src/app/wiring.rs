//! The real adapters that the settings call for.
#![allow(refining_impl_trait, reason = "the commands use more of an adapter than its port")]

use super::cli::Cli;
use crate::adapters::disk::RealDisk;
use crate::adapters::kafka::{KafkaGroup, KafkaSink, KafkaState};
use crate::booblik::producer::BooblikSink;
use crate::core::address::Address;
use crate::pipeline::stores::checkpoint_file::CheckpointFile;
use crate::pipeline::stores::dead_letter_files::DeadLetterFiles;
use crate::pipeline::stores::start_mark::StartMarkFile;
use crate::ports::Adapters;

impl Adapters for Cli {
    fn booblik(&self) -> Address {
        let host = self.booblik_host.as_deref().or(self.booblik_port.host.as_deref());
        Address { host: host.unwrap_or("127.0.0.1").to_owned(), port: self.booblik_port.number }
    }

    fn kafka_sink(&self) -> KafkaSink {
        KafkaSink::new(self.kafka(), &self.settings())
    }

    fn booblik_sink(&self) -> BooblikSink<Address> {
        BooblikSink::new(self.booblik(), &self.settings(), self.booblik_ack, self.key_hash)
    }

    fn group(&self) -> KafkaGroup {
        KafkaGroup::new(self.kafka(), &self.settings())
    }

    fn state_topic(&self) -> KafkaState {
        KafkaState::new(self.kafka(), &self.settings())
    }

    fn checkpoint(&self) -> CheckpointFile<RealDisk> {
        CheckpointFile::new(RealDisk::default(), self.state_dir.clone(), self.topics())
    }

    fn handover(&self) -> CheckpointFile<RealDisk> {
        self.checkpoint()
    }

    fn dead_letters(&self) -> DeadLetterFiles<RealDisk> {
        DeadLetterFiles::new(RealDisk::private(), self.dead_letters_dir(), &self.settings())
    }

    fn start_mark(&self) -> StartMarkFile<RealDisk> {
        StartMarkFile::new(RealDisk::default(), self.state_dir.clone(), &self.settings())
    }
}
