//! Names the places in a sequence where a snapshot of recurrent state may be.

use blake3::Hash;
use ruminate_kernels::PAGE_TOKENS;

use crate::cache::disk::{RecordHeader, RecordStore};
use crate::cache::hash::{page_hash, snapshot_parent};

/// The place after a sequence's first `len` tokens. It is named as a page that ended there would be.
#[derive(Clone, PartialEq)]
pub struct SnapshotPoint {
    pub len: usize,
    pub root: Hash,
    /// The last whole page before the point's last token, or the root.
    pub parent: Hash,
    tokens: Vec<u32>,
}

/// How many whole pages come before the last of `len` tokens.
fn depth(len: usize) -> usize {
    (len - 1) / PAGE_TOKENS
}

impl SnapshotPoint {
    /// The point after `tokens`, of which there is one at least. `hash_at` gives the identity of so many pages.
    pub fn after(tokens: &[u32], hash_at: impl Fn(usize) -> Hash) -> Self {
        let depth = depth(tokens.len());
        Self {
            len: tokens.len(),
            root: hash_at(0),
            parent: hash_at(depth),
            tokens: tokens[depth * PAGE_TOKENS..].to_vec(),
        }
    }

    /// The tokens that follow the parent.
    pub fn last_tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The header of the file that holds this point's snapshot.
    pub fn header(&self) -> RecordHeader {
        let parent = snapshot_parent(&self.parent);
        RecordHeader { id: page_hash(&parent, &self.tokens), parent, tokens: self.tokens.clone() }
    }
}

/// The start of a sequence.
pub struct Prefix<'a> {
    pub tokens: &'a [u32],
    /// The root, and then the identity of each whole page.
    pub hashes: Vec<Hash>,
}

impl Prefix<'_> {
    pub fn contains(&self, point: &SnapshotPoint) -> bool {
        point.len <= self.tokens.len()
            && self.hashes[depth(point.len)] == point.parent
            && self.tokens[..point.len].ends_with(&point.tokens)
    }

    /// The prefix's points past the first `after` tokens that have a snapshot in the store, the deepest first.
    pub fn points_on(&self, store: &RecordStore, after: usize) -> impl Iterator<Item = SnapshotPoint> {
        let pages = self.tokens.chunks(PAGE_TOKENS).enumerate().skip(after / PAGE_TOKENS).rev();
        let lengths = pages.flat_map(|(depth, page)| {
            let mut matches = store.prefix_lengths(&snapshot_parent(&self.hashes[depth]), page);
            matches.sort_unstable();
            matches.into_iter().rev().map(move |matched| depth * PAGE_TOKENS + matched)
        });
        let point = |len| SnapshotPoint::after(&self.tokens[..len], |depth| self.hashes[depth]);
        lengths.filter(move |&len| len > after).map(point)
    }
}
