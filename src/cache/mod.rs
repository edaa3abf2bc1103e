//! Which tokens have been computed, and where they are. Integers and bytes only: no tensors.

mod disk;
mod hash;
mod index;
mod memo;
pub mod record;
mod shelf;
mod tree;
mod writer;

pub use blake3::Hash;
pub use disk::Disk;
pub use hash::{common_prefix, derive};
pub use memo::Memo;
pub use tree::{Lease, PageId, Path, Tree};
