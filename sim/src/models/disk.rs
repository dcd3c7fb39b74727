//! Models one directory on a disk with a page cache.
//!
//! A file's data is durable only after the file's fsync, its name only after the directory's fsync,
//! and the directory only after its parent's fsync. A failed fsync drops the data that it should
//! have written, as Linux does, so a second fsync succeeds and writes nothing.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::pending;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use booblik_relay::ports::Disk;
use strum::VariantArray;

use crate::history::{Fault, Recorder};
use crate::plan::{Damage, Data, DiskCall, Names, PowerCut};

pub(crate) const DIR: &str = "/state";

#[derive(Clone, Default)]
struct File {
    cached: Vec<u8>,
    durable: Vec<u8>,
    is_dirty: bool,
}

/// The files by name, or `None` if the directory does not exist.
type Image = Option<BTreeMap<String, Vec<u8>>>;

#[derive(Default)]
struct Contents {
    files: Vec<File>,
    /// The directory's entries at its last sync, and after each change since. The list is empty
    /// until the directory is created.
    names: Vec<BTreeMap<String, usize>>,
    is_dir_durable: bool,
}

impl Contents {
    fn from_image(image: Image) -> Self {
        let Some(image) = image else { return Self::default() };
        let names = vec![image.keys().cloned().zip(0..).collect()];
        let files = image.into_values().map(|bytes| File {
            cached: bytes.clone(),
            durable: bytes,
            is_dirty: false,
        });
        Self { files: files.collect(), names, is_dir_durable: true }
    }

    /// Returns what a power cut would leave, and the faults that this outcome amounts to.
    fn after(&self, cut: PowerCut) -> (Image, Vec<Fault>) {
        let kept = match cut.names {
            Names::Lost => self.names.first().filter(|_| self.is_dir_durable),
            Names::Partly => self.names.get(self.names.len() / 2),
            Names::Kept => self.names.last(),
        };
        let mut faults = Vec::from_iter((kept != self.names.last()).then_some(Fault::NameLost));
        let survivor = |(name, &number): (&String, &usize)| {
            let File { cached, durable, .. } = &self.files[number];
            let half = cached.len() / 2;
            let (bytes, fault) = match cut.data {
                Data::Kept => return (name.clone(), cached.clone()),
                _ if cached == durable => return (name.clone(), cached.clone()),
                Data::Lost => (durable.clone(), Fault::DataLost),
                Data::Prefix => (cached[..half].to_vec(), Fault::DataCutToPrefix),
                Data::Torn => (
                    durable
                        .iter()
                        .chain(std::iter::repeat(&0))
                        .take(half)
                        .chain(&cached[half..])
                        .copied()
                        .collect(),
                    Fault::DataTorn,
                ),
                Data::Zeros => (vec![0; cached.len()], Fault::DataZeroed),
            };
            faults.push(fault);
            faults.extend(
                (self.names[0].get(name) != Some(&number)).then_some(Fault::NameBeforeData),
            );
            (name.clone(), bytes)
        };
        (kept.map(|names| names.iter().map(survivor).collect()), faults)
    }

    fn names(&self) -> io::Result<&BTreeMap<String, usize>> {
        self.names.last().ok_or(ErrorKind::NotFound.into())
    }

    fn find(&self, path: &Path) -> io::Result<usize> {
        self.names()?.get(&name(path)).copied().ok_or(ErrorKind::NotFound.into())
    }

