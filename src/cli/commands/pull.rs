//! `ruminate pull`: downloads models to the hub's cache.

use std::io::{Write, stdout};

use anyhow::Result;

use crate::cli::flags::DeviceArgs;
use crate::cli::shared::terminal::printable;

pub const EXAMPLES: &str = "\
Examples:
  # The largest quantisation, up to Q8_0, that fits this machine
  ruminate pull glm-4.7-flash
  # One that you name
  ruminate pull unsloth/GLM-4.7-GGUF:UD-Q2_K_XL

A download that was interrupted goes on from where it stopped. HF_HOME moves the cache.";

#[derive(clap::Args)]
pub struct Args {
    /// A short name such as glm-4.7-flash, or owner/repo, either with an optional :QUANT; or an address on the hub
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,
    #[command(flatten)]
    device: DeviceArgs,
}

/// Prints each model's path, for other programs to take.
pub fn run(args: &Args) -> Result<()> {
    let options = args.device.options();
    let machine = ruminate_models::machine_memory(&options.backend()?.with_every_gpu())?;
    for model in &args.models {
        let path = ruminate_models::pull(model, &machine, &options.load_observer)?;
        writeln!(stdout(), "{}", printable(&path.to_string_lossy()))?;
    }
    Ok(())
}
