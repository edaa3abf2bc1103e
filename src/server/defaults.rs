//! What a request gets for a setting that it does not name.

use axum::http::HeaderMap;

use super::error::{ApiError, Result};
use crate::ThinkingMode;

/// For clients that can be given a header, but no field in the body.
pub const MODE_HEADER: &str = "x-thinking-mode";
const HIGHEST_TEMPERATURE: f32 = 100.0;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Defaults {
    /// How random the words are; 0 always takes the likeliest [default: the model's]
    #[arg(long, value_parser = temperature)]
    pub temperature: Option<f32>,
    /// End the reasoning after this many tokens, and go on to the answer [default: no limit]
    #[arg(long, value_name = "N")]
    pub thinking_budget: Option<usize>,
    /// The longest reply in tokens, reasoning included [default: what the context has left]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
}

fn temperature(text: &str) -> std::result::Result<f32, String> {
    match text.trim().parse() {
        Ok(temperature @ 0.0..=HIGHEST_TEMPERATURE) => Ok(temperature),
        _ => Err(format!("write a number from 0 to {HIGHEST_TEMPERATURE}, such as 0.6")),
    }
}

pub fn mode(name: &str) -> std::result::Result<ThinkingMode, &'static str> {
    match name.trim().to_lowercase().as_str() {
        "preserved" => Ok(ThinkingMode::Preserved),
        "interleaved" => Ok(ThinkingMode::Interleaved),
        _ => Err("must be preserved or interleaved"),
    }
}

pub fn mode_name(mode: ThinkingMode) -> &'static str {
    if mode == ThinkingMode::Preserved { "preserved" } else { "interleaved" }
}

pub(super) fn header_mode(headers: &HeaderMap) -> Result<Option<ThinkingMode>> {
    let named = headers.get(MODE_HEADER).map(|name| mode(name.to_str().unwrap_or_default()));
    named.transpose().map_err(|problem| ApiError::invalid(MODE_HEADER, problem))
}
