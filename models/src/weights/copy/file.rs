//! The file of a quantised copy: a header on one line of JSON, the matrices, an index in JSON, and the index's offset
//! as eight little-endian bytes.
//!
//! Invariant: the file is `KEY.incomplete` until all of it is on the disk, and is then renamed to `KEY.quantized`.
//! Only the holder of the key's lock writes, renames or removes either.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use ruminate_kernels::{Backend, Blob, Format, Matrix};
use serde::{Deserialize, Serialize};

/// Changes when the layout does, or when the same source would be rounded to other bytes.
pub const VERSION: u32 = 1;
pub const WHOLE: &str = "quantized";
const INCOMPLETE: &str = "incomplete";
/// As in a GGUF file, so that a GPU can read a matrix where it lies.
const ALIGNMENT: usize = 32;
const MAX_HEADER_BYTES: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct CopyHeader {
    pub version: u32,
    /// The first file of the model's weights.
    pub source: PathBuf,
    /// The value of `--quantize`.
    pub format: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct IndexEntry {
    format: String,
    rows: usize,
    cols: usize,
    start: usize,
    len: usize,
    checksum: String,
}

type Index = BTreeMap<String, IndexEntry>;

/// A copy in the folder, by its header.
pub struct CopyFile {
    pub path: PathBuf,
    pub header: CopyHeader,
    pub bytes: u64,
}

impl CopyFile {
    pub fn all_in(folder: &Path) -> Vec<Self> {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::read(entry.path()).ok()).collect()
    }

    fn read(path: PathBuf) -> io::Result<Self> {
        let file = File::open(&path)?;
        let bytes = file.metadata()?.len();
        let mut line = String::new();
        BufReader::new(file.take(MAX_HEADER_BYTES)).read_line(&mut line)?;
        Ok(Self { path, header: serde_json::from_str(&line)?, bytes })
    }

    pub fn is_whole(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension == WHOLE)
    }

    pub fn remove(&self) -> io::Result<()> {
        let _lock = lock(&self.path)?;
        fs::remove_file(&self.path)
    }
}

pub struct CopyReader {
    pub bytes: Blob,
    index: Index,
}

impl CopyReader {
    /// Gives `None` for a file that is absent, cut short or no copy.
    pub fn open(path: &Path) -> Option<Self> {
        let bytes = Blob::map(path).ok()?;
        let (body, offset) = bytes.split_last_chunk()?;
        let start = usize::try_from(u64::from_le_bytes(*offset)).ok()?;
        let index = serde_json::from_slice(body.get(start..)?).ok()?;
        Some(Self { bytes, index })
    }

    /// Gives `None` for a matrix that is absent or damaged.
    pub fn matrix(&self, key: &str, backend: &Backend) -> Option<Matrix> {
        let entry = self.index.get(key)?;
        let format = Format::ALL.into_iter().find(|format| format.to_string() == entry.format)?;
        let matrix =
            Matrix::new(format, entry.rows, entry.cols, self.bytes.slice(entry.start, entry.len)?).ok()?;
        (checksum(key, &matrix, backend) == entry.checksum).then_some(matrix)
    }
}

/// It covers the key and the shape too, and so the index.
fn checksum(key: &str, matrix: &Matrix, backend: &Backend) -> String {
    let bytes = backend.checksum(matrix.bytes());
    let text = format!("{key} {} {} {} {bytes}", matrix.format(), matrix.rows(), matrix.cols());
    blake3::hash(text.as_bytes()).to_string()
}

/// Dropping a writer that has not finished deletes its file.
pub struct CopyWriter {
    path: PathBuf,
    file: File,
    len: usize,
    index: Index,
    _lock: File,
}

impl CopyWriter {
    /// `whole` is the path that the file will have.
    pub fn create(whole: &Path, header: &CopyHeader) -> io::Result<Self> {
        let lock = lock(whole)?;
        let path = whole.with_extension(INCOMPLETE);
        let mut options = File::options();
        // The source may be private.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create(true).truncate(true).open(&path)?;
        let mut writer = Self { path, file, len: 0, index: Index::new(), _lock: lock };
        writer.append(format!("{}\n", serde_json::to_string(header)?).as_bytes())?;
        Ok(writer)
    }

    pub fn add(&mut self, key: &str, matrix: &Matrix, backend: &Backend) -> io::Result<()> {
        let entry = IndexEntry {
            format: matrix.format().to_string(),
            rows: matrix.rows(),
            cols: matrix.cols(),
            start: self.append(matrix.bytes())?,
            len: matrix.bytes().len(),
            checksum: checksum(key, matrix, backend),
        };
        self.index.insert(key.to_owned(), entry);
        Ok(())
    }

    /// Takes over the matrices that have not been added anew. They keep their order, and so their neighbours.
    pub fn add_rest_of(&mut self, earlier: &CopyReader) -> io::Result<()> {
        let mut rest: Vec<_> =
            earlier.index.iter().filter(|(key, _)| !self.index.contains_key(*key)).collect();
        rest.sort_by_key(|(_, entry)| entry.start);
        for (key, entry) in rest {
            let Some(bytes) = earlier.bytes.slice(entry.start, entry.len) else { continue };
            let start = self.append(&bytes)?;
            bytes.release();
            self.index.insert(key.clone(), IndexEntry { start, ..entry.clone() });
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        let start = self.append(&serde_json::to_vec(&self.index)?)?;
        self.file.write_all(&(start as u64).to_le_bytes())?;
        self.file.sync_all()?;
        fs::rename(&self.path, self.path.with_extension(WHOLE))
    }

    /// Returns where the bytes start.
    fn append(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let start = self.len.next_multiple_of(ALIGNMENT);
        self.file.write_all(&[0; ALIGNMENT][..start - self.len])?;
        self.file.write_all(bytes)?;
        self.len = start + bytes.len();
        Ok(start)
    }
}

impl Drop for CopyWriter {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

/// The lock's file is empty, and stays: two processes could otherwise lock two files of one name.
fn lock(copy: &Path) -> io::Result<File> {
    let file = File::options().create(true).append(true).read(true).open(copy.with_extension("lock"))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(io::Error::other("another ruminate is writing it")),
        // Some network file systems have no locks. The checksums still guard the result.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}
