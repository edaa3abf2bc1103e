//! Keeps a cache folder to one process, also after the folder has been removed and made again.

use std::fs::TryLockError;
use std::io;
use std::path::{Path, PathBuf};

use same_file::Handle;

use super::store::{create_private_file, create_private_folder};

const FILE_NAME: &str = "lock";

pub struct FolderLock {
    folder: PathBuf,
    held: Handle,
}

impl FolderLock {
    pub fn take(folder: &Path) -> io::Result<Self> {
        create_private_folder(folder)?;
        let file = create_private_file(&folder.join(FILE_NAME))?;
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another ruminate is using this cache folder"),
            TryLockError::Error(error) => error,
        })?;
        Ok(Self { folder: folder.to_owned(), held: Handle::from_file(file)? })
    }

    /// Takes the lock again if its file has been removed or replaced, and says whether it had to.
    pub fn renew(&mut self) -> io::Result<bool> {
        match Handle::from_path(self.folder.join(FILE_NAME)) {
            Ok(found) if found == self.held => return Ok(false),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => *self = Self::take(&self.folder)?,
        }
        Ok(true)
    }
}
