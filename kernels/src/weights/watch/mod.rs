//! Tells whether mapped files still hold the bytes that a model was loaded from.
//!
//! Invariant: [`FileWatcher::read`] gives a result only if the files held those bytes before and after it was
//! computed.
//!
//! A check costs one `fstat` for each file. Only when a stamp has moved are the bytes compared with their digest,
//! which tells a write from a `touch`, a `chmod` or a new link. A file that is no longer mapped cannot do harm.

mod digest;
#[cfg(all(test, unix))]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, TryLockError, Weak};
use std::time::{Duration, Instant};

use blake3::Hash;
use digest::BLOCK_BYTES;

use super::blob::Blob;
use super::mapped::{FileStamp, Mapping, lower_thread_priority};

/// The most bytes that are hashed while a caller waits. Larger models are hashed in the background.
const QUICK_BYTES: u64 = 128 << 20;
/// A write moves the stamp before it moves the bytes, and a coarse clock may not move at the next write.
/// So the bytes are compared until a stamp has been known for this long.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// A file no longer holds what was loaded.
#[derive(Clone, Debug)]
pub struct FileChanged(PathBuf);

impl fmt::Display for FileChanged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} was overwritten or became unreadable while the model was using it; restart to load it \
             again. To replace a file in use, write the new one beside it and rename it",
            self.0.display()
        )
    }
}

impl std::error::Error for FileChanged {}

pub struct FileWatcher {
    files: Mutex<Vec<WatchedFile>>,
    changed: OnceLock<FileChanged>,
}

struct WatchedFile {
    mapping: Weak<Mapping>,
    digest: Arc<OnceLock<Vec<Hash>>>,
    /// The latest stamp with which the file was found intact.
    stamp: FileStamp,
    /// When that stamp was first seen, until it has settled.
    unsettled_since: Option<Instant>,
    /// How often the stamp has moved.
    moves: usize,
}

impl FileWatcher {
    /// Starts to watch the files, and fails if one has changed since it was mapped. Blobs that are not mapped
    /// are left out.
    pub fn start<'a>(files: impl IntoIterator<Item = &'a Blob>) -> Result<Self, FileChanged> {
        Self::start_with(files, QUICK_BYTES)
    }

    fn start_with<'a>(
        files: impl IntoIterator<Item = &'a Blob>,
        quick_bytes: u64,
    ) -> Result<Self, FileChanged> {
        let files: Vec<WatchedFile> =
            files.into_iter().filter_map(Blob::mapping).map(WatchedFile::new).collect();
        let bytes: u64 = files.iter().map(|file| file.stamp.len).sum();
        let pending: Vec<_> = files.iter().map(|file| (file.mapping.clone(), file.digest.clone())).collect();
        let make_digests = move || {
            for (mapping, digest) in pending {
                if let Some(blocks) = first_digest(&mapping) {
                    _ = digest.set(blocks);
                }
            }
        };
        if bytes <= quick_bytes {
            make_digests();
        } else {
            // Without the thread there are no digests, which errs on the safe side.
            _ = std::thread::Builder::new().name("digest".into()).spawn(|| {
                lower_thread_priority();
                make_digests();
            });
        }
        let watch = Self { files: Mutex::new(files), changed: OnceLock::new() };
        watch.check()?;
        Ok(watch)
    }

    /// Runs work that reads the files. The work is repeated if their stamps moved meanwhile, as their bytes may
    /// have been changed and put back.
    pub fn read<T>(&self, mut work: impl FnMut() -> T) -> Result<T, FileChanged> {
        let moves = self.check()?;
        let mut result = work();
        if self.check()? != moves {
            result = work();
            self.check()?;
        }
        Ok(result)
    }

    /// A quick check, which waits for no other check and compares only the files' first blocks.
    pub fn quick_check(&self) -> Result<(), FileChanged> {
        self.earlier_failure()?;
        let files = match self.files.try_lock() {
            Ok(files) => files,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return Ok(()),
        };
        let blocks_each = (QUICK_BYTES / BLOCK_BYTES) as usize / files.len().max(1) + 1;
        for file in files.iter() {
            let Some(mapping) = file.mapping.upgrade() else { continue };
            if file.stamp_if_intact(&mapping, blocks_each).is_none() {
                return Err(self.mark_changed(&mapping));
            }
        }
        Ok(())
    }

    /// Checks every file in full, and returns how often their stamps have moved so far.
    fn check(&self) -> Result<usize, FileChanged> {
        self.earlier_failure()?;
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        for file in files.iter_mut() {
            let Some(mapping) = file.mapping.upgrade() else { continue };
            let started = Instant::now();
            let stamp =
                file.stamp_if_intact(&mapping, usize::MAX).ok_or_else(|| self.mark_changed(&mapping))?;
            file.accept(stamp, started);
        }
        Ok(files.iter().map(|file| file.moves).sum())
    }

    fn earlier_failure(&self) -> Result<(), FileChanged> {
        self.changed.get().cloned().map_or(Ok(()), Err)
    }

    fn mark_changed(&self, mapping: &Mapping) -> FileChanged {
        self.changed.get_or_init(|| FileChanged(mapping.path.clone())).clone()
    }

    #[cfg(all(test, unix))]
    fn has_digests(&self) -> bool {
        self.files.lock().unwrap().iter().all(|file| file.digest.get().is_some())
    }
}

impl WatchedFile {
    fn new(mapping: &Arc<Mapping>) -> Self {
        Self {
            mapping: Arc::downgrade(mapping),
            digest: Arc::default(),
            stamp: mapping.first_stamp,
            unsettled_since: None,
            moves: 0,
        }
    }

    fn stamp_if_intact(&self, mapping: &Mapping, max_blocks: usize) -> Option<FileStamp> {
        let stamp = FileStamp::of(&mapping.file).ok()?;
        if mapping.has_faulted() || stamp.len != self.stamp.len {
            return None;
        }
        if stamp == self.stamp && self.unsettled_since.is_none() {
            return Some(stamp);
        }
        let is_intact = match self.digest.get() {
            Some(blocks) => digest::starts_with(&mapping.file, &blocks[..blocks.len().min(max_blocks)]),
            None => stamp.modified == self.stamp.modified,
        };
        is_intact.then_some(stamp)
    }

    /// `compared` is when the comparison that found the file intact began.
    fn accept(&mut self, stamp: FileStamp, compared: Instant) {
        if stamp == self.stamp {
            self.unsettled_since.take_if(|since| compared.duration_since(*since) >= SETTLING_TIME);
            return;
        }
        self.stamp = stamp;
        self.unsettled_since = Some(compared);
        self.moves += 1;
    }
}

/// The hash of each block, or `None` if the file was written to or unmapped before all of it was read.
fn first_digest(mapping: &Weak<Mapping>) -> Option<Vec<Hash>> {
    let first = mapping.upgrade()?.first_stamp;
    let hash = |block| digest::hash_block(&mapping.upgrade()?.file, block).ok();
    let blocks = (0..first.len.div_ceil(BLOCK_BYTES)).map(hash).collect::<Option<_>>()?;
    let last = FileStamp::of(&mapping.upgrade()?.file).ok()?;
    (last.len == first.len && last.modified == first.modified).then_some(blocks)
}
