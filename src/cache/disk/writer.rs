//! The disk cache's thread. Every write, deletion and log line of the tier happens here.
//!
//! Invariant: the writer changes the folder only after it has made sure that the lock is still its own.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use blake3::Hash;

use super::index::footprint;
use super::lock::FolderLock;
use super::store::{ReadError, Record, RecordStore};
use crate::cache::priority::Priority;
use crate::cache::roots::Roots;

/// Commands are carried out in the order of their sending.
pub enum DiskCommand {
    /// `is_first` says that the page starts a sequence, and so has no parent on disk.
    SavePage {
        page: Record,
        is_first: bool,
    },
    /// `page` is the whole page before the snapshot, if there is any.
    SaveSnapshot {
        snapshot: Record,
        page: Option<Hash>,
    },
    SetPriorities(Vec<(Hash, Priority)>),
    SaveEntry(Record),
    SaveFeatures(Record),
    SaveRoot(Record),
    FinishForgetting(Roots, flume::Sender<io::Result<()>>),
    ForgetPages(Vec<Hash>),
    /// Removes the pages and snapshots of these roots.
    ForgetRoots(Roots),
    /// Answers with the indices of the pages that are not in the folder.
    FindMissing(Vec<Hash>, flume::Sender<Vec<usize>>),
    Report {
        store: Arc<RecordStore>,
        id: Hash,
        cause: ReadError,
    },
    Trim,
    Flush(flume::Sender<()>),
    Stop,
}

pub struct DiskWriter {
    pub pages: Arc<RecordStore>,
    pub ledger: Arc<RecordStore>,
    pub roots: Arc<RecordStore>,
    /// The bytes of pages, features and ledger entries that are waiting to be written.
    pub backlog: Arc<AtomicUsize>,
    pub snapshot_backlog: Arc<AtomicUsize>,
    pub lock: FolderLock,
    /// Whether the last write failed, so that a run of failures gives one warning.
    pub is_failing: bool,
}

impl DiskWriter {
    pub fn run(mut self, commands: flume::Receiver<DiskCommand>) {
        for command in commands {
            match command {
                DiskCommand::SavePage { page, is_first } => {
                    if self.owns_folder() && self.is_worth_saving(&page, is_first) {
                        self.save(&self.pages.clone(), &page);
                        self.pages.remove_superseded(&page.header);
                    }
                    self.backlog.fetch_sub(page.payload.len(), Relaxed);
                }
                DiskCommand::SaveSnapshot { snapshot, page } => {
                    let has_page = page.is_none_or(|page| self.pages.is_indexed(&page));
                    if self.owns_folder() && has_page && !self.pages.file_exists(&snapshot.header.id) {
                        self.save(&self.pages.clone(), &snapshot);
                    }
                    self.snapshot_backlog.fetch_sub(snapshot.payload.len(), Relaxed);
                }
                DiskCommand::SetPriorities(priorities) => {
                    if self.owns_folder() {
                        for (id, priority) in priorities {
                            self.pages.set_priority(&id, priority);
                        }
                    }
                }
                DiskCommand::ForgetRoots(roots) => {
                    if self.owns_folder() {
                        self.pages.remove_descendants(&roots);
                    }
                }
                DiskCommand::SaveEntry(entry) => {
                    if self.owns_folder() {
                        self.save(&self.ledger.clone(), &entry);
                    }
                    self.backlog.fetch_sub(entry.payload.len(), Relaxed);
                }
                DiskCommand::SaveFeatures(features) => {
                    if self.owns_folder() {
                        self.save(&self.pages.clone(), &features);
                    }
                    self.backlog.fetch_sub(features.payload.len(), Relaxed);
                }
                DiskCommand::SaveRoot(record) => {
                    if self.owns_folder() {
                        self.save(&self.roots.clone(), &record);
                    }
                }
                DiskCommand::FinishForgetting(roots, answer) => {
                    _ = answer.send(self.finish_forgetting(&roots))
                }
                DiskCommand::ForgetPages(ids) => {
                    if self.owns_folder() {
                        for id in &ids {
                            self.pages.remove(id);
                        }
                    }
                }
                DiskCommand::FindMissing(ids, answer) => _ = answer.send(self.find_missing(&ids)),
                DiskCommand::Report { store, id, cause } => self.report(&store, &id, cause),
                DiskCommand::Trim => {
                    if self.owns_folder() {
                        self.pages.trim();
                        self.ledger.trim();
                    }
                }
                DiskCommand::Flush(done) => _ = done.send(()),
                DiskCommand::Stop => return,
            }
        }
    }

