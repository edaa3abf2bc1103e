//! A folder of records that stays within a size.
//!
//! Invariant: only leaves are evicted, so what remains of a conversation is always a usable prefix.
//! The folder is the truth and the index a guess: an entry whose file has gone is dropped when that is noticed.
//! A file is deleted only to make room, or once its bytes have been read and found wrong.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use blake3::Hash;
use parking_lot::Mutex;

use super::index::{RecordIndex, footprint};
use super::record::{self, RecordHeader};
use crate::cache::hash::common_prefix;

/// This limit bounds the index's memory when pages are tiny.
const MAX_FILES: usize = 200_000;

pub struct RecordStore {
    folder: PathBuf,
    budget: u64,
    index: Mutex<RecordIndex>,
}

pub struct Record {
    pub header: RecordHeader,
    pub payload: Vec<u8>,
}

#[derive(Debug)]
pub enum ReadError {
    Absent,
    /// The file's bytes are wrong. The caller should remove it.
    Damaged,
    /// The system refused, as when it is out of descriptors. That says nothing about the file.
    Refused(io::Error),
}

impl RecordStore {
    pub fn open(folder: PathBuf, budget: u64) -> io::Result<Self> {
        create_private_folder(&folder)?;
        let store = Self { folder, budget, index: Mutex::new(RecordIndex::new()) };
        store.scan()?;
        Ok(store)
    }

