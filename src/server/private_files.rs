//! Files and folders that hold conversations, and so are their owner's alone.

use std::fs::{DirBuilder, OpenOptions};
use std::io;
use std::path::Path;

/// A folder that exists keeps its permissions.
pub fn create_folder(path: &Path) -> io::Result<()> {
    let mut folders = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut folders, 0o700);
    folders.recursive(true).create(path)
}

pub fn for_writing() -> OpenOptions {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}
