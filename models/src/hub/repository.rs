//! The ways to name a model on the hub.

use std::fmt;

use percent_encoding::percent_decode_str;

use super::env;
use crate::error::Error;

pub const MAIN: &str = "main";
const HOSTS: [&str; 3] = ["huggingface.co/", "www.huggingface.co/", "hf.co/"];

/// Each short name, and the repository of GGUF files that it stands for.
const SHORT_NAMES: [(&str, &str); 11] = [
    ("glm-4.7-flash", "unsloth/GLM-4.7-Flash-GGUF"),
    ("glm-4.5", "unsloth/GLM-4.5-GGUF"),
    ("glm-4.5-air", "unsloth/GLM-4.5-Air-GGUF"),
    ("glm-4.6", "unsloth/GLM-4.6-GGUF"),
    ("glm-4.7", "unsloth/GLM-4.7-GGUF"),
    ("glm-5", "unsloth/GLM-5-GGUF"),
    ("glm-5.1", "unsloth/GLM-5.1-GGUF"),
    ("glm-5.2", "unsloth/GLM-5.2-GGUF"),
    ("glm-5.3", "unsloth/GLM-5.3-GGUF"),
    ("glm-5.3-flash", "unsloth/GLM-5.3-Flash-GGUF"),
    ("smollm3", "ggml-org/SmolLM3-3B-GGUF"),
];

/// Lists the ways to name a model, for a message about a name that follows none.
pub fn accepted_names() -> String {
    format!("`owner/repo`, or one of {}", SHORT_NAMES.map(|(short, _)| short).join(", "))
}

#[derive(Clone)]
pub struct Repository {
    pub owner: String,
    pub name: String,
    /// A quantisation, a GGUF file, or the folder of one.
    pub quant: Option<String>,
    /// A branch, tag or commit other than `main`. The name is safe in a path.
    pub pinned: Option<String>,
}

impl Repository {
    /// Reads a short name or `owner/repo`, with or without a `:QUANT`, or the address of a repository or its file.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let Some(address) = without_host(text) else { return Self::from_name(text) };
        let address = address.split('#').next()?;
        let (path, query) = address.split_once('?').unwrap_or((address, ""));
        let mut parts = path.trim_end_matches('/').splitn(3, '/');
        let mut repository = Self::from_name(&format!("{}/{}", parts.next()?, parts.next()?))?;
        // A repository's page names the file whose details are open.
        let mut file_path = query.split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
        let mut is_folder = false;
        if let Some(rest) = parts.next() {
            match rest.split_once('/') {
                Some((view @ ("tree" | "blob" | "resolve" | "raw"), rest)) => {
                    let (revision, inside) = split_revision(rest);
                    repository.pinned = Some(decoded(revision)?).filter(|revision| revision != MAIN);
                    is_folder = view == "tree" && file_path.is_none();
                    file_path = file_path.or(inside);
                }
                _ if is_gguf(rest) => file_path = Some(rest),
                _ => return None,
            }
        }
        if let Some(file_path) = file_path {
            let file_path = decoded(file_path)?;
            if is_folder || is_gguf(&file_path) {
                repository.quant = Some(file_path);
            } else if file_path.contains('/') {
                // Safetensors are taken only from the top of a repository.
                return None;
            }
        }
        Some(repository)
    }

    fn from_name(text: &str) -> Option<Self> {
        let (id, quant) = text.split_once(':').unwrap_or((text, ""));
        let known = SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(id));
        let (owner, name) = known.map_or(id, |(_, id)| id).split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        // ollama's word for the default.
        let is_default = quant.is_empty() || quant.eq_ignore_ascii_case("latest");
        (valid(owner) && valid(name) && !name.ends_with(".gguf")).then(|| Self {
            owner: owner.to_owned(),
            name: name.to_owned(),
            quant: (!is_default).then(|| quant.to_owned()),
            pinned: None,
        })
    }

    pub fn error(&self, cause: impl fmt::Display) -> Error {
        Error::at(self, cause)
    }
}

/// Shows `owner/name`, without the quantisation.
impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

/// The rest of an address on the hub, or on the mirror in use.
fn without_host(text: &str) -> Option<&str> {
    let mirror = env::endpoint() + "/";
    let whole = [&mirror, "hf://", "hf:"].into_iter().find_map(|prefix| strip_prefix_any_case(text, prefix));
    let rest = strip_prefix_any_case(text, "https://")
        .or_else(|| strip_prefix_any_case(text, "http://"))
        .unwrap_or(text);
    whole.or_else(|| HOSTS.into_iter().find_map(|host| strip_prefix_any_case(rest, host)))
}

fn strip_prefix_any_case<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (front, rest) = text.split_at_checked(prefix.len())?;
    front.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Splits off the revision from the path after it. A pull request's revision is `refs/pr/N`.
fn split_revision(text: &str) -> (&str, Option<&str>) {
    let slashes = if text.starts_with("refs/") { 2 } else { 0 };
    match text.match_indices('/').nth(slashes) {
        Some((end, _)) => (&text[..end], Some(&text[end + 1..])),
        None => (text, None),
    }
}

fn decoded(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into_owned()).filter(|path| is_safe_relative_path(path))
}

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

/// Whether a path leads below the folder that it is joined to, on every system.
pub fn is_safe_relative_path(path: &str) -> bool {
    !path.contains(['\\', ':']) && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
