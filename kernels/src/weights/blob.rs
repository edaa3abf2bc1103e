//! Shared, read-only bytes: part of a mapped file, of the binary, or of a buffer.

use std::io;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use super::mapped::{FileStamp, Mapping};

enum BlobOwner {
    Mapped(Arc<Mapping>),
    Static(&'static [u8]),
    Heap(Vec<u8>),
}

/// Bytes that are cheap to clone and to slice.
#[derive(Clone)]
pub struct Blob {
    owner: Arc<BlobOwner>,
    range: Range<usize>,
}

impl Blob {
    /// Maps a file. A [`FileWatcher`](crate::FileWatcher) tells whether it has been written to since.
    pub fn map(path: &Path) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::open(path)?);
        Ok(Self { range: 0..mapping.map.len(), owner: Arc::new(BlobOwner::Mapped(mapping)) })
    }

    pub(crate) fn mapping(&self) -> Option<&Arc<Mapping>> {
        match &*self.owner {
            BlobOwner::Mapped(mapping) => Some(mapping),
            BlobOwner::Static(_) | BlobOwner::Heap(_) => None,
        }
    }

    /// The file that the bytes are mapped from.
    pub fn path(&self) -> Option<&Path> {
        self.mapping().map(|mapping| mapping.path.as_path())
    }

    /// Whether nothing at all has been done to that file since it was mapped.
    pub fn is_untouched(&self) -> bool {
        self.mapping().is_none_or(|mapping| {
            let has_first_stamp =
                FileStamp::of(&mapping.file).is_ok_and(|stamp| stamp == mapping.first_stamp);
            has_first_stamp && !mapping.has_faulted()
        })
    }

    /// A part of these bytes, or `None` if the range does not lie within them.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.len())?;
        Some(Self { owner: self.owner.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// The parts as one, if they are neighbours in one mapped file.
    pub fn joined<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut parts = parts.into_iter();
        let first = parts.next().filter(|first| matches!(*first.owner, BlobOwner::Mapped(_)))?;
        parts.try_fold(first.clone(), |whole, part| {
            let follows = Arc::ptr_eq(&whole.owner, &part.owner) && whole.range.end == part.range.start;
            follows.then(|| Self { range: whole.range.start..part.range.end, ..whole })
        })
    }

    /// Has the disk start on a few mapped bytes. Touching them would read up to megabytes around them too.
    pub fn prefetch(&self) {
        #[cfg(unix)]
        if let Some(mapping) = self.mapping() {
            let _ = mapping.map.advise_range(memmap2::Advice::WillNeed, self.range.start, self.len());
        }
    }

    /// Takes mapped bytes out of this process's resident memory. They can still be read.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Some(mapping) = self.mapping() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: on a read-only file mapping, a dropped page is read again from the file,
            // so no reference sees a change. Failure only leaves the pages resident.
            let _ = unsafe { mapping.map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(BlobOwner::Heap(bytes)) }
    }
}

impl From<&'static [u8]> for Blob {
    fn from(bytes: &'static [u8]) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(BlobOwner::Static(bytes)) }
    }
}

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.owner {
            BlobOwner::Mapped(mapping) => &mapping.map,
            BlobOwner::Static(bytes) => bytes,
            BlobOwner::Heap(bytes) => bytes,
        };
        &all[self.range.clone()]
    }
}
