//! A mapped file, with what it takes to notice a write to it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use memmap2::Mmap;

use super::system;

/// A file's length and times. Every write changes the stamp, and so does much that leaves the bytes alone.
#[derive(Clone, Copy, PartialEq)]
pub struct FileStamp {
    pub len: u64,
    pub modified: Option<SystemTime>,
    /// The inode's time of change, which a writer cannot set back.
    changed: (i64, i64),
}

impl FileStamp {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        #[cfg(unix)]
        let changed = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let changed = (0, 0);
        Ok(Self { len: metadata.len(), modified: metadata.modified().ok(), changed })
    }
}

pub struct Mapping {
    /// The guard comes before the map, so that it is dropped first. Windows needs none, as nobody can truncate
    /// a mapped file there.
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    guard: super::faults::FaultGuard,
    pub map: Mmap,
    /// The file stays open, as the path may come to name another one.
    pub file: File,
    pub path: PathBuf,
    pub first_stamp: FileStamp,
}

impl Mapping {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        system::raise_descriptor_limit(&file);
        let first_stamp = FileStamp::of(&file)?;
        // SAFETY: the mapping is read-only. Nothing can stop another program from changing the file, so the
        // kernels take any bytes as weights, the guard keeps every address readable, and `FileWatcher` has all
        // that was computed from changed bytes thrown away.
        let map = unsafe { Mmap::map(&file)? };
        Ok(Self {
            // SAFETY: this is the whole mapping, and the order of the fields has it outlive the guard.
            #[cfg(any(target_os = "linux", target_os = "macos"))]
            guard: unsafe { super::faults::FaultGuard::new(&map) },
            map,
            file,
            path: path.to_owned(),
            first_stamp,
        })
    }

    /// Whether a page could not be read. From then on, all bytes are zero.
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    pub fn has_faulted(&self) -> bool {
        self.guard.has_faulted()
    }

    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    pub fn has_faulted(&self) -> bool {
        false
    }
}
