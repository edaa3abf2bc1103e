//! The hash that a blob is named by: SHA-256 for a large file, and Git's SHA-1 for a small one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const BUFFER_BYTES: usize = 1 << 20;

pub enum BlobHasher {
    Sha256(Sha256),
    Git(Sha1),
    /// A mirror may name versions in a way of its own.
    Unknown,
}

impl BlobHasher {
    pub fn new(etag: &str, size: u64) -> Self {
        let is_hex = etag.bytes().all(|letter| letter.is_ascii_hexdigit());
        match etag.len() {
            64 if is_hex => Self::Sha256(Sha256::new()),
            40 if is_hex => Self::Git(Sha1::new_with_prefix(format!("blob {size}\0"))),
            _ => Self::Unknown,
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::Git(hasher) => hasher.update(bytes),
            Self::Unknown => {}
        }
    }

    /// Hashes the rest of the file, and returns the number of bytes read.
    pub fn read_all(&mut self, file: &mut File) -> io::Result<u64> {
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut total = 0;
        loop {
            let count = file.read(&mut buffer)?;
            if count == 0 {
                return Ok(total);
            }
            self.update(&buffer[..count]);
            total += count as u64;
        }
    }

    pub fn matches(self, etag: &str) -> bool {
        let digest = match self {
            Self::Sha256(hasher) => hasher.finalize().to_vec(),
            Self::Git(hasher) => hasher.finalize().to_vec(),
            Self::Unknown => return true,
        };
        digest.iter().map(|byte| format!("{byte:02x}")).collect::<String>().eq_ignore_ascii_case(etag)
    }
}

pub fn file_matches(path: &Path, etag: &str) -> bool {
    let check = || -> io::Result<bool> {
        let mut file = File::open(path)?;
        let mut hasher = BlobHasher::new(etag, file.metadata()?.len());
        hasher.read_all(&mut file)?;
        Ok(hasher.matches(etag))
    };
    check().unwrap_or(false)
}