    fn owns_folder(&mut self) -> bool {
        match self.lock.renew() {
            Ok(false) => {}
            // Another process's files count towards the budget. A store whose folder is missing has none.
            Ok(true) => {
                _ = self.pages.scan();
                _ = self.ledger.scan();
                _ = self.roots.scan();
            }
            Err(error) => {
                self.fail(&error);
                return false;
            }
        }
        true
    }

    fn finish_forgetting(&mut self, roots: &Roots) -> io::Result<()> {
        if !self.owns_folder() {
            return Err(io::Error::other("the folder cannot be locked"));
        }
        let entries = self.ledger.purge(|entry| roots.contains(&entry.parent));
        // The engine has deleted the pages, but does not learn whether their files went. Features are left to here.
        self.pages.purge(|record| record.tokens.is_empty() && roots.contains(&record.parent)).and(entries)?;
        // The roots' own records go last, so that after a failure or a crash the rest can still be found.
        self.roots.purge(|record| roots.contains(&record.id))
    }

    /// A page is of use if it can be reached from its sequence's start, and no other page has its tokens.
    fn is_worth_saving(&self, page: &Record, is_first: bool) -> bool {
        let header = &page.header;
        let best = self.pages.best_child(&header.parent, &header.tokens);
        let is_covered =
            best.is_some_and(|(id, len)| len == header.tokens.len() && self.pages.file_exists(&id));
        !is_covered && (is_first || self.pages.is_indexed(&header.parent))
    }

    fn save(&mut self, store: &RecordStore, record: &Record) {
        match self.evicting_if_full(store, record, || store.write(record)) {
            Ok(()) => self.is_failing = false,
            Err(error) => self.fail(&error),
        }
    }

    fn fail(&mut self, error: &io::Error) {
        if !self.is_failing {
            tracing::warn!(
                "cannot write to the cache folder ({error}); serving goes on, but check its space and permissions"
            );
        }
        self.is_failing = true;
    }

    /// While the device is full, evicts old pages, and then old records of the store, and tries again.
    fn evicting_if_full(
        &self,
        store: &RecordStore,
        record: &Record,
        write: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        // Deleting may free nothing, as under a file system's snapshot, so one write may evict only so much.
        let most = 4 * footprint(record.payload.len() as u64);
        let parent = Some(&record.header.parent);
        let mut freed = 0;
        loop {
            let Err(error) = write() else { return Ok(()) };
            let is_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
            if !is_full || freed >= most {
                return Err(error);
            }
            freed += self.pages.evict(parent).or_else(|| store.evict(parent)).ok_or(error)?;
        }
    }

    /// Every request asks this of all its pages, so a long list is checked whole only if a sample of it has a gap.
    fn find_missing(&self, ids: &[Hash]) -> Vec<usize> {
        const SAMPLED_FILES: usize = 128;
        let is_missing = |&index: &usize| !self.pages.file_exists(&ids[index]);
        let stride = ids.len().div_ceil(SAMPLED_FILES).max(1);
        let mut sample = (fastrand::usize(..stride)..ids.len()).step_by(stride);
        if !sample.any(|index| is_missing(&index)) {
            return Vec::new();
        }
        (0..ids.len()).filter(is_missing).collect()
    }

