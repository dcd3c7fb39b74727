//! The real file system. Each call runs on a blocking thread, so a hung disk stops only the checkpoint step.
//!
//! A call goes on when its caller has given up on it, as at the deadline of a stop. So each call holds
//! the directory's lock until it has ended, and no call can write once another relay may have the lock.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use crate::ports::Disk;

const MAX_DIR_ENTRIES: usize = 100_000;

#[derive(Clone, Debug)]
pub struct RealDisk {
    /// The permissions of new files, before the umask.
    mode: u32,
    lock: RefCell<Weak<File>>,
}

impl Default for RealDisk {
    fn default() -> Self {
        Self { mode: 0o666, lock: RefCell::default() }
    }
}

impl RealDisk {
    /// For files that hold payloads, which only the relay's user may read.
    pub fn private() -> Self {
        Self { mode: 0o600, ..Self::default() }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let lock = self.lock.borrow().upgrade();
        tokio::task::spawn_blocking(move || {
            let _lock = lock;
            call()
        })
        .await?
    }

    async fn at<T: Send + 'static>(
        &self,
        path: &Path,
        call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let path = path.to_owned();
        self.blocking(move || call(&path)).await
    }
}

impl Disk for RealDisk {
    type File = Arc<File>;
    type Lock = Arc<File>;

    fn user(&self) -> String {
        format!("uid {}", rustix::process::geteuid().as_raw())
    }

    async fn create_dir_all(&self, dir: &Path) -> io::Result<()> {
        self.at(dir, |dir| fs::create_dir_all(dir)).await
    }

    async fn lock(&self, path: &Path) -> io::Result<Arc<File>> {
        let lock = |path: &Path| {
            let file = File::options().create(true).append(true).open(path)?;
            file.try_lock()?;
            Ok(Arc::new(file))
        };
        self.at(path, lock).await.inspect(|file| drop(self.lock.replace(Arc::downgrade(file))))
    }

    async fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.at(dir, |dir| {
            let names = fs::read_dir(dir)?
                .take(MAX_DIR_ENTRIES + 1)
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            if names.len() > MAX_DIR_ENTRIES {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidInput,
                    format!("it has over {MAX_DIR_ENTRIES} entries"),
                ));
            }
            names.sort();
            Ok(names)
        })
        .await
    }

    async fn read(&self, path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
        self.at(path, move |path| {
            let mut bytes = Vec::new();
            File::open(path)?.take(max_bytes as u64).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
        .await
    }

    async fn create(&self, path: &Path) -> io::Result<Arc<File>> {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(self.mode);
        self.at(path, move |path| options.open(path).map(Arc::new)).await
    }

    async fn write(&self, file: &Arc<File>, bytes: &[u8]) -> io::Result<()> {
        let (mut file, bytes) = (file.clone(), bytes.to_owned());
        self.blocking(move || file.write_all(&bytes)).await
    }

    async fn fsync(&self, file: &Arc<File>) -> io::Result<()> {
        let file = file.clone();
        self.blocking(move || file.sync_all()).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let to = to.to_owned();
        self.at(from, move |from| fs::rename(from, to)).await
    }

    async fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.at(dir, |dir| File::open(dir)?.sync_all()).await
    }
}
