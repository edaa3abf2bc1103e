//! The layout of the hub's cache.
//!
//! A repository's folder has `blobs/ETAG`, which holds a file's bytes, and `snapshots/COMMIT/PATH`, which links
//! to a blob. `refs/main` names the latest commit. A download is `blobs/ETAG.incomplete` until it is whole.
//! `ruminate-mains` is ours: it lists the commits that `main` has named, and so tells them from pinned ones.

use std::cmp::Reverse;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;
use serde_json::Value;
use walkdir::WalkDir;

use super::digest;
use crate::checkpoint::safetensors;
use crate::hub::env;
use crate::hub::repository::{MAIN, Repository};
use crate::hub::selection::{self, FileListing};
use crate::placement::MachineMemory;

/// The extension of a blob that is still being downloaded.
pub const INCOMPLETE: &str = "incomplete";
pub const MAIN_HISTORY: &str = "ruminate-mains";

/// One repository's part of the cache.
pub struct RepoCache {
    pub path: PathBuf,
    locks: PathBuf,
}

/// The files that were fetched at one commit.
pub struct RepoSnapshot {
    pub path: PathBuf,
    pub listing: FileListing,
}

impl RepoCache {
    pub fn of(repository: &Repository) -> Self {
        let name = format!("models--{}--{}", repository.owner, repository.name);
        let root = env::cache();
        Self { path: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn blobs(&self) -> PathBuf {
        self.path.join("blobs")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.path.join("snapshots").join(commit)
    }

    /// The snapshot that `main` names, and then the others from the newest.
    pub fn snapshots(&self) -> Vec<RepoSnapshot> {
        let main = self.commit_of(MAIN).unwrap_or_default();
        let mut entries: Vec<_> =
            self.path.join("snapshots").read_dir().into_iter().flatten().flatten().collect();
        entries.sort_by_cached_key(|entry| {
            let modified = entry.metadata().and_then(|metadata| metadata.modified()).ok();
            Reverse((entry.file_name() == *main, modified))
        });
        entries.iter().map(|entry| RepoSnapshot::read(entry.path())).collect()
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        Some(fs::read_to_string(self.path.join("refs").join(revision)).ok()?.trim().to_owned())
    }

    pub fn was_main(&self, snapshot: &RepoSnapshot) -> bool {
        let mains = fs::read_to_string(self.path.join(MAIN_HISTORY)).unwrap_or_default();
        let now = self.commit_of(MAIN);
        mains.lines().chain(now.as_deref()).any(|commit| snapshot.path == self.snapshot(commit))
    }

    pub fn has_ref(&self, snapshot: &RepoSnapshot) -> bool {
        let refs = WalkDir::new(self.path.join("refs")).into_iter().flatten();
        let mut commits = refs.filter_map(|entry| fs::read_to_string(entry.path()).ok());
        commits.any(|commit| snapshot.path == self.snapshot(commit.trim()))
    }

    /// A whole model's folder, or its first GGUF file.
    pub fn find(&self, repository: &Repository, machine: &MachineMemory) -> Option<PathBuf> {
        let quant = repository.quant.as_deref();
        // A download moves `main`, and leaves earlier files in the snapshot that they came with.
        let mut snapshots = self.snapshots();
        if let Some(revision) = &repository.pinned {
            let path = self.snapshot(self.commit_of(revision).as_ref().unwrap_or(revision));
            snapshots.retain(|snapshot| snapshot.path == path);
        } else {
            snapshots.retain(|snapshot| self.was_main(snapshot) || !self.has_ref(snapshot));
        }
        if quant.is_none()
            && let Some(snapshot) = snapshots.iter().find(|snapshot| snapshot.has_whole_safetensors())
        {
            return (!snapshot.is_damaged()).then(|| snapshot.path.clone());
        }
        let mut paths = Vec::new();
        let mut candidates: Vec<selection::GgufCandidate> = Vec::new();
        for snapshot in &snapshots {
            for candidate in selection::candidates(&snapshot.listing) {
                if !candidates.iter().any(|newer| newer.first == candidate.first) {
                    paths.push(snapshot.path.join(candidate.first));
                    candidates.push(candidate);
                }
            }
        }
        let chosen = selection::choose(&candidates, quant, machine, "in the cache").ok()?;
        Some(paths.swap_remove(candidates.iter().position(|candidate| candidate.first == chosen.first)?))
    }

    /// The lock that the hub's other clients take for this blob too. Dropping it unlocks it.
    ///
    /// Returns `None` if another process holds the lock.
    pub fn try_lock(&self, etag: &str) -> io::Result<Option<File>> {
        fs::create_dir_all(&self.locks)?;
        try_lock(&self.locks.join(format!("{etag}.lock")))
    }
}

/// Returns `None` if another process holds the lock.
pub fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().create(true).append(true).read(true).open(path)?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Ok(None),
        // Some network file systems have no locks. The hash still guards the result.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(Some(file)),
    }
}

impl RepoSnapshot {
    fn read(path: PathBuf) -> Self {
        let mut listing = FileListing::new();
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

    /// A file's JSON, which is null if the file is absent or damaged.
    pub fn json(&self, file: &str) -> Value {
        let bytes = fs::read(self.path.join(file)).unwrap_or_default();
        safetensors::parse_json(&bytes).unwrap_or_default()
    }

    /// People edit their configs, so those need only be JSON. The tokenizer must have its blob's hash too.
    pub fn is_damaged(&self) -> bool {
        let is_broken = |file: &str| {
            let bytes = fs::read(self.path.join(file));
            bytes.is_ok_and(|bytes| {
                serde_json::from_slice::<IgnoredAny>(safetensors::without_bom(&bytes)).is_err()
            })
        };
        let tokenizer = self.path.join("tokenizer.json");
        let blob = fs::read_link(&tokenizer).unwrap_or_default();
        let etag = blob.file_name().and_then(|name| name.to_str());
        safetensors::SMALL_FILES.into_iter().filter(|file| file.ends_with(".json")).any(is_broken)
            || etag.is_some_and(|etag| !digest::file_matches(&tokenizer, etag))
    }

    pub fn has_whole_safetensors(&self) -> bool {
        let index = self.json(safetensors::INDEX);
        let mut needed =
            safetensors::weight_files(&index).into_iter().chain(["config.json", "tokenizer.json"]);
        needed.all(|file| self.listing.contains_key(file))
    }
}
