//! The real file system. Each call runs on a blocking thread, so a hung disk stops only the saver.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use crate::pipeline::ports::Disk;

const MAX_DIR_ENTRIES: usize = 100_000;

#[derive(Clone, Copy, Debug)]
pub struct RealDisk;

async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(call).await?
}

async fn at<T: Send + 'static>(
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    blocking(move || call(&path)).await
}

impl Disk for RealDisk {
    type File = Arc<File>;
    type Lock = File;

    fn user(&self) -> String {
        format!("uid {}", rustix::process::geteuid().as_raw())
    }

    async fn create_dir_all(&self, dir: &Path) -> io::Result<()> {
        at(dir, |dir| fs::create_dir_all(dir)).await
    }

    async fn lock(&self, path: &Path) -> io::Result<File> {
        at(path, |path| {
            let file = File::options().create(true).append(true).open(path)?;
            file.try_lock()?;
            Ok(file)
        })
        .await
    }

    async fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        at(dir, |dir| {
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
        at(path, move |path| {
            let mut bytes = Vec::new();
            File::open(path)?.take(max_bytes as u64).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
        .await
    }

    async fn create(&self, path: &Path) -> io::Result<Arc<File>> {
        at(path, |path| File::create(path).map(Arc::new)).await
    }

    async fn write(&self, file: &Arc<File>, bytes: &[u8]) -> io::Result<()> {
        let (mut file, bytes) = (file.clone(), bytes.to_owned());
        blocking(move || file.write_all(&bytes)).await
    }

    async fn fsync(&self, file: &Arc<File>) -> io::Result<()> {
        let file = file.clone();
        blocking(move || file.sync_all()).await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let to = to.to_owned();
        at(from, move |from| fs::rename(from, to)).await
    }

    async fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        at(dir, |dir| File::open(dir)?.sync_all()).await
    }
}
