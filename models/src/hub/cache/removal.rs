//! Deletes a snapshot's files, and the blobs behind them that nothing else in the cache links to.
//!
//! A repository's blob may itself link to `blobs/XX/HASH` at the top of the cache, where huggingface_hub keeps
//! one copy for all repositories. No link is followed to any other place.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::layout::{self, RepoCache};
use crate::hub::env;

/// The file that holds the version of the shared store's layout.
const SHARED_MARKER: &str = ".huggingface-shared-blobs";
const SHARED_LAYOUT: &str = "1";

/// Returns the bytes freed.
pub fn delete(folder: &RepoCache, files: &[PathBuf]) -> io::Result<u64> {
    let own_blobs = folder.blobs().canonicalize().ok();
    let mut blobs = targets(files);
    blobs.retain(|blob| blob.parent() == own_blobs.as_deref());
    let mut freed = 0;
    for file in files {
        freed += unlink(file)?;
    }
    let still_linked = all_targets();
    let blobs: Vec<PathBuf> = blobs.difference(&still_linked).cloned().collect();
    let shared = targets(&blobs);
    for blob in &blobs {
        freed += unlink(blob)?;
    }
    for blob in shared {
        freed += delete_shared(&blob)?;
    }
    Ok(freed)
}

fn delete_shared(blob: &Path) -> io::Result<u64> {
    let root = env::cache();
    let store = root.join("blobs");
    let is_known =
        fs::read_to_string(store.join(SHARED_MARKER)).is_ok_and(|text| text.trim() == SHARED_LAYOUT);
    if !is_known || blob.ancestors().nth(2) != store.canonicalize().ok().as_deref() {
        return Ok(0);
    }
    // huggingface_hub holds this lock while it adds a link.
    let Some(_lock) = layout::try_lock(&blob.with_extension("lock"))? else { return Ok(0) };
    // huggingface_hub's list of links also has those in a folder that the walk cannot enter.
    let list = blob.with_extension("refs");
    let listed = fs::read_to_string(&list).unwrap_or_default();
    let may_exist = |link: &str| !link.is_empty() && root.join(link).try_exists().unwrap_or(true);
    if listed.lines().any(may_exist) || all_targets().contains(blob) {
        return Ok(0);
    }
    let freed = unlink(blob)?;
    unlink(&list)?;
    Ok(freed)
}

/// The targets of every link in the cache. A repository's folder may itself be a link to another disk.
fn all_targets() -> BTreeSet<PathBuf> {
    let folders = env::cache().read_dir().into_iter().flatten().flatten();
    folders.flat_map(|folder| targets(&files_below(&folder.path()))).collect()
}

/// The direct targets of those files that are links.
fn targets(files: &[PathBuf]) -> BTreeSet<PathBuf> {
    let target = |link: &PathBuf| {
        let target = link.parent()?.join(fs::read_link(link).ok()?);
        Some(target.parent()?.canonicalize().ok()?.join(target.file_name()?))
    };
    files.iter().filter_map(target).collect()
}

/// Returns the bytes freed, which for a link are none.
fn unlink(path: &Path) -> io::Result<u64> {
    let metadata = match path.symlink_metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(0),
        metadata => metadata?,
    };
    fs::remove_file(path)?;
    Ok(if metadata.is_file() { metadata.len() } else { 0 })
}

/// Links count as files, and are not followed.
pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).min_depth(1).into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).collect()
}
