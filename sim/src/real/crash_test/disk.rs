//! Remembers what the program has synced in its state directory, and leaves what a power cut could leave.
//!
//! A file's data is safe only after that file's sync, and a name only after its directory's sync. Files are known
//! by inode, so a sync still counts after a rename. A sync counts from the moment at which it is called. That is
//! a little early, so the model can miss a fault, and cannot invent one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

/// The most that a file may hold. The state directory is copied at each sync.
pub(super) const MAX_FILE_BYTES: u64 = 64 << 20;

/// What a power cut leaves of the changes that were not synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Survivors {
    Nothing,
    /// New names, renames and truncations survive, and the data does not.
    Names,
    /// New sizes survive as well, and what was written there reads as zeros.
    Sizes,
}

enum Name {
    Inode(u64),
    Link(PathBuf),
}

/// A file or a directory, as its last sync left it.
struct Node {
    /// While this is open, no other file gets the same inode.
    handle: File,
    names: BTreeMap<OsString, Name>,
    data: Vec<u8>,
    /// The least size that the file has had since.
    least_size: u64,
}

pub(super) struct Disk {
    root: PathBuf,
    nodes: BTreeMap<u64, Node>,
    /// The power fails once this many more syncs have begun or ended. At zero it is off.
    pub(super) fails_in: Option<u32>,
    /// Why the model no longer knows what is synced.
    pub(super) error: Option<io::Error>,
}

impl Disk {
    /// All that the directory holds now counts as synced.
    pub(super) fn new(root: &Path) -> io::Result<Self> {
        let mut disk =
            Self { root: root.to_owned(), nodes: BTreeMap::new(), fails_in: None, error: None };
        disk.sync_all(true)?;
        Ok(disk)
    }

    fn node(&mut self, path: &Path) -> io::Result<(u64, &mut Node)> {
        let handle = File::open(path)?;
        let inode = handle.metadata()?.ino();
        let new = Node { handle, names: BTreeMap::new(), data: Vec::new(), least_size: 0 };
        Ok((inode, self.nodes.entry(inode).or_insert(new)))
    }

    /// Whether a sync of this path counts. A file from elsewhere may yet be renamed into the directory.
    pub(super) fn follows(&self, path: &Path) -> bool {
        let may_move_in = |it: fs::Metadata| {
            it.is_file()
                && it.len() <= MAX_FILE_BYTES
                && self.root.metadata().is_ok_and(|root| root.dev() == it.dev())
        };
        path.canonicalize().is_ok_and(|it| it.starts_with(&self.root))
            || path.metadata().is_ok_and(may_move_in)
    }

    /// Notes the size of a file that is about to be written, since it may have been truncated.
    pub(super) fn note_size(&mut self, path: &Path) -> io::Result<()> {
        let found = fs::metadata(path)?;
        self.nodes
            .entry(found.ino())
            .and_modify(|it| it.least_size = found.len().min(it.least_size));
        Ok(())
    }

