//! Times prefill and decode on weights that are made on the spot.

use anyhow::Result;

use crate::cli::shared::terminal::table;
use crate::{Draft, Options, Runtime, Sampling};

const PREFILL_TOKENS: usize = 512;
const DECODE_TOKENS: usize = 64;

pub fn measure(layers: u32, depths: &[u32], options: &Options) -> Result<comfy_table::Table> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("random.gguf");
    ruminate_models::write_synthetic_gguf(&file, layers)?;
    let cache_tokens = depths.iter().max().map(|&depth| depth as usize + 4 * PREFILL_TOKENS);
    // Random weights repeat themselves, so drafts would flatter the speed.
    let options = Options { cache_tokens, draft: Draft::Off, ..options.clone() };
    let runtime = Runtime::load(&file.to_string_lossy(), &options)?;
    let run = |prompt: &[u32], count| {
        let sampling = Sampling {
            max_tokens: Some(count),
            temperature: Some(0.0),
            ignore_eos: true,
            ..Sampling::default()
        };
        runtime.complete(prompt, &sampling)?.wait().map(|reply| reply.usage)
    };
    let random = |count| std::iter::repeat_with(|| fastrand::u32(..150_000)).take(count).collect::<Vec<_>>();
    let mut speeds = table([&*format!("depth, on {layers} layers"), "prefill tokens/s", "decode tokens/s"]);
    for &depth in depths {
        let history = random(depth as usize);
        // Fills the cache with the history, and warms up.
        run(&[history.clone(), random(PREFILL_TOKENS)].concat(), 2)?;
        let usage = run(&[history, random(PREFILL_TOKENS)].concat(), DECODE_TOKENS)?;
        let prefill = usage.computed_tokens() as f64 / usage.prefill_time.as_secs_f64();
        let decode = usage.decode_speed.unwrap_or(0.0);
        speeds.add_row([depth.to_string(), format!("{prefill:.0}"), format!("{decode:.1}")]);
    }
    Ok(speeds)
}
