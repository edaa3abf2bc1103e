//! What a request gets for a setting that it does not name.

use crate::ThinkingMode;

/// The header that sets the thinking mode, for clients that cannot be given a field in the body.
pub const MODE_HEADER: &str = "x-thinking-mode";
const MAX_TEMPERATURE: f32 = 100.0;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct RequestDefaults {
    /// How random the words are; 0 always takes the likeliest [default: the model's]
    #[arg(long, value_parser = temperature)]
    pub temperature: Option<f32>,
    /// Draw among the likeliest tokens that together have this probability [default: the model's]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub top_p: Option<f32>,
    /// Draw among this many of the likeliest tokens; 0 for all [default: the model's]
    #[arg(long, value_name = "N")]
    pub top_k: Option<usize>,
    /// Draw among the tokens with this share of the likeliest one's probability [default: the model's]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub min_p: Option<f32>,
    /// End the reasoning after this many tokens, and go on to the answer [default: no limit]
    #[arg(long, value_name = "N")]
    pub thinking_budget: Option<usize>,
    /// The longest reply in tokens, reasoning included [default: what the context has left]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
}

impl RequestDefaults {
    /// Names the flags that beat the model's own sampling, which the log has just stated.
    pub fn log(&self) {
        let flags = [
            self.temperature.map(|value| format!("temperature {value}")),
            self.top_p.map(|value| format!("top_p {value}")),
            self.top_k.map(|value| format!("top_k {value}")),
            self.min_p.map(|value| format!("min_p {value}")),
        ];
        let given: Vec<String> = flags.into_iter().flatten().collect();
        if !given.is_empty() {
            tracing::info!("in place of the model's, this server samples with {}", given.join(", "));
        }
    }
}

fn probability(text: &str) -> Result<f32, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("write a number from 0 to 1, such as 0.95")
}

fn temperature(text: &str) -> Result<f32, String> {
    match text.trim().parse() {
        Ok(temperature @ 0.0..=MAX_TEMPERATURE) => Ok(temperature),
        _ => Err(format!("write a number from 0 to {MAX_TEMPERATURE}, such as 0.6")),
    }
}

pub fn mode(name: &str) -> Result<ThinkingMode, &'static str> {
    match name.trim().to_lowercase().as_str() {
        "preserved" => Ok(ThinkingMode::Preserved),
        "interleaved" => Ok(ThinkingMode::Interleaved),
        _ => Err("must be preserved or interleaved"),
    }
}

pub fn mode_name(mode: ThinkingMode) -> &'static str {
    if mode == ThinkingMode::Preserved { "preserved" } else { "interleaved" }
}
