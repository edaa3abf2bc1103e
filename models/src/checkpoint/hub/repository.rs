//! The ways to name a model on the hub.

use std::fmt;

use crate::error::Error;

/// Each short name, and the repository of GGUF files that it stands for.
const SHORT_NAMES: [(&str, &str); 8] = [
    ("glm-4.7-flash", "unsloth/GLM-4.7-Flash-GGUF"),
    ("glm-4.5-air", "unsloth/GLM-4.5-Air-GGUF"),
    ("glm-4.6", "unsloth/GLM-4.6-GGUF"),
    ("glm-4.7", "unsloth/GLM-4.7-GGUF"),
    ("glm-5", "unsloth/GLM-5-GGUF"),
    ("glm-5.1", "unsloth/GLM-5.1-GGUF"),
    ("glm-5.2", "unsloth/GLM-5.2-GGUF"),
    ("smollm3", "ggml-org/SmolLM3-3B-GGUF"),
];

/// For a message about a name that is none of them.
pub fn spellings() -> String {
    format!("`owner/repo`, or one of {}", SHORT_NAMES.map(|(short, _)| short).join(", "))
}

#[derive(Clone, Copy)]
pub struct Repository<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub quant: Option<&'a str>,
}

impl<'a> Repository<'a> {
    /// Reads a short name, `owner/repo` or its address, with or without a `:QUANT`.
    pub fn parse(text: &'a str) -> Option<Self> {
        let text = text
            .trim_start_matches("https://")
            .trim_start_matches("huggingface.co/")
            .trim_start_matches("hf.co/");
        let (id, quant) = text.split_once(':').map_or((text, None), |(id, quant)| (id, Some(quant)));
        let known = SHORT_NAMES.iter().find(|(short, _)| short.eq_ignore_ascii_case(id));
        let (owner, name) = known.map_or(id, |(_, id)| id).split_once('/')?;
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        (valid(owner) && valid(name) && !name.ends_with(".gguf")).then_some(Self { owner, name, quant })
    }

    pub fn error(&self, cause: impl fmt::Display) -> Error {
        Error::at(self, cause)
    }
}

/// Without the quantisation.
impl fmt::Display for Repository<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}
