//! Times the draft layer against `--draft off`, with the share of accepted drafts held at a given value.
//!
//! The reply is a script of random tokens, so each reads experts of its own. The layer drafts as always. Then its
//! guesses are replaced by the script's tokens, or by others, to give that share.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ruminate_kernels::ops::Logits;

use super::scripted::{self, ScriptedHandler};
use crate::cli::commands::bench::statistics::Spread;
use crate::engine::{Drafter, Job, PrewarmRenderer, ReplyHandler, ReplyStats};
use crate::{CompletionRequest, Draft, Options, ReplyStream, Runtime, Sampling, Usage};

const PROMPT_TOKENS: usize = 64;
const DECODED_TOKENS: usize = 256;
const TURN_TOKENS: usize = 8;
/// A pause that is long enough for the other runtime's threads to stop spinning.
const SPIN_DOWN: Duration = Duration::from_millis(4);

pub fn parse_share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "give a share from 0 to 1, such as 0.8".to_owned())
}

/// Replaces a drafter's guesses, so that a given share of them is right.
struct FixedAcceptance {
    drafter: Box<dyn Drafter>,
    /// The prompt and the reply.
    script: Arc<[u32]>,
    known: usize,
    share: f64,
    /// Grows by `share` with each guess. A guess is right whenever the credit has reached one.
    credit: f64,
}

impl Drafter for FixedAcceptance {
    fn chances(&mut self, tokens: &[u32], handler: &mut dyn ReplyHandler, most: usize) -> Vec<f32> {
        self.known = tokens.len();
        self.drafter.chances(tokens, handler, most)
    }

    fn uses_layer(&self) -> bool {
        self.drafter.uses_layer()
    }

    fn draft(&mut self, count: usize, mut predicted: Vec<u32>) -> Vec<u32> {
        for (guess, &right) in predicted.iter_mut().zip(&self.script[self.known..]) {
            self.credit += self.share;
            if self.credit < 1.0 {
                if *guess == right {
                    *guess = u32::from(right == 0);
                }
                break;
            }
            self.credit -= 1.0;
            *guess = right;
        }
        self.drafter.draft(count, predicted)
    }
}

/// Hands the processors over after each `TURN_TOKENS` of its reply, and waits for its next turn.
struct PacedHandler {
    handler: ScriptedHandler,
    pauses: flume::Sender<()>,
    turns: flume::Receiver<()>,
}

impl ReplyHandler for PacedHandler {
    fn has_hung_up(&self) -> bool {
        self.handler.has_hung_up()
    }

    fn score(&mut self, _: &[f32], _: u32) {}

    fn advance(&mut self, logits: &mut Logits, tokens: &mut Vec<u32>) -> crate::Result<bool> {
        if (tokens.len() - PROMPT_TOKENS).is_multiple_of(TURN_TOKENS) && self.pauses.send(()).is_ok() {
            _ = self.turns.recv();
        }
        self.handler.advance(logits, tokens)
    }

    fn tokens_left(&self) -> usize {
        self.handler.tokens_left()
    }

    fn finish(self: Box<Self>, outcome: crate::Result<ReplyStats>) -> Option<PrewarmRenderer> {
        Box::new(self.handler).finish(outcome)
    }
}

/// A reply that is paused, and the time that it has decoded for.
struct TimedReply {
    stream: ReplyStream,
    pauses: flume::Receiver<()>,
    turns: flume::Sender<()>,
    time: Duration,
}

impl TimedReply {
    /// Returns when the prompt is computed.
    fn start(runtime: &Runtime, share: f64, seed: u64) -> Result<Self> {
        let needed = PROMPT_TOKENS + 1 + DECODED_TOKENS;
        ensure!(runtime.context_length() >= needed, "the context is too short; set `--ctx {needed}` or more");
        let mut rng = fastrand::Rng::with_seed(seed);
        let script: Arc<[u32]> = (0..needed).map(|_| rng.u32(..runtime.vocabulary.size() as u32)).collect();
        let (prompt, reply) = script.split_at(PROMPT_TOKENS);
        let sampling = Sampling { max_tokens: Some(reply.len()), ignore_eos: true, ..scripted::sampling() };
        let request = CompletionRequest { sampling, ..CompletionRequest::new(prompt) };
        let (mut jobs, mut streams) = runtime.completion_jobs(&request)?;
        let job = jobs.remove(0);
        let wrap = |drafter: Box<dyn Drafter>| -> Box<dyn Drafter> {
            Box::new(FixedAcceptance { drafter, script: script.clone(), known: 0, share, credit: 0.5 })
        };
        let drafters = job.drafters.into_iter().map(wrap).collect();
        let tokens = reply.iter().copied().collect();
        let handler =
            ScriptedHandler { decoder: job.handler, tokens, single_steps: usize::MAX, prewarms: false };
        let (pause, pauses) = flume::unbounded();
        let (turns, turn) = flume::unbounded();
        let handler = Box::new(PacedHandler { handler, pauses: pause, turns: turn });
        runtime.engine.submit_all(vec![Job { handler, drafters, ..job }])?;
        // A reply that has failed says why in `finish`.
        _ = pauses.recv();
        Ok(Self { stream: streams.remove(0), pauses, turns, time: Duration::ZERO })
    }

    fn take_turn(&mut self) {
        std::thread::sleep(SPIN_DOWN);
        let started = Instant::now();
        _ = self.turns.send(());
        _ = self.pauses.recv();
        self.time += started.elapsed();
    }

    /// The reply's tokens a second, and its counts.
    fn finish(self) -> Result<(f64, Usage)> {
        drop(self.turns);
        Ok((DECODED_TOKENS as f64 / self.time.as_secs_f64(), self.stream.wait()?.usage))
    }
}

/// Loads the model twice. The two replies of a round take short turns, so that noise hits both alike.
pub fn run(model: &str, options: &Options, share: f64, rounds: u16) -> Result<()> {
    let drafting = Runtime::load(model, options)?;
    let hint = "name a model that has one, and `--draft auto` or `mtp`";
    ensure!(drafting.drafts.from_layer, "no draft (MTP) layer is loaded; {hint}");
    let plain = Runtime::load(model, &Options { draft: Draft::Off, cache_dir: None, ..options.clone() })?;
    let mut out = std::io::stdout();
    let mut ratios = Vec::new();
    for round in 0..rounds.into() {
        let mut with = TimedReply::start(&drafting, share, round)?;
        let mut without = TimedReply::start(&plain, share, round)?;
        for _ in 0..DECODED_TOKENS / TURN_TOKENS {
            with.take_turn();
            without.take_turn();
        }
        let (speed, Usage { draft_tokens, accepted_draft_tokens, .. }) = with.finish()?;
        let (plain_speed, _) = without.finish()?;
        let ratio = speed / plain_speed;
        let counts = format!("{accepted_draft_tokens} of {draft_tokens} accepted");
        writeln!(out, "{plain_speed:.2} tokens/s without drafts, {speed:.2} with {counts}: {ratio:.3}")?;
        ratios.push(ratio);
    }
    let median = Spread::of(ratios).median;
    Ok(writeln!(out, "median ratio: {median:.3}")?)
}