    fn link(&mut self, path: &Path, file: usize, instead_of: Option<&Path>) -> io::Result<()> {
        let mut names = self.names()?.clone();
        instead_of.map(|old| names.remove(&name(old)));
        names.insert(name(path), file);
        self.names.push(names);
        Ok(())
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// An armed disk error, with the fields of the plan's `disk-error` step.
#[derive(Clone, Copy)]
pub(crate) struct Failing {
    pub(crate) call: Option<DiskCall>,
    pub(crate) full: bool,
    pub(crate) applied: bool,
    pub(crate) times: u8,
}

struct State {
    contents: Contents,
    rng: fastrand::Rng,
    failing: Option<Failing>,
    slow_ms: Option<u16>,
    /// The process is dead, so the call that it was making must have no effect.
    is_frozen: bool,
}

#[derive(Clone)]
pub(crate) struct SimDisk {
    state: Rc<RefCell<State>>,
    history: Recorder,
}

impl SimDisk {
    pub(crate) fn new(history: Recorder, seed: u64, image: Image) -> Self {
        let state = State {
            contents: Contents::from_image(image),
            rng: fastrand::Rng::with_seed(seed),
            failing: None,
            slow_ms: None,
            is_frozen: false,
        };
        Self { state: Rc::new(RefCell::new(state)), history }
    }

    pub(crate) fn fail(&self, failing: Option<Failing>) {
        self.state.borrow_mut().failing = failing;
    }

    pub(crate) fn slow_down(&self, ms: Option<u16>) {
        self.state.borrow_mut().slow_ms = ms;
    }

    pub(crate) fn freeze(&self, is_frozen: bool) {
        self.state.borrow_mut().is_frozen = is_frozen;
    }

    pub(crate) fn cut_power(&self, cut: PowerCut) {
        let contents = &mut self.state.borrow_mut().contents;
        let (image, faults) = contents.after(cut);
        *contents = Contents::from_image(image);
        for fault in faults {
            self.history.fired(fault);
        }
    }

    /// Returns one power cut for each different disk state that a cut could leave now.
    pub(crate) fn distinct_cuts(&self) -> Vec<PowerCut> {
        let (contents, mut cuts) = (&self.state.borrow().contents, BTreeMap::new());
        for &names in Names::VARIANTS {
            for &data in Data::VARIANTS {
                cuts.entry(contents.after(PowerCut { names, data }).0)
                    .or_insert(PowerCut { names, data });
            }
        }
        cuts.into_values().collect()
    }

    /// The files that the worst power cut would leave now.
    pub(crate) fn durable_files(&self) -> BTreeMap<String, Vec<u8>> {
        self.state
            .borrow()
            .contents
            .after(PowerCut { names: Names::Lost, data: Data::Lost })
            .0
            .unwrap_or_default()
    }

    /// Changes a file at rest and returns what it held, if it exists.
    pub(crate) fn rewrite(
        &self,
        path: &Path,
        change: impl FnOnce(&mut Vec<u8>),
    ) -> Option<Vec<u8>> {
        let contents = &mut self.state.borrow_mut().contents;
        let number = contents.find(path).ok()?;
        let file = &mut contents.files[number];
        let was = file.cached.clone();
        change(&mut file.cached);
        file.durable.clone_from(&file.cached);
        Some(was)
    }

    /// Runs one disk call, with its latency and any armed error. `effect` is told whether the call
    /// takes full effect. Only a write and an fsync change anything when they do not.
    async fn call<T>(
        &self,
        call: DiskCall,
        effect: impl FnOnce(&mut Contents, bool) -> io::Result<T>,
    ) -> io::Result<T> {
        let slow_ms =
            self.state.borrow_mut().slow_ms.take().inspect(|_| self.history.fired(Fault::SlowDisk));
        let ms = slow_ms.unwrap_or_else(|| self.state.borrow_mut().rng.u16(0..4));
        tokio::time::sleep(Duration::from_millis(ms.into())).await;
        if self.state.borrow().is_frozen {
            return pending().await;
        }
        let State { contents, failing, .. } = &mut *self.state.borrow_mut();
        let Some(failing) = failing
            .as_mut()
            .filter(|failing| failing.times > 0 && failing.call.is_none_or(|only| only == call))
        else {
            return effect(contents, true);
        };
        failing.times -= 1;
        if failing.applied || matches!(call, DiskCall::Write | DiskCall::Fsync) {
            effect(contents, failing.applied).ok();
        }
        if matches!(call, DiskCall::Fsync | DiskCall::DirFsync) {
            self.history.fired(Fault::FsyncFailed);
        }
        self.history.fired(if failing.full { Fault::DiskFull } else { Fault::DiskIoError });
        Err(if failing.full {
            ErrorKind::StorageFull.into()
        } else {
            io::Error::other("input/output error")
        })
    }
}

/// Damages a file's bytes. Every kind of damage changes a file that is not empty.
pub(crate) fn damage(bytes: &mut Vec<u8>, how: Damage, at: u16) {
    let at = usize::from(at).checked_rem(8 * bytes.len());
    match (how, at) {
        (_, None) => {}
        (Damage::Prefix, Some(bit)) => bytes.truncate(bit / 8),
        (Damage::BitFlip, Some(bit)) => bytes[bit / 8] ^= 1 << (bit % 8),
        (Damage::Zeros, _) => bytes.fill(0),
    }
}

impl Disk for SimDisk {
    type File = usize;
    /// One relay runs at a time, so there is nobody to keep out.
    type Lock = ();

    fn user(&self) -> String {
        "the simulated user".to_owned()
    }

    async fn create_dir_all(&self, _: &Path) -> io::Result<()> {
        self.call(DiskCall::Mkdir, |contents, _| {
            contents.names.resize_with(contents.names.len().max(1), BTreeMap::new);
            Ok(())
        })
        .await
    }

    async fn lock(&self, _: &Path) -> io::Result<()> {
        self.call(DiskCall::Lock, |contents, _| contents.names().map(drop)).await
    }

    async fn list(&self, _: &Path) -> io::Result<Vec<String>> {
        self.call(DiskCall::List, |contents, _| Ok(contents.names()?.keys().cloned().collect()))
            .await
    }

    async fn read(&self, path: &Path, max_bytes: usize) -> io::Result<Vec<u8>> {
        self.call(DiskCall::Read, |contents, _| {
            Ok(contents.files[contents.find(path)?]
                .cached
                .iter()
                .take(max_bytes)
                .copied()
                .collect())
        })
        .await
    }

    async fn create(&self, path: &Path) -> io::Result<usize> {
        self.call(DiskCall::Create, |contents, _| {
            let number = contents.find(path).unwrap_or(contents.files.len());
            if number == contents.files.len() {
                contents.files.push(File::default());
                contents.link(path, number, None)?;
            }
            contents.files[number].cached.clear();
            contents.files[number].is_dirty = true;
            Ok(number)
        })
        .await
    }

    async fn write(&self, &number: &usize, bytes: &[u8]) -> io::Result<()> {
        self.call(DiskCall::Write, |contents, works| {
            contents.files[number].cached.extend(if works {
                bytes
            } else {
                &bytes[..bytes.len() / 2]
            });
            contents.files[number].is_dirty = true;
            Ok(())
        })
        .await
    }

    async fn fsync(&self, &number: &usize) -> io::Result<()> {
        self.call(DiskCall::Fsync, |contents, works| {
            let file = &mut contents.files[number];
            if std::mem::take(&mut file.is_dirty) && works {
                file.durable.clone_from(&file.cached);
            }
            Ok(())
        })
        .await
    }

    async fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.call(DiskCall::Rename, |contents, _| {
            contents.link(to, contents.find(from)?, Some(from))
        })
        .await
    }

    async fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.call(DiskCall::DirFsync, |contents, _| {
            if dir == Path::new(DIR) {
                contents.names = vec![contents.names()?.clone()];
            } else {
                contents.is_dir_durable = !contents.names.is_empty();
            }
            Ok(())
        })
        .await
    }
}
