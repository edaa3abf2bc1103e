//! The server's flags, and the access rules that they set.

pub mod access;
pub mod defaults;
pub mod keys;
pub mod limits;
pub mod units;

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use access::Access;
use defaults::RequestDefaults;
use limits::Limits;

const MAX_MODEL_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Replies")]
pub struct ServerSettings {
    /// What the API calls the model; repeat it for several, in their order [default: the model as it was given]
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    pub model_name: Vec<String>,
    /// Hold every call to its tool's schema, as if each tool had `strict: true`
    #[arg(long)]
    pub strict_tools: bool,
    /// How long a stream may be silent before it gets a keep-alive, and the log a line of progress
    #[arg(long, default_value = "5", value_name = "SECONDS", value_parser = units::seconds)]
    pub keep_alive: Duration,
    /// The room for responses that later requests refer to, in memory and under --cache-dir; 0B stores none
    #[arg(long, default_value = "128MB", value_name = "SIZE", value_parser = units::size)]
    pub response_store: ByteSize,
    /// Write each conversation in this folder, as a file that `ruminate bench --trace` plays
    #[arg(long, value_name = "FOLDER")]
    pub record: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For requests that name none")]
    pub defaults: RequestDefaults,
    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    pub limits: Limits,
}

fn parse_name(text: &str) -> std::result::Result<String, String> {
    let name = text.trim();
    if name.is_empty() || name.len() > MAX_MODEL_NAME_BYTES {
        return Err(format!("write a name of 1 to {MAX_MODEL_NAME_BYTES} bytes, such as glm"));
    }
    Ok(name.to_owned())
}
