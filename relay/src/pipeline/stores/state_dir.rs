//! A directory whose files are replaced whole.
//!
//! A replacement is: temporary file, fsync, rename, fsync of the directory. So after any crash the
//! name leads to a whole file, the old or the new. A failed one is repeated from its first step,
//! because a second fsync of the same data can succeed without having written it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::core::{Error, Result};
use crate::ports::Disk;

pub(crate) struct StateDir<D> {
    pub(crate) disk: D,
    /// Absolute.
    pub(crate) path: PathBuf,
}

impl<D: Disk> StateDir<D> {
    pub(crate) async fn create(&self) -> Result<()> {
        self.disk.create_dir_all(&self.path).await.map_err(self.cannot("create", &self.path))
    }

    /// The directory may be new, and a power cut that took it would take its files with it.
    pub(crate) async fn sync_parents(&self) -> Result<()> {
        for parent in self.path.ancestors().skip(1) {
            // A parent that refuses this is not one the relay has just written to.
            if let Err(error) =
                self.disk.fsync_dir(parent).await.map_err(self.cannot("sync", parent))
                && error.is_retry()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    pub(crate) async fn replace(&self, name: &str, temporary: &str, bytes: &[u8]) -> Result<()> {
        let (path, temporary) = (self.path.join(name), self.path.join(temporary));
        let file = self.disk.create(&temporary).await.map_err(self.cannot("create", &temporary))?;
        self.disk.write(&file, bytes).await.map_err(self.cannot("write", &temporary))?;
        self.disk.fsync(&file).await.map_err(self.cannot("sync", &temporary))?;
        self.disk.rename(&temporary, &path).await.map_err(self.cannot("replace", &path))?;
        self.disk.fsync_dir(&self.path).await.map_err(self.cannot("sync", &self.path))
    }

    pub(crate) fn cannot(&self, verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |error| {
            let what = format!("cannot {verb} {}", path.display());
            match error.kind() {
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                    Error::halt(format!("{what} as {}: {error}", self.disk.user())).remedy("let that user write to the directory and its files, or set STATE_DIR")
                }
                ErrorKind::NotFound
                | ErrorKind::AlreadyExists
                | ErrorKind::NotADirectory
                | ErrorKind::IsADirectory
                | ErrorKind::InvalidInput
                | ErrorKind::InvalidFilename
                | ErrorKind::Unsupported => Error::halt(format!("{what}: {error}")).remedy("STATE_DIR must be a directory of plain files, on a file system with locks and fsync"),
                _ => Error::retry(format!("{what}: {error}")).remedy("free or mend the disk, and the relay goes on by itself"),
            }
        }
    }
}
