//! Measures any server's speed by depth. One conversation grows to each depth in turn, which the server must prefill.

use anyhow::{Context, Result};

use super::{DepthSpeed, in_order, rounds};
use crate::cli::commands::bench::args::Args;
use crate::cli::commands::bench::endpoint::{Chat, Endpoint};
use crate::cli::commands::bench::progress::Progress;
use crate::cli::commands::bench::session::words::Words;
use crate::cli::commands::bench::statistics::Spread;
use crate::{Message, random_id};

const PREFILL_TOKENS: usize = 512;
/// Several times the longest context of any model.
const MAX_DEPTH: usize = 4_000_000;

pub fn measure(endpoint: &Endpoint, args: &Args, publish: &mut dyn FnMut(Vec<DepthSpeed>)) -> Result<()> {
    super::check(&args.depths, MAX_DEPTH)?;
    let tokens_per_word = endpoint.tokens_per_word()?.max(1.0);
    let mut words = Words::default();
    // The random start keeps each text from being found in the cache.
    let mut user_message = |tokens: usize| {
        let text = words.take((tokens as f64 / tokens_per_word) as usize);
        Message::user(format!("{:.6} {text}", random_id()))
    };
    let depths = in_order(args);
    let mut progress = Progress::new(rounds(args) * depths.len(), "measurements");
    let mut history = Vec::new();
    let mut history_tokens = 0;
    let mut speeds = Vec::new();
    for depth in depths {
        progress.stage(format!("depth {depth}"));
        let at_depth = || format!("at `--depths {depth}`");
        history.push(user_message(depth.saturating_sub(history_tokens)));
        history_tokens = endpoint.send(Chat::new(&history)).with_context(at_depth)?.prompt_tokens;
        history.push(Message::assistant("OK"));

        let mut prefill = Vec::new();
        let mut decode = Vec::new();
        for _ in 0..rounds(args) {
            let messages = [&history[..], &[user_message(PREFILL_TOKENS)]].concat();
            let chat = Chat { max_tokens: args.decode_tokens, ..Chat::new(&messages) };
            let answer = endpoint.send(chat).with_context(at_depth)?;
            // A server that does not report its cache is taken to have the history.
            let cached = answer.cached_tokens.unwrap_or(history_tokens);
            prefill
                .push(answer.prompt_tokens.saturating_sub(cached) as f64 / answer.first_token.as_secs_f64());
            decode.extend(answer.decode_speed);
            progress.advance();
        }
        speeds.push(DepthSpeed {
            depth,
            prefill_tokens_per_second: Spread::of(prefill).median,
            decode_tokens_per_second: (!decode.is_empty()).then(|| Spread::of(decode).median),
        });
        publish(speeds.clone());
    }
    Ok(())
}
