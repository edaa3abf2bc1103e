//! Paths as a shell would have passed them, and the place of our own small files.
//!
//! An environment file or a service manager expands nothing.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// A path, or a name that may be one.
pub fn text(given: &str) -> Result<String, String> {
    let given = given.trim_end_matches(['\r', '\n']);
    if given.trim().is_empty() {
        return Err("it is blank; give a value, or leave the flag out".into());
    }
    if !given.starts_with(['~', '$']) {
        return Ok(given.to_owned());
    }
    let expanded = shellexpand::full(given).map_err(|error| format!("{error}; write the path in full"))?;
    if expanded.starts_with('~') && !Path::new(given).exists() {
        return Err("this `~` cannot be expanded; write the path in full".into());
    }
    Ok(expanded.into_owned())
}

pub fn path(given: OsString) -> Result<PathBuf, String> {
    match given.to_str() {
        Some(given) => text(given).map(PathBuf::from),
        None => Ok(given.into()),
    }
}

/// Makes the folder, and not the file.
pub fn state_file(name: &str) -> anyhow::Result<PathBuf> {
    let base =
        dirs::state_dir().or_else(dirs::data_local_dir).context("there is no home folder; set HOME")?;
    let folder = base.join("ruminate");
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder.join(name))
}
