//! Which tokens have been computed, and where they are. Integers and bytes only: no tensors.
//!
//! KV pages are in `tree`, recurrent state in `snapshots`, and the files of both in `disk`. All three evict by
//! `priority`.

mod byte_lru;
mod disk;
mod hash;
mod priority;
mod registry;
mod roots;
mod salts;
mod snapshots;
mod tree;

pub use blake3::Hash;
pub use byte_lru::ByteLru;
pub use disk::{CacheLock, DiskCache, RecordHeader};
pub use hash::{common_prefix, derive, page_hash};
pub use priority::{Priority, Reuse};
pub use registry::{RootRegistry, RootUse};
pub use roots::Roots;
pub use salts::{SaltId, Salts, first_salt_of};
pub use snapshots::{Prefix, SaveBudget, SaveMoment, SlotId, SnapshotPoint, Snapshots, StateHandle};
pub use tree::{PageId, Tree, TreePath};
