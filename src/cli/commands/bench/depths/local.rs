//! Measures our own model's speed by depth.

use anyhow::{Context, Result};
use ruminate_kernels::PAGE_TOKENS;

use super::curve::{DepthSamples, SpeedCurve};
use super::{in_order, rounds};
use crate::Options;
use crate::cli::commands::bench::args::Args;
use crate::cli::commands::bench::hooks::depth_probe::DepthProbe;
use crate::cli::commands::bench::progress::Progress;
use crate::cli::commands::bench::session::Session;
use crate::runtime::load::LONG_PREFILL_CHUNK;

/// So many characters of the session give the steps their tokens.
const TEXT_CHARS: usize = 40_000;

/// The steps compute the session's own text, as that decides which experts they read.
pub fn load(args: &Args, options: &Options, session: &Session, context_length: usize) -> Result<DepthProbe> {
    let deepest = args.depths.iter().copied().max().unwrap_or(0);
    let chunk =
        options.prefill_chunk.unwrap_or(LONG_PREFILL_CHUNK).max(args.decode_tokens as usize).max(PAGE_TOKENS);
    let needed = deepest.max(chunk).saturating_add(chunk).min(context_length);
    let text: String = session.texts().flat_map(|text| text.chars().chain(['.'])).take(TEXT_CHARS).collect();
    DepthProbe::load(args.model.name.get(), options, needed, &text)
        .with_context(|| format!("cannot load the model for `--depths {deepest}`"))
}

/// Each round visits every depth, so that a drift in the machine's speed does not bend the curve.
pub fn measure(probe: &mut DepthProbe, args: &Args, publish: &mut dyn FnMut(SpeedCurve)) -> Result<()> {
    let chunk = probe.chunk;
    let mut sizes = vec![1, chunk.div_ceil(16), chunk.div_ceil(4), chunk];
    sizes.dedup();
    let decode_tokens = (args.decode_tokens as usize).min(probe.info.context_length / 2);
    let last_start = probe.info.context_length - chunk.max(decode_tokens);
    let depths = in_order(args);
    let mut progress = Progress::new(rounds(args) * depths.len(), "measurements");
    let mut curve = SpeedCurve { sizes: sizes.clone(), depths: Vec::new() };
    // The first step of a size may allocate buffers, or build kernels.
    for &size in &sizes {
        probe.time(0, size)?;
    }
    for round in 0..rounds(args) {
        for (index, &depth) in depths.iter().enumerate() {
            progress.stage(format!("depth {depth}"));
            let start = depth.min(last_start);
            if round == 0 {
                curve.depths.push(DepthSamples { depth, start, seconds: vec![Vec::new(); sizes.len()] });
            }
            for (&size, seconds) in sizes.iter().zip(&mut curve.depths[index].seconds) {
                let steps = if size == 1 { decode_tokens } else { 1 };
                let times = (0..steps).map(|step| probe.time(start + step, size));
                seconds.push(times.sum::<Result<f64>>()? / steps as f64);
            }
            publish(curve.clone());
            progress.advance();
        }
    }
    Ok(())
}
