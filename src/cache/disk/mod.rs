//! The disk cache: KV pages, snapshots, images' features, ledger entries, and whose each root is. Callers read for
//! themselves, and leave all else to the writer's thread.

mod index;
mod lock;
mod record;
mod root_records;
mod store;
mod writer;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use blake3::Hash;

use self::lock::FolderLock;
pub use self::record::RecordHeader;
pub use self::store::RecordStore;
use self::store::{ReadError, Record};
use self::writer::{DiskCommand, DiskWriter};
use super::priority::{Priority, Reuse};
use super::roots::Roots;
use crate::{Error, Result};

const VERSION_FOLDER: &str = "v1";
/// A ledger entry is thousands of times smaller than its pages, so with this share it outlives them.
const LEDGER_SHARE: u64 = 16;
const MAX_BACKLOG_BYTES: usize = 64 << 20;
/// Past this many waiting commands, those that a later request would repeat anyway are dropped.
const MAX_COMMANDS: usize = 16_384;

/// Keeps other processes out of a cache folder while no runtime has it open. Drop it before the next load.
pub struct CacheLock {
    _held: FolderLock,
}

impl CacheLock {
    /// Fails if a runtime or another lock has the folder.
    pub fn take(folder: &Path) -> Result<Self> {
        let held =
            FolderLock::take(&folder.join(VERSION_FOLDER)).map_err(|cause| unusable(folder, &cause))?;
        Ok(Self { _held: held })
    }
}

fn unusable(folder: &Path, cause: &io::Error) -> Error {
    Error::load(format_args!("{}: {cause}; choose another `--cache-dir`", folder.display()))
}

pub struct DiskCache {
    /// The pages, the snapshots of recurrent state, and the features of images.
    pub pages: Arc<RecordStore>,
    pub ledger: Arc<RecordStore>,
    roots: Arc<RecordStore>,
    commands: flume::Sender<DiskCommand>,
    backlog: Arc<AtomicUsize>,
    /// Snapshots are counted apart, as one could fill the backlog.
    snapshot_backlog: Arc<AtomicUsize>,
    writer: Option<JoinHandle<()>>,
}

impl DiskCache {
    /// Opening deletes no record, even over the budget. That waits for [`Self::trim`] or the first write.
    pub fn open(folder: &Path, budget: u64) -> Result<Self> {
        Self::open_version(&folder.join(VERSION_FOLDER), budget).map_err(|cause| unusable(folder, &cause))
    }

    fn open_version(home: &Path, budget: u64) -> io::Result<Self> {
        let lock = FolderLock::take(home)?;
        let ledger_budget = budget / LEDGER_SHARE;
        let pages = Arc::new(RecordStore::open(home.join("pages"), budget - ledger_budget)?);
        let ledger = Arc::new(RecordStore::open(home.join("ledger"), ledger_budget)?);
        // The registry bounds these records, as one may go only after all that it names.
        let roots = Arc::new(RecordStore::open(home.join("roots"), u64::MAX)?);
        let backlog = Arc::<AtomicUsize>::default();
        let snapshot_backlog = Arc::<AtomicUsize>::default();
        let writer = DiskWriter {
            pages: pages.clone(),
            ledger: ledger.clone(),
            roots: roots.clone(),
            backlog: backlog.clone(),
            snapshot_backlog: snapshot_backlog.clone(),
            lock,
            is_failing: false,
        };
        let (commands, inbox) = flume::unbounded();
        let writer = std::thread::Builder::new().name("disk".into()).spawn(move || writer.run(inbox))?;
        Ok(Self { pages, ledger, roots, commands, backlog, snapshot_backlog, writer: Some(writer) })
    }

    /// Brings the folder within its budget.
    pub fn trim(&self) {
        self.send(DiskCommand::Trim);
        self.flush();
    }

    pub fn read_record(&self, id: &Hash) -> Option<Record> {
        self.read(&self.pages, id)
    }

    /// Reads a ledger entry. Its header's parent is the root that it was saved under.
    pub fn read_entry(&self, id: &Hash) -> Option<Record> {
        self.read(&self.ledger, id)
    }

