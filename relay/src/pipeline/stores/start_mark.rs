//! Tells a lost position from a first start, by a small file in the state directory.
//! `docs/checkpoint.md` describes the format.
//!
//! The file is written only after positions are stored, so it never claims a start that did not
//! happen. Only its existence matters: a damaged file still marks a start, and merely lacks the topic's id.

use std::path::PathBuf;

use super::state_dir::StateDir;
use crate::core::{Error, Mode, Result, Settings, Start, TopicId, Warning};
use crate::pipeline::Health;
use crate::ports::{Disk, StartMark};

const HEAD: &str = "booblik-relay started 1";
const MAX_FILE_BYTES: usize = 1024;

pub struct StartMarkFile<D> {
    dir: StateDir<D>,
    name: String,
    /// Replicas need no disk, so they leave a file only where there is a directory already.
    may_make_dir: bool,
}

impl<D> StartMarkFile<D> {
    pub fn new(disk: D, dir: PathBuf, settings: &Settings) -> Self {
        let topics = crc32c::crc32c(
            format!("{} {}", settings.topics.kafka_topic, settings.group).as_bytes(),
        );
        Self {
            dir: StateDir { disk, path: dir },
            name: settings.topics.file_name(&format!("{topics:08x}.started")),
            may_make_dir: settings.mode != Mode::ExactlyOnce,
        }
    }
}

impl<D: Disk> StartMark for StartMarkFile<D> {
    async fn read(&self) -> Option<TopicId> {
        let bytes =
            self.dir.disk.read(&self.dir.path.join(&self.name), MAX_FILE_BYTES).await.ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let id = text.split_whitespace().skip_while(|word| *word != "kafka-topic-id").nth(1);
        Some(id.filter(|id| id.len() == 32).and_then(|id| u128::from_str_radix(id, 16).ok()))
    }

    async fn write(&self, topic_id: TopicId) -> Result<()> {
        if self.read().await == Some(topic_id) {
            return Ok(());
        }
        if self.may_make_dir {
            self.dir.create().await?;
            self.dir.sync_parents().await?;
        }
        let id = topic_id.map(|id| format!("kafka-topic-id {id:032x}\n")).unwrap_or_default();
        let text = format!("{HEAD}\n{id}");
        match self.dir.replace(&self.name, &format!("{}~", self.name), text.as_bytes()).await {
            // A relay that shares the directory may have written it at the same moment.
            Err(_) if self.read().await == Some(topic_id) => Ok(()),
            result => result,
        }
    }
}

/// What becomes of a route that has started before, and has no position now. It may go on only if
/// that is sure to lose nothing, and to repeat nothing that it has promised not to.
pub fn judge_lost_position(settings: &Settings) -> Result<Warning> {
    let harm = match settings.start {
        Start::Latest => "pass over what has come since",
        Start::Earliest if settings.mode == Mode::ExactlyOnce => "relay everything again",
        Start::Earliest => return Ok(Warning::LostPosition),
    };
    let cause = format!(
        "this route has run before, and its stored positions are lost, so starting anew would {harm}"
    );
    Err(Error::damaged(cause).remedy("run `booblik-relay offsets set` with every partition's last position, from the metrics or the log, or `offsets reset --yes` to relay the topic again"))
}

/// The mark only guards against a later accident, so the relay goes on without it.
pub(crate) async fn leave_mark(health: &Health<'_>, mark: &impl StartMark, topic_id: TopicId) {
    if let Err(error) = mark.write(topic_id).await {
        health.warn(Warning::Unmarked(error.to_string()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::settings::tests::settings;

    #[test]
    fn a_route_that_lost_its_position_goes_on_only_where_repeats_are_allowed() {
        assert_eq!(judge_lost_position(&settings(Mode::ToKafka)), Ok(Warning::LostPosition));
        assert!(judge_lost_position(&settings(Mode::ExactlyOnce)).is_err());
        let latest = Settings { start: Start::Latest, ..settings(Mode::ToBooblik) };
        assert!(judge_lost_position(&latest).is_err());
    }
}
