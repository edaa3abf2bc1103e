//! Brings files into the cache, going on from wherever an earlier try stopped.
//!
//! Invariant: an incomplete blob is a prefix of its file as the server sent it, and takes its final name only
//! once its length and hash are right.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::DecimalBytes;

use super::retry::HubError;
use super::transport::{FileVersion, Transport};
use crate::hub::cache::digest::{self, BlobHasher};
use crate::hub::cache::layout::{INCOMPLETE, RepoCache};
use crate::placement::gigabytes;
use crate::progress::{LoadObserver, LoadStage, StageMeter};

/// A cached file up to this size is hashed again at every pull. Hashing all weights would take minutes.
const MAX_REHASHED_BYTES: u64 = 100 << 20;
/// Smaller downloads are not worth a line in the log.
const MIN_LOGGED_BYTES: u64 = 10 << 20;
const LOCK_POLL: Duration = Duration::from_millis(200);

/// What the cache has of a file.
#[derive(Clone, Copy, PartialEq)]
enum CacheStatus {
    Published,
    /// The file's blob, which another commit or file brought, but no link to it.
    BlobOnly,
    Missing,
}

fn blob(folder: &RepoCache, version: &FileVersion) -> PathBuf {
    folder.blobs().join(&version.etag)
}

fn cache_status(folder: &RepoCache, version: &FileVersion) -> CacheStatus {
    let published = folder.snapshot(&version.commit).join(&version.file);
    let is_intact = |path: &Path| {
        let is_trusted = version.size > MAX_REHASHED_BYTES && !was_written_since_linked(path);
        length(path) == Some(version.size) && (is_trusted || digest::file_matches(path, &version.etag))
    };
    if is_intact(&published) {
        CacheStatus::Published
    } else if length(&published).is_none() && is_intact(&blob(folder, version)) {
        CacheStatus::BlobOnly
    } else {
        CacheStatus::Missing
    }
}

fn was_written_since_linked(link: &Path) -> bool {
    let modified =
        |metadata: io::Result<fs::Metadata>| metadata.and_then(|metadata| metadata.modified()).ok();
    modified(link.metadata()) > modified(link.symlink_metadata())
}

fn missing_bytes(folder: &RepoCache, version: &FileVersion) -> u64 {
    if cache_status(folder, version) != CacheStatus::Missing {
        return 0;
    }
    version.size.saturating_sub(length(&blob(folder, version).with_extension(INCOMPLETE)).unwrap_or(0))
}

/// Says what went wrong with a request, and what to do.
pub fn explain(file: &str, failure: &HubError) -> String {
    let fix = failure.fix().unwrap_or("run the command again, and it will go on from there");
    format!("{file}: the download failed ({failure}); {fix}")
}

/// Fetches the files in order, if the disk has room for all of them. A cached one that is damaged comes again.
pub fn fetch_all(
    transport: &Transport,
    folder: &RepoCache,
    files: &[FileVersion],
    observer: &LoadObserver,
) -> Result<(), String> {
    let missing = files.iter().map(|file| missing_bytes(folder, file)).fold(0, u64::saturating_add);
    check_room(&folder.blobs(), missing)?;
    if missing > MIN_LOGGED_BYTES {
        tracing::info!("downloading {} into {}", DecimalBytes(missing), folder.path.display());
    }
    let mut progress = StageMeter::begin(observer, LoadStage::Downloading, missing);
    for version in files {
        fetch(transport, folder, version, &mut progress).map_err(|error| match error {
            FetchError::Hub(failure) => explain(&version.file, &failure),
            FetchError::Damaged => format!(
                "{}: the download is damaged, as its hash is wrong; run the command again",
                version.file
            ),
            FetchError::Disk(error) => unwritable(&folder.path, &error),
        })?;
    }
    Ok(())
}

