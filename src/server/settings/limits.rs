//! How much one request may hold, and how long a client may take. `request::limits` checks a body against them.

use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;

use super::units;

fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

#[derive(Clone, Copy, Debug, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// The largest request body
    #[arg(long, default_value = "32MB", value_name = "SIZE", value_parser = units::size)]
    pub max_request_size: ByteSize,
    /// The deepest nesting of JSON in a request, up to 127
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = clap::value_parser!(u8).range(1..128))]
    pub max_json_depth: u8,
    /// The most JSON keys and values in a request; tools, schemas and past arguments may have a quarter
    #[arg(long, default_value_t = 1_000_000, value_name = "N", value_parser = positive())]
    pub max_json_values: usize,
    /// The most messages in a request
    #[arg(long, default_value_t = 50_000, value_name = "N", value_parser = positive())]
    pub max_messages: usize,
    /// The most tools in a request
    #[arg(long, default_value_t = 1024, value_name = "N")]
    pub max_tools: usize,
    /// The most stop strings in a request
    #[arg(long, default_value_t = 64, value_name = "N")]
    pub max_stops: usize,
    /// The most replies to a request: `n`, times the number of prompts
    #[arg(long, default_value_t = 128, value_name = "N", value_parser = positive())]
    pub max_choices: usize,
    /// The most log-probabilities that a request may come to, over all its replies, tokens and alternatives
    #[arg(long, default_value_t = 8_000_000, value_name = "N")]
    pub max_logprobs: usize,
    /// The most open connections; more get a 503
    // Below the usual limit of 1,024 descriptors, so that the disk cache has some left.
    #[arg(long, default_value_t = 900, value_name = "N", value_parser = positive())]
    pub max_connections: usize,
    /// How long a client may stay silent before or during a request, or leave a reply unread
    #[arg(long, default_value = "60", value_name = "SECONDS", value_parser = units::seconds)]
    pub io_timeout: Duration,
}
