//! Keeps the positions in one file of the state directory.
//!
//! A save is: temporary file, fsync, rename, fsync of the directory. So after any crash the name
//! leads to a whole checkpoint, the old or the new. A failed save is repeated from its first step,
//! because a second fsync of the same data can succeed without having written it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::ports::{Disk, OffsetStore, StoreError};
use crate::decide::checkpoint::{self, FormatError, Positions};
use crate::decide::event::Origin;
use crate::decide::legacy;
use crate::decide::route::Route;

pub struct FileOffsetStore<D: Disk> {
    disk: D,
    route: Route,
    dir: PathBuf,
    path: PathBuf,
    lock: Option<D::Lock>,
}

impl<D: Disk> FileOffsetStore<D> {
    /// `dir` is absolute. Nothing is touched until the first load.
    pub fn new(disk: D, dir: PathBuf, route: Route) -> Self {
        let path = dir.join(route.file_name("checkpoint"));
        Self { disk, route, dir, path, lock: None }
    }

    async fn acquire(&self) -> Result<D::Lock, StoreError> {
        self.disk.create_dir_all(&self.dir).await.map_err(self.cannot("create", &self.dir))?;
        let path = self.dir.join(self.route.file_name("lock"));
        self.disk.lock(&path).await.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => StoreError::Refused(format!(
                "another relay holds {}; stop it first, or give this relay its own STATE_DIR",
                path.display()
            )),
            _ => self.cannot("lock", &path)(error),
        })
    }

    /// Without a checkpoint: the original relay's positions, if it left any.
    async fn import(&self) -> Result<(Positions, Origin), StoreError> {
        let mut positions = Positions::new();
        for name in self.disk.list(&self.dir).await.map_err(self.cannot("list", &self.dir))? {
            let path = self.dir.join(&name);
            if path == self.path {
                return Err(StoreError::Refused(format!(
                    "{} is a link to nothing; restore its target, or remove it to start over",
                    path.display()
                )));
            }
            let Some(partition) = legacy::partition_of(&name, &self.route.booblik_topic) else {
                continue;
            };
            let bytes = self
                .disk
                .read(&path, legacy::MAX_FILE_BYTES + 1)
                .await
                .map_err(self.cannot("read", &path))?;
            let position = legacy::decode(&bytes).ok_or_else(|| {
                StoreError::Refused(format!(
                    "{} is empty or garbled; write the partition's next offset into it as plain digits, or 0 to relay all of it again",
                    path.display()
                ))
            })?;
            positions.insert(partition, position);
        }
        let origin = if positions.is_empty() { Origin::FirstStart } else { Origin::Imported };
        Ok((positions, origin))
    }

    /// The directory may be new, and a power cut that took it would take the checkpoint with it.
    async fn sync_parents(&self) -> Result<(), StoreError> {
        for parent in self.dir.ancestors().skip(1) {
            // A parent that refuses this is not one the relay has just written to.
            if let Err(error @ StoreError::Unavailable(_)) =
                self.disk.fsync_dir(parent).await.map_err(self.cannot("sync", parent))
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn refuse(&self, error: &FormatError) -> StoreError {
        let path = self.path.display();
        let quoted = format!("'{}'", path.to_string().replace('\'', r"'\''"));
        let remedy = match error {
            FormatError::Damaged(_) => format!(
                "restore it from a backup, or run `mv {quoted} {quoted}.damaged` to start again from the .offset files beside it, or else from RELAY_START"
            ),
            FormatError::Newer(_) => "run the newer relay that wrote it".to_owned(),
            FormatError::OtherRoute(_) => {
                "correct the topics, or give this relay its own STATE_DIR".to_owned()
            }
        };
        StoreError::Refused(format!("the checkpoint {path} {error}; {remedy}"))
    }

    fn cannot(&self, verb: &str, path: &Path) -> impl FnOnce(io::Error) -> StoreError {
        move |error| {
            let what = format!("cannot {verb} {}", path.display());
            match error.kind() {
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                    StoreError::Refused(format!(
                        "{what} as {}: {error}; let that user write to the directory and its files, or set STATE_DIR",
                        self.disk.user()
                    ))
                }
                ErrorKind::NotFound
                | ErrorKind::AlreadyExists
                | ErrorKind::NotADirectory
                | ErrorKind::IsADirectory
                | ErrorKind::InvalidInput
                | ErrorKind::InvalidFilename
                | ErrorKind::Unsupported => StoreError::Refused(format!(
                    "{what}: {error}; STATE_DIR must be a directory of plain files, on a file system with locks and fsync"
                )),
                _ => StoreError::Unavailable(format!(
                    "{what}: {error}; free or mend the disk, and the relay goes on by itself"
                )),
            }
        }
    }
}

impl<D: Disk> OffsetStore for FileOffsetStore<D> {
    async fn load(&mut self) -> Result<(Positions, Origin), StoreError> {
        if self.lock.is_none() {
            self.lock = Some(self.acquire().await?);
        }
        match self.disk.read(&self.path, checkpoint::MAX_FILE_BYTES + 1).await {
            Ok(bytes) => {
                let positions =
                    checkpoint::decode(&bytes, &self.route).map_err(|error| self.refuse(&error))?;
                Ok((positions, Origin::Checkpoint))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.sync_parents().await?;
                self.import().await
            }
            Err(error) => Err(self.cannot("read", &self.path)(error)),
        }
    }

    async fn save(&mut self, positions: &Positions) -> Result<(), StoreError> {
        let (text, temporary) = (
            checkpoint::encode(&self.route, positions),
            self.dir.join(self.route.file_name("tmp")),
        );
        let file = self.disk.create(&temporary).await.map_err(self.cannot("create", &temporary))?;
        self.disk.write(&file, text.as_bytes()).await.map_err(self.cannot("write", &temporary))?;
        self.disk.fsync(&file).await.map_err(self.cannot("sync", &temporary))?;
        self.disk
            .rename(&temporary, &self.path)
            .await
            .map_err(self.cannot("replace", &self.path))?;
        self.disk.fsync_dir(&self.dir).await.map_err(self.cannot("sync", &self.dir))
    }
}
