//! Times the draft layer against plain decoding, with the share of accepted drafts held at a given value.
//!
//! The reply is a script of random tokens, so each reads experts of its own. The layer drafts as always. Then its
//! guesses are replaced by the script's tokens, or by others, to give that share.
//!
//! One reply takes short turns with drafts and without, so that noise hits both alike and the model is loaded once.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use super::scripted::{self, ScriptedHandler};
use crate::cli::commands::bench::statistics::Spread;
use crate::engine::{Drafter, Job, ReplyHandler};
use crate::{CompletionRequest, Options, Runtime, Sampling, Usage};

const PROMPT_TOKENS: usize = 64;
const DECODED_TOKENS: usize = 256;
const STEPS_PER_TURN: usize = 4;

pub fn parse_share(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| "give a share from 0 to 1, such as 0.8".to_owned())
}

/// The moment between two steps of the reply.
#[derive(Clone, Copy)]
struct StepStart {
    time: Instant,
    known_tokens: usize,
}

fn may_draft(step: usize) -> bool {
    (step / STEPS_PER_TURN).is_multiple_of(2)
}

/// Replaces a drafter's guesses, so that a given share of them is right, and holds it back in every other turn.
struct FixedAcceptance {
    drafter: Box<dyn Drafter>,
    /// The prompt and the reply.
    script: Arc<[u32]>,
    known: usize,
    share: f64,
    /// Grows by `share` with each guess. A guess is right whenever the credit has reached one.
    credit: f64,
    steps: Arc<Mutex<Vec<StepStart>>>,
}

impl Drafter for FixedAcceptance {
    fn chances(&mut self, tokens: &[u32], handler: &mut dyn ReplyHandler, most: usize) -> Vec<f32> {
        self.known = tokens.len();
        let mut steps = self.steps.lock();
        let most = if may_draft(steps.len()) { most } else { 0 };
        steps.push(StepStart { time: Instant::now(), known_tokens: tokens.len() });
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

/// Decodes a random script, and returns when each step began.
fn play(runtime: &Runtime, share: f64, seed: u64) -> Result<(Vec<StepStart>, Usage)> {
    let needed = PROMPT_TOKENS + 1 + DECODED_TOKENS;
    ensure!(runtime.context_length() >= needed, "the context is too short; set `--ctx {needed}` or more");
    let mut rng = fastrand::Rng::with_seed(seed);
    // Zipf's law: as in text, a token's frequency is in inverse proportion to its rank.
    let token = |_| (runtime.vocabulary.size() as f64).powf(rng.f64()) as u32 - 1;
    let script: Arc<[u32]> = (0..needed).map(token).collect();
    let (prompt, reply) = script.split_at(PROMPT_TOKENS);
    let sampling = Sampling { max_tokens: Some(reply.len()), ignore_eos: true, ..scripted::sampling() };
    let request = CompletionRequest { sampling, ..CompletionRequest::new(prompt) };
    let (mut jobs, mut streams) = runtime.completion_jobs(&request)?;
    let job = jobs.remove(0);

    let steps = Arc::default();
    let wrap = |drafter| -> Box<dyn Drafter> {
        let steps = Arc::clone(&steps);
        Box::new(FixedAcceptance { drafter, script: script.clone(), known: 0, share, credit: 0.5, steps })
    };
    let drafters = job.drafters.into_iter().filter(|drafter| drafter.uses_layer()).map(wrap).collect();
    let tokens = reply.iter().copied().collect();
    let handler = ScriptedHandler { decoder: job.handler, tokens, single_steps: usize::MAX, prewarms: false };
    runtime.engine.submit_all(vec![Job { handler: Box::new(handler), drafters, ..job }])?;
    let usage = streams.remove(0).wait()?.usage;
    Ok((steps.lock().clone(), usage))
}

/// Tokens a second over the turns with drafts, or over those without.
fn speed(steps: &[StepStart], with_drafts: bool) -> f64 {
    let mut tokens = 0;
    let mut time = Duration::ZERO;
    for (step, [start, end]) in steps.array_windows().enumerate() {
        if may_draft(step) == with_drafts {
            tokens += end.known_tokens - start.known_tokens;
            time += end.time - start.time;
        }
    }
    tokens as f64 / time.as_secs_f64()
}

pub fn run(model: &str, options: &Options, share: f64, rounds: u16) -> Result<()> {
    let runtime = Runtime::load(model, options)?;
    let hint = "name a model that has one, and `--draft auto` or `mtp`";
    ensure!(runtime.drafts.from_layer, "no draft (MTP) layer is loaded; {hint}");
    let mut out = std::io::stdout();
    let mut ratios = Vec::new();
    for round in 0..rounds.into() {
        let (steps, Usage { draft_tokens, accepted_draft_tokens, .. }) = play(&runtime, share, round)?;
        let plain = speed(&steps, false);
        let drafting = speed(&steps, true);
        let ratio = drafting / plain;
        let counts = format!("{accepted_draft_tokens} of {draft_tokens} accepted");
        writeln!(out, "{plain:.2} tokens/s without drafts, {drafting:.2} with {counts}: {ratio:.3}")?;
        ratios.push(ratio);
    }
    let median = Spread::of(ratios).median;
    Ok(writeln!(out, "median ratio: {median:.3}")?)
}
