//! The access token, and the switches and numbers that only a download reads from the environment.

use crate::hub::env::{home, path, text};

pub fn is_on(name: &str) -> bool {
    matches!(&*text(name).unwrap_or_default().to_lowercase(), "1" | "true" | "yes" | "on")
}

pub fn number(name: &str, default: u32, min: u32) -> Result<u32, String> {
    let number = text(name).map_or(Some(default), |text| text.parse().ok());
    number.filter(|&number| number >= min).ok_or(format!("{name} must be a whole number, from {min}"))
}

pub struct AccessToken {
    pub secret: String,
    /// The variable or the file that gave the token, for messages.
    pub source: String,
}

/// The token in the environment, or else the one that `hf auth login` saved.
pub fn token() -> Option<AccessToken> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    if let Some(secret) = text("HF_TOKEN") {
        return Some(AccessToken { secret, source: "HF_TOKEN".into() });
    }
    let file = path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"));
    let secret = std::fs::read_to_string(&file).ok()?.trim_start_matches('\u{feff}').trim().to_owned();
    (!secret.is_empty()).then(|| AccessToken { secret, source: file.display().to_string() })
}