    fn read(&self, store: &Arc<RecordStore>, id: &Hash) -> Option<Record> {
        match store.read(id) {
            Ok(record) => return Some(record),
            Err(ReadError::Absent) => {}
            Err(cause) => self.send(DiskCommand::Report { store: store.clone(), id: *id, cause }),
        }
        None
    }

    /// Whether the writer can take more pages without hoarding memory.
    pub fn is_ready(&self) -> bool {
        self.backlog.load(Relaxed) < MAX_BACKLOG_BYTES && self.commands.len() < MAX_COMMANDS
    }

    /// `is_first` says that the page starts a sequence, and so has no parent on disk.
    pub fn save_page(&self, header: RecordHeader, payload: Vec<u8>, priority: Priority, is_first: bool) {
        self.backlog.fetch_add(payload.len(), Relaxed);
        self.send(DiskCommand::SavePage { page: Record { header, payload, priority }, is_first });
    }

    pub fn is_ready_for_snapshot(&self) -> bool {
        self.snapshot_backlog.load(Relaxed) < MAX_BACKLOG_BYTES && self.commands.len() < MAX_COMMANDS
    }

    /// `page` is the whole page before the snapshot, if there is any. Without it the snapshot is of no use.
    pub fn save_snapshot(
        &self,
        header: RecordHeader,
        payload: Vec<u8>,
        priority: Priority,
        page: Option<Hash>,
    ) {
        self.snapshot_backlog.fetch_add(payload.len(), Relaxed);
        self.send(DiskCommand::SaveSnapshot { snapshot: Record { header, payload, priority }, page });
    }

    /// Moves pages and snapshots in the order of eviction.
    pub fn set_priorities(&self, priorities: Vec<(Hash, Priority)>) {
        if !priorities.is_empty() && self.commands.len() < MAX_COMMANDS {
            self.send(DiskCommand::SetPriorities(priorities));
        }
    }

    /// A writer that is far behind does not get the entry; the ledger offers it again when it is next used.
    pub fn save_entry(&self, root: Hash, id: Hash, payload: Vec<u8>) {
        if self.backlog.load(Relaxed) >= 2 * MAX_BACKLOG_BYTES || self.commands.len() >= 2 * MAX_COMMANDS {
            return;
        }
        self.backlog.fetch_add(payload.len(), Relaxed);
        let header = RecordHeader { id, parent: root, tokens: Vec::new() };
        self.send(DiskCommand::SaveEntry(Record { header, payload, priority: Priority::now(Reuse::Proven) }));
    }

    /// A writer that is far behind does not get the features.
    pub fn save_features(&self, root: Hash, id: Hash, payload: Vec<u8>) {
        if self.backlog.load(Relaxed) < 4 * MAX_BACKLOG_BYTES {
            self.backlog.fetch_add(payload.len(), Relaxed);
            let header = RecordHeader { id, parent: root, tokens: Vec::new() };
            self.send(DiskCommand::SaveFeatures(Record {
                header,
                payload,
                priority: Priority::now(Reuse::Proven),
            }));
        }
    }

    pub fn forget_pages(&self, ids: Vec<Hash>) {
        self.send(DiskCommand::ForgetPages(ids));
    }

    /// Removes the pages and snapshots of these roots, after all earlier commands.
    pub fn forget_roots(&self, roots: Roots) {
        self.send(DiskCommand::ForgetRoots(roots));
    }

    /// Asks which of these pages are not in the folder once all earlier commands are carried out.
    pub fn find_missing(&self, ids: Vec<Hash>) -> flume::Receiver<Vec<usize>> {
        let (answer, indices) = flume::bounded(1);
        self.send(DiskCommand::FindMissing(ids, answer));
        indices
    }

    /// Returns when all earlier commands are carried out.
    pub fn flush(&self) {
        let (done, wait) = flume::bounded(1);
        self.send(DiskCommand::Flush(done));
        _ = wait.recv();
    }

    fn send(&self, command: DiskCommand) {
        _ = self.commands.send(command);
    }
}

impl Drop for DiskCache {
    /// Waits for the writer, which holds the lock, so that the folder can be opened again at once.
    fn drop(&mut self) {
        self.send(DiskCommand::Stop);
        if let Some(writer) = self.writer.take() {
            _ = writer.join();
        }
    }
}