    pub(super) fn sync(&mut self, path: &Path) -> io::Result<()> {
        let (mut names, kind) = (BTreeMap::new(), fs::metadata(path)?.file_type());
        if kind.is_file() {
            self.forget_unreachable();
            let (_, node) = self.node(path)?;
            node.least_size = size(&node.handle)?;
            node.data.resize(usize::try_from(node.least_size).map_err(io::Error::other)?, 0);
            return node.handle.read_exact_at(&mut node.data, 0);
        }
        for entry in fs::read_dir(path)? {
            let (path, name, kind) =
                entry.and_then(|it| Ok((it.path(), it.file_name(), it.file_type()?)))?;
            let found = match kind {
                _ if kind.is_symlink() => fs::read_link(path).map(Name::Link),
                _ if kind.is_file() || kind.is_dir() => {
                    self.node(&path).map(|(inode, _)| Name::Inode(inode))
                }
                _ => continue,
            };
            // Another thread may have removed the name meanwhile.
            if !found.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                names.insert(name, found?);
            }
        }
        self.node(path)?.1.names = names;
        self.forget_unreachable();
        Ok(())
    }

    /// Syncs every directory, and `with_files` every file too.
    pub(super) fn sync_all(&mut self, with_files: bool) -> io::Result<()> {
        for entry in WalkDir::new(self.root.clone()).into_iter().flatten() {
            if entry.file_type().is_dir() || (with_files && entry.file_type().is_file()) {
                self.sync(entry.path())?;
            }
        }
        Ok(())
    }

    /// Closes the files that no power cut could bring back.
    fn forget_unreachable(&mut self) {
        let names = self.nodes.values().flat_map(|it| it.names.values());
        let reachable: BTreeSet<_> = names
            .filter_map(|it| if let Name::Inode(inode) = it { Some(*inode) } else { None })
            .collect();
        self.nodes.retain(|inode, it| {
            reachable.contains(inode) || it.handle.metadata().is_ok_and(|it| it.nlink() > 0)
        });
    }

    /// Replaces what the directory holds with what survives. The program must have ended.
    pub(super) fn cut_power(&mut self, survivors: Survivors) -> io::Result<()> {
        self.error.take().map_or(Ok(()), Err)?;
        if survivors != Survivors::Nothing {
            self.sync_all(false)?;
        }
        let root = self.root.clone();
        let (inode, _) = self.node(&root)?;
        fs::remove_dir_all(&root)?;
        self.restore(inode, &root, survivors)?;
        *self = Self::new(&root)?;
        Ok(())
    }

    fn restore(&self, inode: u64, path: &Path, survivors: Survivors) -> io::Result<()> {
        let Node { handle, names, data, least_size } = &self.nodes[&inode];
        let found = handle.metadata()?;
        if found.is_dir() {
            fs::create_dir(path)?;
        } else {
            let file = File::create(path)?;
            file.write_all_at(data, 0)?;
            match survivors {
                Survivors::Nothing => {}
                Survivors::Names => file.set_len(found.len().min(*least_size))?,
                Survivors::Sizes => {
                    file.set_len(*least_size).and_then(|()| file.set_len(size(handle)?))?
                }
            }
        }
        for (name, target) in names {
            match target {
                Name::Inode(inode) => self.restore(*inode, &path.join(name), survivors)?,
                Name::Link(target) => symlink(target, path.join(name))?,
            }
        }
        fs::set_permissions(path, found.permissions())
    }
}

fn size(file: &File) -> io::Result<u64> {
    let size = Some(file.metadata()?.len()).filter(|&size| size <= MAX_FILE_BYTES);
    size.ok_or_else(|| io::Error::other("a state file is larger than 64 MiB"))
}

#[cfg(test)]
mod tests {
    use super::Survivors::{Names, Nothing, Sizes};
    use super::*;

    /// Saves `new!` over a synced `old`, and returns what each kind of power cut leaves.
    fn left_by(steps: &str) -> [String; 3] {
        [Nothing, Names, Sizes].map(|survivors| {
            let dir = tempfile::tempdir().unwrap();
            let (file, temporary) = (dir.path().join("position"), dir.path().join("new"));
            fs::write(&file, "old").unwrap();
            let mut disk = Disk::new(dir.path()).unwrap();
            for step in steps.split(' ') {
                match step {
                    "truncate" => fs::write(&file, "").and_then(|()| disk.note_size(&file)),
                    "overwrite" => fs::write(&file, "new!"),
                    "write" => fs::write(&temporary, "new!"),
                    "fsync" => disk.sync(&temporary),
                    "rename" => fs::rename(&temporary, &file),
                    _ => disk.sync(dir.path()),
                }
                .unwrap();
            }
            disk.cut_power(survivors).unwrap();
            fs::read_to_string(file).unwrap()
        })
    }

    #[test]
    fn a_file_that_no_power_cut_can_bring_back_is_closed_without_a_directory_sync() {
        let dir = tempfile::tempdir().unwrap();
        let (mut disk, new) = (Disk::new(dir.path()).unwrap(), dir.path().join("new"));
        for _ in 0..20 {
            fs::write(&new, "new").and_then(|()| disk.sync(&new)).unwrap();
            fs::rename(&new, dir.path().join("position")).unwrap();
        }
        assert_eq!(disk.nodes.len(), 3);
    }

    #[test]
    fn only_both_syncs_make_a_save_survive_every_power_cut() {
        assert_eq!(left_by("write fsync rename fsync-directory"), ["new!"; 3]);
        assert_eq!(left_by("write fsync rename"), ["old", "new!", "new!"]);
        assert_eq!(left_by("write rename fsync-directory"), ["", "", "\0\0\0\0"]);
        assert_eq!(left_by("write rename"), ["old", "", "\0\0\0\0"]);
        assert_eq!(left_by("truncate overwrite"), ["old", "", "\0\0\0\0"]);
        assert_eq!(left_by("write"), ["old"; 3]);
    }
}
