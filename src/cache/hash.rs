//! Names a prefix by a chained hash, and measures how far two prefixes agree.

use blake3::Hash;

/// A page's identity: its own tokens, chained to everything before them.
pub fn page_hash(parent: &Hash, tokens: &[u32]) -> Hash {
    derive(parent, bytemuck::cast_slice(tokens))
}

/// The parent of the snapshots that follow a page. They share the pages' store, and none may be taken for a page.
pub fn snapshot_parent(page: &Hash) -> Hash {
    derive(page, b"state")
}

pub fn derive(parent: &Hash, bytes: &[u8]) -> Hash {
    blake3::keyed_hash(parent.as_bytes(), bytes)
}

pub fn common_prefix<T: PartialEq>(a: &[T], b: &[T]) -> usize {
    // Most pages of a prompt match whole, and slices are compared many tokens at a time.
    let shorter = a.len().min(b.len());
    if a[..shorter] == b[..shorter] {
        return shorter;
    }
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