fn check_room(blobs: &Path, needed: u64) -> Result<(), String> {
    fs::create_dir_all(blobs).map_err(|error| unwritable(blobs, &error))?;
    match fs4::available_space(blobs) {
        Ok(free) if free < needed => Err(format!(
            "the download needs {}, but the disk of {} has {} free; make room (see `ruminate list` and \
             `ruminate rm`), set HF_HOME to a folder on another disk, or name a smaller `:QUANT`",
            gigabytes(needed),
            blobs.display(),
            gigabytes(free)
        )),
        // A file system that cannot say will fail the write instead.
        _ => Ok(()),
    }
}

pub fn unwritable(folder: &Path, error: &io::Error) -> String {
    format!(
        "cannot write in {} ({error}); mend that and run the command again, or set HF_HOME",
        folder.display()
    )
}

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("the hash is wrong")]
    Damaged,
}

fn fetch(
    transport: &Transport,
    folder: &RepoCache,
    version: &FileVersion,
    progress: &mut StageMeter,
) -> Result<(), FetchError> {
    let _lock = wait_for_lock(folder, version)?;
    match cache_status(folder, version) {
        CacheStatus::Published => return Ok(()),
        CacheStatus::BlobOnly => {}
        CacheStatus::Missing => {
            let blob = blob(folder, version);
            if blob.exists() {
                tracing::warn!("the cached {} is not as the hub has it, and is replaced", version.file);
            }
            let path = blob.with_extension(INCOMPLETE);
            let mut partial = PartialFile::open(&path, version)?;
            while partial.len < version.size {
                // Each try that brings some bytes earns a new round of retries.
                transport.retrying(|| partial.extend(transport, version, progress))??;
            }
            if !partial.finish()?.matches(&version.etag) {
                fs::remove_file(&path)?;
                return Err(FetchError::Damaged);
            }
            fs::rename(&path, &blob)?;
        }
    }
    Ok(folder.publish(&version.etag, &version.commit, &version.file)?)
}

fn wait_for_lock(folder: &RepoCache, version: &FileVersion) -> io::Result<File> {
    let mut has_logged = false;
    loop {
        if let Some(lock) = folder.try_lock(&version.etag)? {
            return Ok(lock);
        }
        if !std::mem::replace(&mut has_logged, true) {
            tracing::info!("waiting for another process, which is downloading {}", version.file);
        }
        std::thread::sleep(LOCK_POLL);
    }
}

/// The downloaded prefix of a file, and its hash so far.
struct PartialFile {
    file: File,
    len: u64,
    hasher: BlobHasher,
}

impl PartialFile {
    fn open(path: &Path, version: &FileVersion) -> io::Result<Self> {
        if length(path).is_some_and(|len| len > version.size) {
            fs::remove_file(path)?;
        }
        let mut file = File::options().create(true).append(true).read(true).open(path)?;
        if let Some(len) = length(path).filter(|&len| len > MIN_LOGGED_BYTES) {
            tracing::info!("resuming after {}, which are read once for their hash", DecimalBytes(len));
        }
        let mut hasher = BlobHasher::new(&version.etag, version.size);
        let len = hasher.read_all(&mut file)?;
        Ok(Self { file, len, hasher })
    }

    /// Appends what one request brings, and fails if that is nothing. The inner error is the disk's.
    fn extend(
        &mut self,
        transport: &Transport,
        version: &FileVersion,
        progress: &mut StageMeter,
    ) -> Result<io::Result<()>, HubError> {
        let start = self.len;
        let mut written = Ok(());
        let result = transport.download(version, start, |bytes| {
            written = self.file.write_all(bytes);
            self.hasher.update(bytes);
            self.len += bytes.len() as u64;
            progress.advance(bytes.len());
            written.is_ok()
        });
        if self.len > start {
            return Ok(written);
        }
        result?;
        Err(HubError::Network(format!("it ended after {start} of {} bytes", version.size)))
    }

    /// The hash, once the bytes would outlast a power cut.
    fn finish(self) -> io::Result<BlobHasher> {
        self.file.sync_all()?;
        Ok(self.hasher)
    }
}

fn length(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}
