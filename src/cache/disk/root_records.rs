//! The files that say whose each root is. A record's id is the root, its parent the owner, and its payload the salt.

use std::io;

use blake3::Hash;

use super::store::Record;
use super::writer::DiskCommand;
use super::{DiskCache, RecordHeader};
use crate::cache::priority::{Priority, Reuse};
use crate::cache::roots::Roots;
use crate::cache::salts::SaltId;

impl DiskCache {
    pub fn save_root(&self, root: Hash, id: SaltId) {
        let header = RecordHeader { id: root, parent: id.owner, tokens: Vec::new() };
        let payload = id.salt.as_bytes().to_vec();
        self.send(DiskCommand::SaveRoot(Record { header, payload, priority: Priority::now(Reuse::Proven) }));
    }

    pub fn has_root(&self, root: &Hash) -> bool {
        self.roots.file_exists(root)
    }

    pub fn roots_oldest_first(&self) -> Vec<Hash> {
        self.roots.ids_where(|_| true)
    }

    pub fn read_root(&self, root: &Hash) -> Option<SaltId> {
        let record = self.read(&self.roots, root)?;
        Some(SaltId { salt: Hash::from_slice(&record.payload).ok()?, owner: record.header.parent })
    }

    /// Deletes what is left of roots whose pages the engine has forgotten, and returns when that is done.
    pub fn finish_forgetting(&self, roots: Roots) -> io::Result<()> {
        let (answer, outcome) = flume::bounded(1);
        self.send(DiskCommand::FinishForgetting(roots, answer));
        outcome.recv().map_err(|_| io::Error::other("the disk cache's thread has ended"))?
    }
}
