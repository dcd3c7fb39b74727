//! Keeps the positions in one file of the state directory.

use std::io::ErrorKind;
use std::path::PathBuf;

use super::state_dir::StateDir;
use crate::core::{Error, Origin, Positions, Result, Topics};
use crate::format::{checkpoint, offset_file};
use crate::ports::{Disk, Handover, OffsetStore};

pub struct CheckpointFile<D: Disk> {
    dir: StateDir<D>,
    topics: Topics,
    path: PathBuf,
    lock: Option<D::Lock>,
}

impl<D: Disk> CheckpointFile<D> {
    /// `dir` is absolute. Nothing is touched until the first load.
    pub fn new(disk: D, dir: PathBuf, topics: Topics) -> Self {
        let path = dir.join(topics.file_name("checkpoint"));
        Self { dir: StateDir { disk, path: dir }, topics, path, lock: None }
    }

    /// Copies the checkpoint aside, if there is one. Moving it would leave a moment without any.
    pub async fn keep_damaged(&self) -> Result<()> {
        let Some(bytes) = self.read().await? else { return Ok(()) };
        self.replace("checkpoint.damaged", &bytes).await
    }

    async fn replace(&self, extension: &str, bytes: &[u8]) -> Result<()> {
        let [name, temporary] = [extension, "tmp"].map(|it| self.topics.file_name(it));
        self.dir.replace(&name, &temporary, bytes).await
    }

    async fn acquire(&self) -> Result<D::Lock> {
        self.dir.create().await?;
        let path = self.lock_path();
        self.dir.disk.lock(&path).await.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => self.in_use(),
            _ => self.dir.cannot("lock", &path)(error),
        })
    }

    fn lock_path(&self) -> PathBuf {
        self.dir.path.join(self.topics.file_name("lock"))
    }

    fn in_use(&self) -> Error {
        Error::halt(format!("another relay holds {}", self.lock_path().display()))
            .remedy("stop that relay first, and then run this again")
    }

    async fn read(&self) -> Result<Option<Vec<u8>>> {
        match self.dir.disk.read(&self.path, checkpoint::MAX_FILE_BYTES + 1).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(self.dir.cannot("read", &self.path)),
        }
    }

    /// Without a checkpoint: the original relay's positions, if it left any.
    async fn import(&self) -> Result<(Positions, Origin)> {
        let (dir, mut positions) = (&self.dir, Positions::new());
        let names = match dir.disk.list(&dir.path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            names => names.map_err(dir.cannot("list", &dir.path))?,
        };
        for name in names {
            let path = dir.path.join(&name);
            if path == self.path {
                let cause = format!("{} is a link to nothing", path.display());
                return Err(
                    Error::halt(cause).remedy("restore its target, or remove it to start over")
                );
            }
            let Some(partition) = offset_file::partition_of(&name, &self.topics.booblik_topic)
            else {
                continue;
            };
            let bytes = dir.disk.read(&path, offset_file::MAX_FILE_BYTES + 1).await;
            let bytes = bytes.map_err(dir.cannot("read", &path))?;
            let position = offset_file::decode(&bytes).ok_or_else(|| {
                Error::damaged(format!("{} is empty or garbled", path.display()))
                    .remedy("write the partition's next offset into it as plain digits, or 0 to relay all of it again")
            })?;
            positions.insert(partition, position);
        }
        let origin = if positions.is_empty() { Origin::FirstStart } else { Origin::Imported };
        Ok((positions, origin))
    }

    fn decode(&self, bytes: &[u8]) -> Result<(Positions, Origin)> {
        let positions = checkpoint::decode(bytes, &self.topics).map_err(|error| {
            let what = format!("the checkpoint {}", self.path.display());
            error.explain(&what, "restore it from a backup, or", "STATE_DIR")
        })?;
        Ok((positions, Origin::Checkpoint))
    }
}

impl<D: Disk> OffsetStore for CheckpointFile<D> {
    async fn load(&mut self) -> Result<(Positions, Origin)> {
        if self.lock.is_none() {
            self.lock = Some(self.acquire().await?);
        }
        if let Some(bytes) = self.read().await? {
            return self.decode(&bytes);
        }
        self.dir.sync_parents().await?;
        self.import().await
    }

    async fn save(&mut self, positions: &Positions) -> Result<()> {
        self.replace("checkpoint", checkpoint::encode(&self.topics, positions).as_bytes()).await
    }
}

impl<D: Disk> Handover for CheckpointFile<D> {
    async fn peek(&self) -> Result<(Positions, Origin)> {
        match self.read().await? {
            Some(bytes) => self.decode(&bytes),
            None => self.import().await,
        }
    }

    /// This works without a state directory, and with one that the relay may not write to.
    async fn hand_over(&self) -> Result<(Positions, Origin)> {
        let found = self.peek().await?;
        if found.1 == Origin::FirstStart {
            return Ok(found);
        }
        match self.dir.disk.lock(&self.lock_path()).await {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(self.in_use()),
            _ => self.peek().await,
        }
    }
}
