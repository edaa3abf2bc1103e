//! Keeps what `--quantize` makes of a model, so that the next load maps it.
//!
//! Invariant: a load gives the same bytes with a copy and without one, so a copy is no part of a page's identity.
//! Its name is a hash of the source's fingerprint, and each matrix has a checksum. What is absent or damaged is
//! rounded again. No fault of a copy fails a load.

mod file;

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};

use indicatif::DecimalBytes;
use ruminate_kernels::{Backend, Blob, Matrix};

pub use file::CopyFile;
use file::{CopyHeader, CopyReader, CopyWriter, VERSION, WHOLE};

use super::options::Quantize;
use crate::checkpoint::Checkpoint;

/// A copy leaves this much of the disk to others.
const SPARE_BYTES: u64 = 256 << 20;

pub struct QuantizedCopy {
    folder: PathBuf,
    path: PathBuf,
    header: CopyHeader,
    stored: Option<CopyReader>,
    saving: RefCell<Saving>,
}

enum Saving {
    /// No matrix has had to be rounded so far.
    Needless,
    Begun(CopyWriter),
    Over,
}

impl QuantizedCopy {
    pub(crate) fn open(folder: &Path, checkpoint: &Checkpoint, quantize: Quantize) -> Option<Self> {
        let first_file = std::path::absolute(checkpoint.files().next()?.path()?).ok()?;
        // In the hub's cache the file itself is a link, to a blob that tells nothing of its model.
        let source = first_file.parent()?.canonicalize().ok()?.join(first_file.file_name()?);
        let format = quantize.to_string();
        let key = blake3::keyed_hash(&checkpoint.fingerprint(), format!("{VERSION} {format}").as_bytes());
        let path = folder.join(format!("{key}.{WHOLE}"));
        Some(Self {
            folder: folder.to_owned(),
            stored: CopyReader::open(&path),
            path,
            header: CopyHeader { version: VERSION, source, format },
            saving: RefCell::new(Saving::Needless),
        })
    }

    /// The copy's bytes, if there was one already. A model may go on reading them.
    pub fn file(&self) -> Option<&Blob> {
        self.stored.as_ref().map(|stored| &stored.bytes)
    }

    pub(super) fn find(&self, key: &str, backend: &Backend) -> Option<Matrix> {
        self.stored.as_ref()?.matrix(key, backend)
    }

    /// `total_bytes` is about the size of the whole copy.
    pub(super) fn add(&self, key: &str, matrix: &Matrix, backend: &Backend, total_bytes: u64) {
        let writer = match self.saving.replace(Saving::Over) {
            Saving::Needless => self.begin(total_bytes),
            Saving::Begun(writer) => Ok(writer),
            Saving::Over => return,
        };
        match writer.and_then(|mut writer| writer.add(key, matrix, backend).map(|()| writer)) {
            Ok(writer) => *self.saving.borrow_mut() = Saving::Begun(writer),
            Err(error) => self.warn(&error),
        }
    }

    /// Puts the new copy in place, if anything was rounded.
    pub(super) fn save(&self, checkpoint: &Checkpoint) {
        let Saving::Begun(mut writer) = self.saving.replace(Saving::Over) else { return };
        if !checkpoint.files().all(Blob::is_untouched) {
            return self.warn(&io::Error::other("the model's files changed while they were read"));
        }
        let rest = self.stored.as_ref().map_or(Ok(()), |earlier| writer.add_rest_of(earlier));
        match rest.and_then(|()| writer.finish()) {
            Ok(()) => {
                tracing::info!("the quantised weights are kept for the next start; see `ruminate list`")
            }
            Err(error) => self.warn(&error),
        }
    }

    fn begin(&self, total_bytes: u64) -> io::Result<CopyWriter> {
        std::fs::create_dir_all(&self.folder)?;
        let writer = CopyWriter::create(&self.path, &self.header)?;
        self.remove_outdated();
        match fs4::available_space(&self.folder) {
            Ok(free) if free < total_bytes + SPARE_BYTES => Err(io::Error::other(format!(
                "they need {}, and the disk has {} free",
                DecimalBytes(total_bytes + SPARE_BYTES),
                DecimalBytes(free)
            ))),
            // A file system that cannot say will fail a write instead.
            _ => Ok(writer),
        }
    }

    /// Removes the copies of what the source used to be: the same file, or a snapshot that an update has replaced.
    fn remove_outdated(&self) {
        let source = &self.header.source;
        for other in CopyFile::all_in(&self.folder) {
            let theirs = &other.header.source;
            let snapshots = theirs.ancestors().find(|folder| folder.ends_with("snapshots"));
            let is_replaced = snapshots.is_some_and(|folder| source.starts_with(folder)) && !theirs.exists();
            let is_ours = other.path.file_stem() == self.path.file_stem();
            if (theirs == source || is_replaced) && other.header.format == self.header.format && !is_ours {
                _ = other.remove();
            }
        }
    }

    fn warn(&self, cause: &io::Error) {
        tracing::warn!(
            "the quantised weights cannot be kept in {} ({cause}), so the next start may quantise again; \
             HF_HOME moves that folder",
            self.folder.display()
        );
    }
}
