//! A folder of records that stays within a size.
//!
//! Invariant: only leaves are evicted, so what remains of a conversation is always a usable prefix.
//! A page takes over the priority of what is evicted after it, so a request need only touch its last page.
//! The folder is the truth and the index a guess: an entry whose file has gone is dropped when that is noticed.
//! A file is deleted only to make room, to forget it, or once its bytes have been read and found wrong.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use blake3::Hash;
use parking_lot::Mutex;

use super::index::{RecordIndex, footprint};
use super::record::{self, RecordHeader};
use crate::cache::hash::common_prefix;
use crate::cache::priority::Priority;
use crate::cache::roots::Roots;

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
    pub priority: Priority,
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
        let store = Self { folder, budget, index: Mutex::default() };
        store.scan()?;
        Ok(store)
    }

    /// Enters the folder's records in the index.
    pub fn scan(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.folder)? {
            let path = entry?.path();
            // Files that we did not name are not ours to touch.
            let Some(id) = id_in_name(&path) else { continue };
            let Ok((start, metadata)) = read_start(&path) else { continue };
            let is_finished = path.extension().is_none();
            match RecordHeader::parse(&mut &start[..]) {
                Some(header) if header.id == id && is_finished => {
                    let priority = Priority(metadata.modified()?.min(SystemTime::now()));
                    self.index.lock().insert(header, metadata.len(), priority);
                }
                _ => _ = fs::remove_file(&path),
            }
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

    /// Whether the index has the record, and its last read did not fail.
    pub fn is_indexed(&self, id: &Hash) -> bool {
        self.index.lock().get(id).is_some_and(|entry| !entry.is_suspect)
    }

    /// Gives the record this priority, also for later runs.
    pub fn set_priority(&self, id: &Hash, priority: Priority) {
        let mut index = self.index.lock();
        let Some(entry) = index.get(id) else { return };
        if priority.is_abandoned() && entry.priority.is_abandoned() {
            return;
        }
        index.set_priority(id, priority);
        drop(index);
        _ = File::options().write(true).open(self.path(id)).and_then(|file| file.set_modified(priority.0));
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

    pub fn read(&self, id: &Hash) -> Result<Record, ReadError> {
        let entry = self.index.lock().get(id).ok_or(ReadError::Absent)?.clone();
        let mut bytes = Vec::new();
        let read = File::open(self.path(id)).and_then(|file| file.take(entry.len).read_to_end(&mut bytes));
        let cause = match read.map(|_| record::decode(&bytes)) {
            Ok(Some((header, payload))) if header == entry.header => {
                return Ok(Record { header, payload: payload.to_vec(), priority: entry.priority });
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
        match write_whole(&path, &bytes, record.priority) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create_private_folder(&self.folder)?;
                write_whole(&path, &bytes, record.priority)?;
            }
            result => result?,
        }
        self.index.lock().insert(header.clone(), len, record.priority);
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

    /// Removes the pages and snapshots of these roots.
    pub fn remove_descendants(&self, roots: &Roots) {
        let ids = self.index.lock().descendants(roots);
        for id in &ids {
            self.remove(id);
        }
    }

    /// The lowest priorities come first.
    pub fn ids_where(&self, is_wanted: impl Fn(&RecordHeader) -> bool) -> Vec<Hash> {
        let index = self.index.lock();
        let mut wanted: Vec<_> = index.entries().filter(|entry| is_wanted(&entry.header)).collect();
        wanted.sort_by_key(|entry| entry.priority);
        wanted.iter().map(|entry| entry.header.id).collect()
    }

    /// Removes these records, and every record that the index lacks, as after a removal that failed. Fails if a
    /// file stays.
    pub fn purge(&self, is_unwanted: impl Fn(&RecordHeader) -> bool) -> io::Result<()> {
        for id in self.ids_where(is_unwanted) {
            self.remove(&id);
        }
        let unless_gone =
            |error: io::Error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) };
        let sweep = |files: fs::ReadDir| {
            for file in files {
                let path = file?.path();
                if id_in_name(&path).is_some_and(|id| self.index.lock().get(&id).is_none()) {
                    fs::remove_file(&path).or_else(unless_gone)?;
                }
            }
            Ok(())
        };
        fs::read_dir(&self.folder).and_then(sweep).or_else(unless_gone)
    }

    /// Removes the leaf of the lowest priority, sparing the page that is this parent. Returns the space that it took.
    pub fn evict(&self, spared: Option<&Hash>) -> Option<u64> {
        let leaf = self.index.lock().lowest_leaf(spared)?.clone();
        let heir = self.index.lock().lower_parent(&leaf);
        if let Some(heir) = heir {
            self.set_priority(&heir, leaf.priority);
        }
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
fn write_whole(path: &Path, bytes: &[u8], priority: Priority) -> io::Result<()> {
    let unfinished = path.with_extension("part");
    let mut file = create_private_file(&unfinished)?;
    let written = file.write_all(bytes);
    // A file system that cannot set the time loses only the order of eviction.
    _ = file.set_modified(priority.0);
    drop(file);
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