    /// Enters the folder's records in the index.
    pub fn scan(&self) -> io::Result<()> {
        let mut found = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            // Files that we did not name are not ours to touch.
            let Some(id) = id_in_name(&path) else { continue };
            let Ok((start, metadata)) = read_start(&path) else { continue };
            let is_finished = path.extension().is_none();
            match RecordHeader::parse(&mut &start[..]) {
                Some(header) if header.id == id && is_finished => {
                    found.push((metadata.modified()?, header, metadata.len()));
                }
                _ => _ = fs::remove_file(&path),
            }
        }
        found.sort_by_key(|(modified, ..)| *modified);
        let mut index = self.index.lock();
        for (_, header, len) in found {
            index.insert(header, len);
        }
        Ok(())
    }

    /// Evicts what is over the budget.
    pub fn trim(&self) {
        self.make_room(0, None);
    }

    pub fn bytes(&self) -> u64 {
        self.index.lock().bytes()
    }

    pub fn path(&self, id: &Hash) -> PathBuf {
        self.folder.join(id.to_hex().as_str())
    }

    /// Whether the index has the record, and its last read did not fail. Marks it as just used.
    pub fn is_indexed(&self, id: &Hash) -> bool {
        self.index.lock().get(id).is_some_and(|entry| !entry.is_suspect)
    }

    /// Marks the record as just used.
    pub fn touch(&self, id: &Hash) {
        self.index.lock().get(id);
    }

    /// As [`Self::is_indexed`], but also looks at the folder, and drops the entry if the file has gone.
    pub fn file_exists(&self, id: &Hash) -> bool {
        if !self.is_indexed(id) {
            return false;
        }
        let is_gone = matches!(fs::exists(self.path(id)), Ok(false));
        if is_gone {
            self.index.lock().remove(id);
        }
        !is_gone
    }

    /// The page after `parent` that shares the longest start with `tokens`, and that length.
    pub fn best_child(&self, parent: &Hash, tokens: &[u32]) -> Option<(Hash, usize)> {
        let index = self.index.lock();
        let matches = index.pages_after(parent).map(|page| (page.id, common_prefix(&page.tokens, tokens)));
        matches.max_by_key(|&(_, matched)| matched)
    }

    /// The lengths of those records after `parent` whose tokens are a start of `tokens`.
    pub fn prefix_lengths(&self, parent: &Hash, tokens: &[u32]) -> Vec<usize> {
        let index = self.index.lock();
        let starts = index.pages_after(parent).filter(|record| tokens.starts_with(&record.tokens));
        starts.map(|record| record.tokens.len()).collect()
    }

    /// Makes the record the next to be evicted.
    pub fn demote(&self, id: &Hash) {
        self.index.lock().demote(id);
    }

    pub fn read(&self, id: &Hash) -> Result<Record, ReadError> {
        let entry = self.index.lock().get(id).ok_or(ReadError::Absent)?.clone();
        let mut bytes = Vec::new();
        let read = File::open(self.path(id)).and_then(|file| file.take(entry.len).read_to_end(&mut bytes));
        let cause = match read.map(|_| record::decode(&bytes)) {
            Ok(Some((header, payload))) if header == entry.header => {
                return Ok(Record { header, payload: payload.to_vec() });
            }
            Ok(_) => ReadError::Damaged,
            Err(error) if error.kind() == ErrorKind::NotFound => ReadError::Absent,
            Err(error) => ReadError::Refused(error),
        };
        let mut index = self.index.lock();
        match (&cause, index.get(id)) {
            (ReadError::Refused(_), Some(entry)) => entry.is_suspect = true,
            _ => index.remove(id),
        }
        Err(cause)
    }

    /// Writes nothing if the record cannot be fitted into the budget.
    pub fn write(&self, record: &Record) -> io::Result<()> {
        let header = &record.header;
        let bytes = record::encode(header, &record.payload);
        let len = bytes.len() as u64;
        if !self.make_room(footprint(len), Some(&header.parent)) {
            return Ok(());
        }
        let path = self.path(&header.id);
        match write_whole(&path, &bytes) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create_private_folder(&self.folder)?;
                write_whole(&path, &bytes)?;
            }
            result => result?,
        }
        self.index.lock().insert(header.clone(), len);
        Ok(())
    }

    /// Removes the shorter forms of a page, if the page itself is stored.
    pub fn remove_superseded(&self, header: &RecordHeader) {
        if !self.is_indexed(&header.id) {
            return;
        }
        let is_superseded =
            |page: &&RecordHeader| page.id != header.id && header.tokens.starts_with(&page.tokens);
        let superseded: Vec<Hash> =
            self.index.lock().pages_after(&header.parent).filter(is_superseded).map(|page| page.id).collect();
        for id in &superseded {
            self.remove(id);
        }
    }

    pub fn remove(&self, id: &Hash) {
        self.index.lock().remove(id);
        _ = fs::remove_file(self.path(id));
    }

    /// Removes the least recently used leaf, `spared` aside. Returns the space that it took.
    pub fn evict(&self, spared: Option<&Hash>) -> Option<u64> {
        let leaf = self.index.lock().oldest_leaf(spared)?.clone();
        self.remove(&leaf.header.id);
        Some(footprint(leaf.len))
    }

    fn make_room(&self, bytes: u64, spared: Option<&Hash>) -> bool {
        if bytes > self.budget {
            return false;
        }
        while !self.has_room(bytes) {
            if self.evict(spared).is_none() {
                return false;
            }
        }
        true
    }

    fn has_room(&self, bytes: u64) -> bool {
        let index = self.index.lock();
        index.bytes() + bytes <= self.budget && index.files() < MAX_FILES
    }
}

fn id_in_name(path: &Path) -> Option<Hash> {
    Hash::from_hex(path.file_stem()?.as_encoded_bytes()).ok()
}

/// As much of a file as its header can take.
fn read_start(path: &Path) -> io::Result<(Vec<u8>, fs::Metadata)> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let mut bytes = Vec::new();
    file.take(record::MAX_HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    Ok((bytes, metadata))
}

/// There is no sync: a file that a power cut leaves torn fails its checksum.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let unfinished = path.with_extension("part");
    let written = create_private_file(&unfinished)?.write_all(bytes);
    let result = written.and_then(|()| fs::rename(&unfinished, path));
    if result.is_err() {
        _ = fs::remove_file(&unfinished);
    }
    result
}

pub fn create_private_folder(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

pub fn create_private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(true).open(path)
}
