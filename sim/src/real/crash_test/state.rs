//! Watches and damages the files of the program's state directory, without knowing their format.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use walkdir::WalkDir;

use super::disk::MAX_FILE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Damage {
    Emptied,
    CutShort,
    BitFlipped,
}

/// Each file's path, size and time of change.
pub(super) type Listing = Vec<(PathBuf, u64, Option<SystemTime>)>;

pub(super) fn list(dir: &Path) -> Listing {
    let files = WalkDir::new(dir)
        .sort_by_file_name()
        .into_iter()
        .flatten()
        .filter(|it| it.file_type().is_file());
    files
        .filter_map(|it| {
            it.metadata().ok().map(|found| (it.into_path(), found.len(), found.modified().ok()))
        })
        .collect()
}

/// Damages each file that is not empty, and returns whether there was one. `position` is probably stored.
pub(super) fn damage(dir: &Path, damage: Damage, position: u64) -> io::Result<bool> {
    let mut files = list(dir);
    files.retain(|(_, size, _)| (1..=MAX_FILE_BYTES).contains(size));
    for (path, ..) in &files {
        let mut bytes = fs::read(path)?;
        let at = leading_digit(&bytes, position).unwrap_or(bytes.len() / 2);
        match damage {
            Damage::Emptied => bytes.clear(),
            Damage::CutShort => bytes.truncate((at + 1).min(bytes.len() - 1)),
            Damage::BitFlipped => bytes[at] ^= 1,
        }
        fs::write(path, bytes)?;
    }
    Ok(!files.is_empty())
}

/// Finds the position, or the offset before it, as text or in binary, and returns the place of its highest digit.
/// Damage there leaves a number that still parses, which only a checksum can reveal.
fn leading_digit(bytes: &[u8], position: u64) -> Option<usize> {
    let forms = [position, position.saturating_sub(1)].into_iter().flat_map(|it| {
        [
            (it.to_string().into_bytes(), 0),
            (it.to_be_bytes()[4..].to_vec(), 2),
            (it.to_le_bytes()[..4].to_vec(), 1),
        ]
    });
    forms.into_iter().find_map(|(form, digit)| {
        Some(bytes.windows(form.len()).position(|it| it == form)? + digit)
    })
}
