//! The environment variables that the hub's clients share, read as people write them.
//!
//! An environment file or a service manager expands nothing, and may leave quotes or a carriage return.

use std::path::PathBuf;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";

/// An empty variable counts as unset.
pub fn text(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    let value = value.trim().trim_matches(['"', '\'']);
    (!value.is_empty()).then(|| value.to_owned())
}

/// A variable's path, with `~` and `$NAME` expanded.
pub fn path(name: &str) -> Option<PathBuf> {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let lookup = |name: &str| std::env::var(name).ok();
    Some(shellexpand::full_with_context_no_errors(&text(name)?, home, lookup).into_owned().into())
}

pub fn home() -> PathBuf {
    let usual = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    path("HF_HOME").unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(usual).join("huggingface"))
}

pub fn cache() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

/// The hub's clients leave `assets` to the files that a library derives from a model.
pub fn quantized_copies() -> PathBuf {
    path("HF_ASSETS_CACHE").unwrap_or_else(|| home().join("assets")).join("ruminate").join("quantized")
}

/// The hub's address, without a slash at its end.
pub fn endpoint() -> String {
    text("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned()
}
