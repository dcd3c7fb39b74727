//! Keeps the positions in one file of the state directory.

use std::io::ErrorKind;
use std::path::PathBuf;

use super::ports::{Disk, OffsetStore, StoreError};
use super::state_dir::StateDir;
use crate::decide::checkpoint::{self, Positions};
use crate::decide::event::Origin;
use crate::decide::legacy;
use crate::decide::route::Route;

pub struct FileOffsetStore<D: Disk> {
    dir: StateDir<D>,
    route: Route,
    path: PathBuf,
    lock: Option<D::Lock>,
}

impl<D: Disk> FileOffsetStore<D> {
    /// `dir` is absolute. Nothing is touched until the first load.
    pub fn new(disk: D, dir: PathBuf, route: Route) -> Self {
        let path = dir.join(route.file_name("checkpoint"));
        Self { dir: StateDir { disk, path: dir }, route, path, lock: None }
    }

    /// Reads the positions without owning them, and writes nothing.
    pub async fn peek(&self) -> Result<(Positions, Origin), StoreError> {
        match self.read().await? {
            Some(bytes) => self.decode(&bytes),
            None => self.import().await,
        }
    }

    /// The positions for a state topic to start from. It needs no directory, and none that it may write to.
    pub async fn hand_over(&self) -> Result<(Positions, Origin), StoreError> {
        let found = self.peek().await?;
        if found.1 == Origin::FirstStart {
            return Ok(found);
        }
        match self.dir.disk.lock(&self.lock_path()).await {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(self.in_use()),
            _ => self.peek().await,
        }
    }

    /// Copies the checkpoint aside, if there is one. Moving it would leave a moment without any.
    pub async fn keep_damaged(&self) -> Result<(), StoreError> {
        let Some(bytes) = self.read().await? else { return Ok(()) };
        self.dir
            .replace(
                &self.route.file_name("checkpoint.damaged"),
                &self.route.file_name("tmp"),
                &bytes,
            )
            .await
    }

    async fn acquire(&self) -> Result<D::Lock, StoreError> {
        self.dir.create().await?;
        let path = self.lock_path();
        self.dir.disk.lock(&path).await.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => self.in_use(),
            _ => self.dir.cannot("lock", &path)(error),
        })
    }

    fn lock_path(&self) -> PathBuf {
        self.dir.path.join(self.route.file_name("lock"))
    }

    fn in_use(&self) -> StoreError {
        StoreError::Refused(format!(
            "another relay holds {}; stop that relay first, and then run this again",
            self.lock_path().display()
        ))
    }

    async fn read(&self) -> Result<Option<Vec<u8>>, StoreError> {
        match self.dir.disk.read(&self.path, checkpoint::MAX_FILE_BYTES + 1).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(self.dir.cannot("read", &self.path)),
        }
    }

    /// Without a checkpoint: the original relay's positions, if it left any.
    async fn import(&self) -> Result<(Positions, Origin), StoreError> {
        let (dir, mut positions) = (&self.dir, Positions::new());
        let names = match dir.disk.list(&dir.path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            names => names.map_err(dir.cannot("list", &dir.path))?,
        };
        for name in names {
            let path = dir.path.join(&name);
            if path == self.path {
                return Err(StoreError::Refused(format!(
                    "{} is a link to nothing; restore its target, or remove it to start over",
                    path.display()
                )));
            }
            let Some(partition) = legacy::partition_of(&name, &self.route.booblik_topic) else {
                continue;
            };
            let bytes = dir.disk.read(&path, legacy::MAX_FILE_BYTES + 1).await;
            let position = legacy::decode(&bytes.map_err(dir.cannot("read", &path))?).ok_or_else(|| {
                StoreError::Damaged(format!(
                    "{} is empty or garbled; write the partition's next offset into it as plain digits, or 0 to relay all of it again",
                    path.display()
                ))
            })?;
            positions.insert(partition, position);
        }
        let origin = if positions.is_empty() { Origin::FirstStart } else { Origin::Imported };
        Ok((positions, origin))
    }

    fn decode(&self, bytes: &[u8]) -> Result<(Positions, Origin), StoreError> {
        let positions = checkpoint::decode(bytes, &self.route).map_err(|error| {
            let what = format!("the checkpoint {}", self.path.display());
            StoreError::unreadable(&what, &error, "restore it from a backup, or", "STATE_DIR")
        })?;
        Ok((positions, Origin::Checkpoint))
    }
}

impl<D: Disk> OffsetStore for FileOffsetStore<D> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        if self.lock.is_none() {
            self.lock = Some(self.acquire().await?);
        }
        if let Some(bytes) = self.read().await? {
            return self.decode(&bytes);
        }
        self.dir.sync_parents().await?;
        self.import().await
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        let (route, text) = (&self.route, checkpoint::encode(&self.route, positions));
        self.dir
            .replace(&route.file_name("checkpoint"), &route.file_name("tmp"), text.as_bytes())
            .await
    }
}
