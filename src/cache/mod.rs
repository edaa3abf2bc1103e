//! Which tokens have been computed, and where they are. Integers and bytes only: no tensors.
//!
//! Each kind of storage has its own rules for what is kept and evicted: KV pages in `tree`, recurrent state
//! in `snapshots`, and the files of both in `disk`.

mod byte_lru;
mod disk;
mod hash;
mod roots;
mod snapshots;
mod tree;

pub use blake3::Hash;
pub use byte_lru::ByteLru;
pub use disk::{DiskCache, RecordHeader};
pub use hash::{common_prefix, derive, page_hash};
pub use roots::Roots;
pub use snapshots::{Prefix, SlotId, SnapshotPoint, Snapshots, StateHandle};
pub use tree::{PageId, ReleasedPage, Tree, TreePath};