    fn report(&mut self, store: &RecordStore, id: &Hash, cause: ReadError) {
        let path = store.path(id);
        let path = path.display();
        match cause {
            ReadError::Absent => {}
            ReadError::Damaged => {
                tracing::warn!("{path} is damaged; it is deleted, and its contents will be computed again");
                if self.owns_folder() {
                    store.remove(id);
                }
            }
            ReadError::Refused(error) => {
                tracing::warn!("cannot read {path} ({error}); it is kept, but counts as a miss this time");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;
    use crate::cache::{RecordHeader, Reuse, page_hash};

    const PAGE_BYTES: u64 = 8192;

    fn writer(folder: &TempDir) -> DiskWriter {
        let store = |name| Arc::new(RecordStore::open(folder.path().join(name), u64::MAX / 2).unwrap());
        DiskWriter {
            pages: store("pages"),
            ledger: store("ledger"),
            roots: store("roots"),
            backlog: Arc::default(),
            snapshot_backlog: Arc::default(),
            lock: FolderLock::take(folder.path()).unwrap(),
            is_failing: false,
        }
    }

    /// The pages of a sequence that repeats one token.
    fn chain(token: u32, pages: usize) -> Vec<Record> {
        let mut parent = blake3::hash(b"root");
        let next = |_| {
            let tokens = vec![token; 64];
            let header = RecordHeader { id: page_hash(&parent, &tokens), parent, tokens };
            parent = header.id;
            Record { header, payload: vec![0; 6000], priority: Priority::now(Reuse::Proven) }
        };
        (0..pages).map(next).collect()
    }

    /// Saves as on a device with room for five pages.
    fn save_on_small_device(writer: &DiskWriter, store: &RecordStore, record: &Record) -> io::Result<()> {
        writer.evicting_if_full(store, record, || {
            if writer.pages.bytes() + writer.ledger.bytes() + PAGE_BYTES > 5 * PAGE_BYTES {
                return Err(ErrorKind::StorageFull.into());
            }
            store.write(record)
        })
    }

    fn stored(writer: &DiskWriter, chain: &[Record]) -> Vec<bool> {
        chain.iter().map(|page| writer.pages.file_exists(&page.header.id)).collect()
    }

    #[test]
    fn on_a_full_device_new_pages_replace_the_ends_of_old_sequences() {
        let folder = TempDir::new().unwrap();
        let writer = writer(&folder);
        let old = chain(1, 4);
        let new = chain(2, 3);
        for page in old.iter().chain(&new) {
            save_on_small_device(&writer, &writer.pages, page).unwrap();
        }
        assert_eq!(stored(&writer, &old), [true, true, false, false]);
        assert_eq!(stored(&writer, &new), [true; 3]);
    }

    #[test]
    fn a_sequence_longer_than_the_device_keeps_its_start_and_yields_to_the_ledger() {
        let folder = TempDir::new().unwrap();
        let writer = writer(&folder);
        let long = chain(1, 6);
        for (depth, page) in long.iter().enumerate() {
            assert_eq!(save_on_small_device(&writer, &writer.pages, page).is_ok(), depth < 5);
        }
        let header =
            RecordHeader { id: blake3::hash(b"entry"), parent: blake3::hash(b"root"), tokens: Vec::new() };
        let entry = Record { header, payload: vec![0; 10], priority: Priority::now(Reuse::Proven) };
        save_on_small_device(&writer, &writer.ledger, &entry).unwrap();
        assert_eq!(stored(&writer, &long), [true, true, true, true, false, false]);
    }

    #[test]
    fn other_write_errors_evict_nothing() {
        let folder = TempDir::new().unwrap();
        let writer = writer(&folder);
        let old = chain(1, 1);
        writer.pages.write(&old[0]).unwrap();
        let refuse = || Err(ErrorKind::PermissionDenied.into());
        assert!(writer.evicting_if_full(&writer.pages, &chain(2, 1)[0], refuse).is_err());
        assert_eq!(stored(&writer, &old), [true]);
    }
}
