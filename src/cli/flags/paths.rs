//! Expands `~` and variables in a path as a shell would, since an environment file or a service manager does not.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// For a value that may be a path or a name, such as a model.
pub fn expand_text(given: &str) -> Result<String, String> {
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

pub fn expand_path(given: OsString) -> Result<PathBuf, String> {
    match given.to_str() {
        Some(given) => expand_text(given).map(PathBuf::from),
        None => Ok(given.into()),
    }
}
