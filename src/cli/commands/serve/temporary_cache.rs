//! The cache folder of a server that has `--idle-unload` but no `--cache-dir`. It lasts as long as the server.
//!
//! It is not in the system's temporary folder, which may itself be in memory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// The server holds a lock on this file, which tells its folder from one that a crash left behind.
const OWNER_FILE: &str = "owner";

pub struct TemporaryCache {
    _owner: File,
    folder: TempDir,
}

impl TemporaryCache {
    pub fn create() -> Result<Self> {
        let parent = parent().context("there is no home folder")?;
        fs::create_dir_all(&parent).with_context(|| format!("cannot make {}", parent.display()))?;
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let folder = builder.prefix("server-").tempdir_in(parent)?;
        // The file gets its name once it is locked, so that another server never takes the folder for a leftover.
        let owner = tempfile::NamedTempFile::new_in(&folder)?;
        owner.as_file().lock()?;
        Ok(Self { _owner: owner.persist(folder.path().join(OWNER_FILE))?, folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

/// Deletes the folders of servers that were killed.
pub fn remove_leftovers() {
    let Some(Ok(folders)) = parent().map(|parent| parent.read_dir()) else { return };
    for folder in folders.flatten().map(|entry| entry.path()) {
        if File::open(folder.join(OWNER_FILE)).is_ok_and(|owner| owner.try_lock().is_ok()) {
            _ = fs::remove_dir_all(folder);
        }
    }
}

fn parent() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("ruminate").join("temporary"))
}
