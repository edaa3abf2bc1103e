//! What the hub's client library leaves out: a deadline for silence, and a check of what arrived.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use ruminate_kernels::Blob;
use sha2::{Digest, Sha256};

const TIMEOUT_VARIABLE: &str = "HF_HUB_DOWNLOAD_TIMEOUT";
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
const SHA256_DIGITS: usize = 64;

pub fn http_client() -> Result<reqwest::Client, String> {
    let seconds = match std::env::var(TIMEOUT_VARIABLE) {
        Ok(text) => text.trim().parse().ok().filter(|&seconds| seconds > 0),
        Err(_) => Some(DEFAULT_TIMEOUT_SECONDS),
    };
    let seconds = seconds.ok_or(format!("{TIMEOUT_VARIABLE} must be a whole number of seconds, from 1"))?;
    let client = reqwest::Client::builder()
        .user_agent(concat!("ruminate/", env!("CARGO_PKG_VERSION")))
        .read_timeout(Duration::from_secs(seconds));
    client.build().map_err(|error| error.to_string())
}

/// The cache keeps a large file as a link to a blob that is named by its SHA-256.
pub fn is_damaged(large_file: &Path) -> io::Result<bool> {
    let blob = fs::canonicalize(large_file)?;
    let name = blob.file_name().unwrap_or_default().to_string_lossy();
    // Where links cannot be made, the cache has a copy, and no hash to compare with.
    if name.len() != SHA256_DIGITS || !name.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(false);
    }
    let digest = Sha256::digest(&*Blob::map(&blob)?);
    let digits: String = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(digits != name)
}

/// Removes a file from the cache, so that the next run fetches it again.
pub fn discard(file: &Path) {
    // If this fails, the caller's error still says what is wrong.
    let _ = fs::canonicalize(file).and_then(fs::remove_file).and_then(|()| fs::remove_file(file));
}
