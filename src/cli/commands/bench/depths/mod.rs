//! Speed by depth, which is the number of tokens that the context already holds.

pub mod curve;
pub mod local;
pub mod remote;

use anyhow::{Result, ensure};

use super::args::Args;

const DEFAULT_ROUNDS: u16 = 3;

#[derive(Clone, Copy, serde::Serialize)]
pub struct DepthSpeed {
    pub depth: usize,
    pub prefill_tokens_per_second: f64,
    /// `None` if a server's reply ended after one token.
    pub decode_tokens_per_second: Option<f64>,
}

pub fn check(depths: &[usize], context_length: usize) -> Result<()> {
    let deepest = depths.iter().copied().max().unwrap_or(0);
    ensure!(
        deepest <= context_length,
        "the context holds {context_length} tokens, and not {deepest}; lower `--depths`"
    );
    Ok(())
}

/// Each depth once, in rising order.
fn in_order(args: &Args) -> Vec<usize> {
    std::collections::BTreeSet::from_iter(args.depths.iter().copied()).into_iter().collect()
}

fn rounds(args: &Args) -> usize {
    args.repeat.unwrap_or(DEFAULT_ROUNDS).into()
}
