//! `ruminate rm`: deletes models from the hub's cache, and quantised copies.

use std::io::{Write, stdout};

use anyhow::Result;
use indicatif::DecimalBytes;

use crate::cli::shared::terminal::printable;

#[derive(clap::Args)]
pub struct Args {
    /// As `ruminate list` names it. A model takes its quantised copies with it
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    for model in &args.models {
        for removed in ruminate_models::remove_stored(model)? {
            let name = printable(&removed.name);
            writeln!(stdout(), "removed {name}, which freed {}", DecimalBytes(removed.bytes))?;
        }
    }
    Ok(())
}
