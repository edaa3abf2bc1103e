//! The layout of the hub's cache, and the variables that place it.
//!
//! A repository's folder has `blobs/ETAG`, which holds a file's bytes, and `snapshots/COMMIT/PATH`, which links
//! to a blob. `refs/main` names the latest commit. A download is `blobs/ETAG.incomplete` until it is whole.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use super::choice::{self, Listing};
use super::repository::Repository;
use crate::checkpoint::folder;
use crate::plan::Machine;

/// The extension of a blob that is still being downloaded.
pub const INCOMPLETE: &str = "incomplete";

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn is_on(name: &str) -> bool {
    matches!(&*variable(name).unwrap_or_default().to_lowercase(), "1" | "true" | "yes" | "on")
}

pub fn home() -> PathBuf {
    let user_cache = || match variable("XDG_CACHE_HOME") {
        Some(folder) => PathBuf::from(folder),
        None => std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache"),
    };
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

pub fn root() -> PathBuf {
    let given = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    given.map_or_else(|| home().join("hub"), PathBuf::from)
}

/// One repository's part of the cache.
pub struct Folder {
    pub path: PathBuf,
    locks: PathBuf,
}

/// The files that were fetched at one commit.
pub struct Snapshot {
    pub path: PathBuf,
    pub listing: Listing,
}

impl Folder {
    pub fn of(repository: &Repository) -> Self {
        let name = format!("models--{}--{}", repository.owner, repository.name);
        Self { path: root().join(&name), locks: root().join(".locks").join(name) }
    }

    pub fn blobs(&self) -> PathBuf {
        self.path.join("blobs")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.path.join("snapshots").join(commit)
    }

    /// The one that `main` names, and then the others from the newest.
    pub fn snapshots(&self) -> Vec<Snapshot> {
        let main = fs::read_to_string(self.path.join("refs/main")).unwrap_or_default();
        let mut entries: Vec<_> =
            self.path.join("snapshots").read_dir().into_iter().flatten().flatten().collect();
        entries.sort_by_cached_key(|entry| {
            let modified = entry.metadata().and_then(|metadata| metadata.modified()).ok();
            Reverse((entry.file_name() == main.trim(), modified))
        });
        entries.iter().map(|entry| Snapshot::read(entry.path())).collect()
    }

    /// A whole model's folder, or its first GGUF file.
    pub fn find(&self, quant: Option<&str>, machine: &Machine) -> Option<PathBuf> {
        // A download moves `main`, and leaves earlier files in the snapshot that they came with.
        let snapshots = self.snapshots();
        if quant.is_none()
            && let Some(snapshot) = snapshots.iter().find(|snapshot| snapshot.has_whole_safetensors())
        {
            return Some(snapshot.path.clone());
        }
        let mut paths = Vec::new();
        let mut candidates: Vec<choice::Candidate> = Vec::new();
        for snapshot in &snapshots {
            for candidate in choice::candidates(&snapshot.listing) {
                if !candidates.iter().any(|newer| newer.first == candidate.first) {
                    paths.push(snapshot.path.join(candidate.first));
                    candidates.push(candidate);
                }
            }
        }
        let chosen = choice::choose(&candidates, quant, machine, "in the cache").ok()?;
        Some(paths.swap_remove(candidates.iter().position(|candidate| candidate.first == chosen.first)?))
    }

    /// The lock that the hub's other clients take for this blob too. Dropping it unlocks it.
    ///
    /// `None` if another process holds it.
    pub fn try_lock(&self, etag: &str) -> io::Result<Option<File>> {
        fs::create_dir_all(&self.locks)?;
        let file = File::options()
            .create(true)
            .append(true)
            .read(true)
            .open(self.locks.join(format!("{etag}.lock")))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            // Some network file systems have no locks. The hash still guards the result.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Some(file)),
        }
    }

    /// Makes a whole blob appear as `file` at this commit, which becomes `main`.
    pub fn publish(&self, etag: &str, commit: &str, file: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(file);
        fs::create_dir_all(path.parent().expect("a snapshot is a folder"))?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        let target = Path::new(&"../".repeat(1 + file.split('/').count())).join("blobs").join(etag);
        link(&target, &path).or_else(|_| fs::rename(self.blobs().join(etag), &path))?;
        fs::create_dir_all(self.path.join("refs"))?;
        fs::write(self.path.join("refs/main"), commit)
    }
}

#[cfg(unix)]
fn link(target: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

/// Most users of Windows may not make links.
#[cfg(not(unix))]
fn link(_target: &Path, _path: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Snapshot {
    fn read(path: PathBuf) -> Self {
        let mut listing = Listing::new();
        for entry in WalkDir::new(&path).into_iter().flatten() {
            if let Ok(metadata) = fs::metadata(entry.path())
                && metadata.is_file()
                && let Ok(name) = entry.path().strip_prefix(&path)
            {
                listing.insert(name.to_string_lossy().replace('\\', "/"), metadata.len());
            }
        }
        Self { path, listing }
    }

    /// Null if the file is absent or damaged.
    pub fn json(&self, file: &str) -> Value {
        let bytes = fs::read(self.path.join(file)).unwrap_or_default();
        folder::parse_json(&bytes).unwrap_or_default()
    }

    pub fn has_whole_safetensors(&self) -> bool {
        let index = self.json(folder::INDEX);
        let mut needed = folder::weight_files(&index).into_iter().chain(["config.json", "tokenizer.json"]);
        needed.all(|file| self.listing.contains_key(file))
    }
}
