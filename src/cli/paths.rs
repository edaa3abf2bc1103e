//! Paths as a shell would have passed them. An environment file or a service manager expands nothing.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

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
