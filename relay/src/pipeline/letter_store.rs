//! Keeps dead letters as files in a directory. Unlike either broker, it takes a record of any size.

use std::path::PathBuf;

use super::ports::{DeadLetters, Disk, StoreError};
use super::settings::Settings;
use super::state_dir::StateDir;
use crate::decide::letter::Letter;
use crate::decide::route::{Direction, Route};

/// A file ends with the letter that takes it past this.
const FILE_BYTES: usize = 1 << 20;

pub struct FileLetters<D> {
    dir: StateDir<D>,
    direction: Direction,
    route: Route,
}

impl<D> FileLetters<D> {
    /// `dir` is absolute, and is made when the first letter comes.
    pub fn new(disk: D, dir: PathBuf, settings: &Settings) -> Self {
        Self {
            dir: StateDir { disk, path: dir },
            direction: settings.direction,
            route: settings.route.clone(),
        }
    }
}

impl<D: Disk> DeadLetters for FileLetters<D> {
    async fn store(&self, letters: &[Letter]) -> Result<(), StoreError> {
        self.dir.create().await?;
        self.dir.sync_parents().await?;
        let mut letters = letters.iter().peekable();
        while let Some(&first) = letters.peek() {
            let mut lines = Vec::new();
            while let Some(letter) = letters.next_if(|_| lines.len() < FILE_BYTES) {
                let written = letter.write(self.direction, &self.route, &mut lines);
                written.map_err(|error| StoreError::Unavailable(error.to_string()))?;
            }
            // The checksum keeps routes and replayed logs apart, and lets a retry replace its own file.
            let stem = format!(
                "{}-{:020}-{:08x}",
                first.partition,
                first.batch.first(),
                crc32c::crc32c(&lines)
            );
            self.dir.replace(&format!("{stem}.jsonl"), &format!("{stem}.tmp"), &lines).await?;
        }
        Ok(())
    }
}
