//! Makes downloaded blobs the cache's current version of a model, and removes the version that they replace.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::checkpoint::SupportedArchs;
use crate::hub::cache::inventory::models_in;
use crate::hub::cache::layout::{MAIN_HISTORY, RepoCache, RepoSnapshot};
use crate::hub::cache::removal::{delete, files_below};
use crate::hub::repository::MAIN;
use crate::hub::selection;

impl RepoCache {
    /// Makes a whole blob appear as `file` at this commit.
    pub fn publish(&self, etag: &str, commit: &str, file: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(file);
        fs::create_dir_all(path.parent().expect("a snapshot is a folder"))?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        let target = Path::new(&"../".repeat(1 + file.split('/').count())).join("blobs").join(etag);
        link(&target, &path).or_else(|_| fs::rename(self.blobs().join(etag), &path))
    }

    /// Records that the hub's `main` is this commit now, and what the cache's was.
    pub fn record_main(&self, commit: &str) -> io::Result<()> {
        let path = self.path.join(MAIN_HISTORY);
        let known = fs::read_to_string(&path).unwrap_or_default();
        for commit in self.commit_of(MAIN).as_deref().into_iter().chain([commit]) {
            if !known.lines().any(|line| line == commit) {
                fs::create_dir_all(&self.path)?;
                writeln!(File::options().create(true).append(true).open(&path)?, "{commit}")?;
            }
        }
        Ok(())
    }

    pub fn set_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.path.join("refs").join(revision);
        fs::create_dir_all(path.parent().expect("refs are in a folder"))?;
        fs::write(path, commit)
    }

    /// The snapshots that `main` once named, and that no ref names now.
    fn former_snapshots(&self) -> Vec<RepoSnapshot> {
        let mut snapshots = self.snapshots();
        snapshots.retain(|snapshot| self.was_main(snapshot) && !self.has_ref(snapshot));
        snapshots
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

/// Removes the earlier versions of the model in the snapshot `new`, and returns the bytes freed.
///
/// `first` is its first GGUF file, or `None` for the safetensors.
pub fn remove_replaced(
    folder: &RepoCache,
    new: &Path,
    first: Option<&str>,
    supported: SupportedArchs,
) -> io::Result<u64> {
    let is_same =
        |other: &Option<String>| other.as_deref().map(selection::stem) == first.map(selection::stem);
    let in_use: BTreeSet<_> = files_below(new).iter().filter_map(|file| file.canonicalize().ok()).collect();
    let is_replaced_weights = |file: &PathBuf| {
        let is_weights = file.extension().is_some_and(|kind| kind == "gguf" || kind == "safetensors");
        is_weights && file.canonicalize().is_ok_and(|blob| !in_use.contains(&blob))
    };
    let mut freed = 0;
    for snapshot in folder.former_snapshots() {
        let mut files = Vec::new();
        let mut spared = Vec::new();
        for (first, model) in models_in(&snapshot, supported) {
            if is_same(&first) { &mut files } else { &mut spared }.extend(model.files);
        }
        files.retain(|file| !spared.contains(file));
        // If the weights are unchanged, a path that an earlier pull printed goes on working.
        if files.iter().any(is_replaced_weights) {
            freed += delete(folder, &files)?;
            remove_empty_folders(&snapshot.path);
        }
    }
    Ok(freed)
}

fn remove_empty_folders(top: &Path) {
    for entry in WalkDir::new(top).contents_first(true).into_iter().flatten() {
        if entry.file_type().is_dir() {
            // Removal fails for a folder that is not empty, as it should.
            let _ = fs::remove_dir(entry.path());
        }
    }
}
