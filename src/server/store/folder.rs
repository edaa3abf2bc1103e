//! The store's files under `--cache-dir`. An entry whose file cannot be written lasts until a restart.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::server::private_files;

/// An estimate of an entry's key, its links and the allocator's share.
pub const OVERHEAD_BYTES: usize = 256;
/// A file's size counts as a multiple of this.
pub const BLOCK_BYTES: usize = 4096;
pub const RESPONSES: &str = "responses";
pub const LINKS: &str = "links";

/// A folder without a path keeps nothing.
#[derive(Default)]
pub struct StoreFolder {
    path: Option<PathBuf>,
    /// Whether the last write failed, so that a run of failures gives one warning.
    is_failing: bool,
    /// The files whose removal failed.
    undeleted: HashSet<PathBuf>,
}

impl StoreFolder {
    pub fn new(cache_dir: &Path) -> Self {
        Self { path: Some(cache_dir.join("responses/v1")), ..Self::default() }
    }

    /// The bytes that a text of this length takes from the store's budget.
    pub fn charged_bytes(&self, bytes: usize) -> usize {
        (bytes + OVERHEAD_BYTES).next_multiple_of(if self.path.is_some() { BLOCK_BYTES } else { 1 })
    }

    /// Each file's name and value, least recently used first. A file that is not such JSON is deleted.
    pub fn read_all<T: DeserializeOwned>(&self, kind: &str) -> Vec<(String, T)> {
        let Some(Ok(entries)) = self.path.as_ref().map(|path| path.join(kind).read_dir()) else {
            return Vec::new();
        };
        let read = |entry: fs::DirEntry| -> io::Result<_> {
            let value = serde_json::from_slice(&fs::read(entry.path())?);
            if value.is_err() {
                fs::remove_file(entry.path())?;
            }
            Ok((entry.metadata()?.modified()?, entry.file_name().to_string_lossy().into_owned(), value?))
        };
        let mut files: Vec<_> = entries.flatten().filter_map(|entry| read(entry).ok()).collect();
        files.sort_by_key(|&(used, ..)| used);
        files.into_iter().map(|(_, name, value)| (name, value)).collect()
    }

    /// A file that a crash cuts short is not JSON, and so is deleted at the next start.
    pub fn write(&mut self, kind: &str, name: &str, json: &RawValue) {
        let Some(path) = &self.path else { return };
        self.undeleted.remove(&path.join(kind).join(name));
        let written = create_private(&path.join(kind), name).and_then(|mut file| {
            file.write_all(json.get().as_bytes())?;
            // The file system's own clock is too coarse to keep the order.
            file.set_modified(SystemTime::now())
        });
        if let Err(error) = &written
            && !self.is_failing
        {
            tracing::warn!(
                "cannot store responses in the cache folder ({error}); they are kept until a restart, \
                 but check its space and permissions"
            );
        }
        self.is_failing = written.is_err();
    }

    /// Marks a file as just used.
    pub fn touch(&self, kind: &str, name: &str) {
        if let Some(path) = &self.path {
            let file = File::options().write(true).open(path.join(kind).join(name));
            _ = file.and_then(|file| file.set_modified(SystemTime::now()));
        }
    }

    pub fn remove(&mut self, kind: &str, name: &str) {
        let Some(path) = self.path.as_ref().map(|path| path.join(kind).join(name)) else { return };
        if remove_if_present(&path).is_err() {
            self.undeleted.insert(path);
        }
    }

    /// Removes the files that could not be read too.
    pub fn remove_all(&mut self) -> io::Result<()> {
        let Some(path) = self.path.clone() else { return Ok(()) };
        for kind in [RESPONSES, LINKS] {
            let files = match path.join(kind).read_dir() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                files => files?,
            };
            for file in files {
                self.remove(kind, &file?.file_name().to_string_lossy());
            }
        }
        Ok(())
    }

    /// Repeats the removals that failed, and fails if a file still stays.
    pub fn finish_removals(&mut self) -> io::Result<()> {
        for path in &self.undeleted {
            remove_if_present(path)?;
        }
        self.undeleted.clear();
        Ok(())
    }
}

/// A read-only file system refuses to remove even a file that it does not have.
fn remove_if_present(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if matches!(fs::exists(path), Ok(false)) { Ok(()) } else { Err(error) })
}

fn create_private(folder: &Path, name: &str) -> io::Result<File> {
    private_files::create_folder(folder)?;
    private_files::for_writing().create(true).truncate(true).open(folder.join(name))
}

/// A hash as a JSON string.
pub mod hex {
    use blake3::Hash;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(hash: &Hash, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(hash)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Hash, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}
