//! A file's bytes as a hash for each block, so that a comparison can stop at the first that differs.
//!
//! Bytes are read through the descriptor, which adds nothing to resident memory. That moves the file's offset,
//! so only one thread may hash a file at a time.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use blake3::{Hash, Hasher};

pub const BLOCK_BYTES: u64 = 4 << 20;
const BUFFER_BYTES: usize = 128 << 10;

pub fn hash_block(mut file: &File, block: u64) -> io::Result<Hash> {
    file.seek(SeekFrom::Start(block * BLOCK_BYTES))?;
    let mut hasher = Hasher::new();
    io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, file.take(BLOCK_BYTES)), &mut hasher)?;
    Ok(hasher.finalize())
}

/// Whether the file starts with these blocks.
pub fn starts_with(file: &File, blocks: &[Hash]) -> bool {
    (0..).zip(blocks).all(|(block, hash)| hash_block(file, block).is_ok_and(|found| found == *hash))
}
