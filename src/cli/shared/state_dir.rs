//! The folder of the program's own small files: the chat's history, and `launch`'s log.

use std::path::PathBuf;

use anyhow::Context;

/// The path of a file in that folder. Creates the folder, but not the file.
pub fn file(name: &str) -> anyhow::Result<PathBuf> {
    let base =
        dirs::state_dir().or_else(dirs::data_local_dir).context("there is no home folder; set HOME")?;
    let folder = base.join("ruminate");
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder.join(name))
}
