//! Brings files into the cache, going on from wherever an earlier try stopped.
//!
//! Invariant: an incomplete blob is a prefix of its file as the server sent it, and takes its final name only
//! once its length and hash are right.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};

use super::cache::{Folder, INCOMPLETE};
use super::client::{Client, Failure, Version};
use crate::plan::gigabytes;

const BUFFER_BYTES: usize = 1 << 20;
const SHA256_DIGITS: usize = 64;
/// Smaller downloads are not worth a line in the log.
const NOTABLE_BYTES: u64 = 10 << 20;
/// Between lines of progress, where there is no terminal for a bar.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const LOCK_POLL: Duration = Duration::from_millis(200);

pub struct Wanted {
    pub file: String,
    pub size: u64,
    pub version: Version,
}

impl Wanted {
    fn blob(&self, folder: &Folder) -> PathBuf {
        folder.blobs().join(&self.version.etag)
    }

    fn is_published(&self, folder: &Folder) -> bool {
        length(&folder.snapshot(&self.version.commit).join(&self.file)) == Some(self.size)
    }

    fn missing_bytes(&self, folder: &Folder) -> u64 {
        let blob = self.blob(folder);
        if self.is_published(folder) || length(&blob) == Some(self.size) {
            return 0;
        }
        self.size.saturating_sub(length(&blob.with_extension(INCOMPLETE)).unwrap_or(0))
    }
}

/// Says what went wrong with a request, and what to do.
pub fn explain(file: &str, failure: &Failure) -> String {
    let fix = match failure {
        Failure::Denied => "if the model is gated or private, ask for access on its page, and set HF_TOKEN",
        _ => "run the command again, and it will go on from there",
    };
    format!("{file}: the download failed ({failure}); {fix}")
}

/// Fetches the files in order, if the disk has room for all of them.
pub fn fetch_all(client: &Client, folder: &Folder, files: &[Wanted]) -> Result<(), String> {
    let missing = files.iter().map(|file| file.missing_bytes(folder)).fold(0, u64::saturating_add);
    check_room(&folder.blobs(), missing)?;
    if missing > NOTABLE_BYTES {
        tracing::info!("downloading {} into {}", DecimalBytes(missing), folder.path.display());
    }
    let mut progress = Progress::new(missing);
    for wanted in files {
        progress.bar.set_message(wanted.file.rsplit('/').next().unwrap_or_default().to_owned());
        fetch(client, folder, wanted, &mut progress).map_err(|problem| match problem {
            Problem::Hub(failure) => explain(&wanted.file, &failure),
            Problem::Damaged => format!(
                "{}: the download is damaged, as its SHA-256 is wrong; run the command again",
                wanted.file
            ),
            Problem::Disk(error) => unwritable(&folder.path, &error),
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

fn unwritable(folder: &Path, error: &io::Error) -> String {
    format!(
        "cannot write in {} ({error}); mend that and run the command again, or set HF_HOME",
        folder.display()
    )
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error(transparent)]
    Hub(#[from] Failure),
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("the hash is wrong")]
    Damaged,
}

fn fetch(client: &Client, folder: &Folder, wanted: &Wanted, progress: &mut Progress) -> Result<(), Problem> {
    let Version { commit, etag } = &wanted.version;
    let _lock = wait_for_lock(folder, wanted)?;
    if wanted.is_published(folder) {
        return Ok(());
    }
    let blob = wanted.blob(folder);
    if length(&blob) != Some(wanted.size) {
        let path = blob.with_extension(INCOMPLETE);
        let mut partial = Partial::open(&path, wanted.size)?;
        while partial.len < wanted.size {
            // Each try that brings some bytes earns a new round of retries.
            client.retrying(|| partial.extend(client, wanted, progress))??;
        }
        let digest = partial.finish()?;
        if etag.len() == SHA256_DIGITS && !digest.eq_ignore_ascii_case(etag) {
            fs::remove_file(&path)?;
            return Err(Problem::Damaged);
        }
        fs::rename(&path, &blob)?;
    }
    Ok(folder.publish(etag, commit, &wanted.file)?)
}

fn wait_for_lock(folder: &Folder, wanted: &Wanted) -> io::Result<File> {
    let mut has_told = false;
    loop {
        if let Some(lock) = folder.try_lock(&wanted.version.etag)? {
            return Ok(lock);
        }
        if !std::mem::replace(&mut has_told, true) {
            tracing::info!("waiting for another process, which is downloading {}", wanted.file);
        }
        std::thread::sleep(LOCK_POLL);
    }
}

/// The front of a file, and its hash so far.
struct Partial {
    file: File,
    len: u64,
    hasher: Sha256,
    buffer: Vec<u8>,
}

impl Partial {
    fn open(path: &Path, size: u64) -> io::Result<Self> {
        if length(path).is_some_and(|len| len > size) {
            fs::remove_file(path)?;
        }
        let file = File::options().create(true).append(true).read(true).open(path)?;
        let mut partial = Self { file, len: 0, hasher: Sha256::new(), buffer: vec![0; BUFFER_BYTES] };
        if let Some(len) = length(path).filter(|&len| len > NOTABLE_BYTES) {
            tracing::info!("resuming after {}, which are read once for their hash", DecimalBytes(len));
        }
        loop {
            let count = partial.file.read(&mut partial.buffer)?;
            if count == 0 {
                return Ok(partial);
            }
            partial.hasher.update(&partial.buffer[..count]);
            partial.len += count as u64;
        }
    }

    /// Appends what one request brings, and fails if that is nothing. The inner error is the disk's.
    fn extend(
        &mut self,
        client: &Client,
        wanted: &Wanted,
        progress: &mut Progress,
    ) -> Result<io::Result<()>, Failure> {
        let start = self.len;
        let mut body =
            client.read(&wanted.version.commit, &wanted.file, start, None)?.take(wanted.size - start);
        let end = loop {
            let count = match body.read(&mut self.buffer) {
                Ok(0) => break format!("it ended after {start} of {} bytes", wanted.size),
                Ok(count) => count,
                Err(error) => break error.to_string(),
            };
            if let Err(error) = self.file.write_all(&self.buffer[..count]) {
                return Ok(Err(error));
            }
            self.hasher.update(&self.buffer[..count]);
            self.len += count as u64;
            progress.advance(count as u64);
        };
        if self.len == start { Err(Failure::Passing(end)) } else { Ok(Ok(())) }
    }

    /// The SHA-256, once the bytes would outlast a power cut.
    fn finish(self) -> io::Result<String> {
        self.file.sync_all()?;
        Ok(self.hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

/// A bar on a terminal, or else a line in the log now and then.
struct Progress {
    bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    fn new(total: u64) -> Self {
        let template = "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        // Dropping the bar clears it.
        Self { bar: ProgressBar::new(total).with_style(style), last_line: Instant::now() }
    }

    fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LOG_INTERVAL {
            self.last_line = Instant::now();
            let total = DecimalBytes(self.bar.length().unwrap_or(0));
            tracing::info!("downloaded {} of {total}", DecimalBytes(self.bar.position()));
        }
    }
}

fn length(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|metadata| metadata.len())
}
