//! Sums requests into turns, and runs into medians.

use std::collections::BTreeMap;

use serde::Serialize;

use super::players::RequestCost;
use super::{Costing, Playback, Run};
use crate::cli::commands::bench::policy::{BenchPolicy, MODES};
use crate::cli::commands::bench::statistics::Spread;

pub type Policies = BTreeMap<BenchPolicy, PolicyResults>;

/// The sums over one turn, or over the whole session. A session that was only counted has no times.
#[derive(Serialize)]
pub struct Totals {
    pub requests: usize,
    pub context_tokens: usize,
    pub computed_tokens: usize,
    pub cached_tokens: usize,
    pub prewarm_tokens: usize,
    pub generated_tokens: usize,
    pub kv_bytes: Option<usize>,
    /// The waits for a first token, summed over the requests.
    pub first_token_seconds: Option<Spread>,
    pub decode_tokens_per_second: Option<Spread>,
    /// The waits, plus the time for all generated tokens at the speed measured at their depth.
    pub total_seconds: Option<Spread>,
}

#[derive(Serialize)]
pub struct PolicyResults {
    #[serde(flatten)]
    pub total: Totals,
    pub turns: Vec<Totals>,
}

impl Totals {
    /// `runs` has the same requests, once for each repeat.
    fn new(runs: &[Vec<RequestCost>], costing: Costing) -> Self {
        let count = |of: fn(&RequestCost) -> usize| {
            Spread::of(runs.iter().map(|run| run.iter().map(of).sum::<usize>() as f64)).median as usize
        };
        let time = |of: fn(&[RequestCost]) -> f64| {
            (costing == Costing::Timed).then(|| Spread::of(runs.iter().map(|run| of(run))))
        };
        let last = runs[0].last().copied().unwrap_or_default();
        Self {
            requests: runs[0].len(),
            context_tokens: last.context_tokens(),
            computed_tokens: count(|cost| cost.prompt_tokens - cost.cached_tokens),
            cached_tokens: count(|cost| cost.cached_tokens),
            prewarm_tokens: count(|cost| cost.prewarm_tokens),
            generated_tokens: count(|cost| cost.generated_tokens),
            kv_bytes: last.kv_bytes,
            first_token_seconds: time(first_token_seconds),
            decode_tokens_per_second: time(decode_speed),
            total_seconds: time(total_seconds),
        }
    }
}

pub fn first_token_seconds(run: &[RequestCost]) -> f64 {
    run.iter().map(|cost| cost.first_token.as_secs_f64()).sum()
}

/// The tokens and the speed of each reply whose decoding was timed.
fn timed_replies(run: &[RequestCost]) -> impl Iterator<Item = (f64, f64)> {
    run.iter().filter_map(|cost| Some((cost.generated_tokens as f64, cost.decode_speed?)))
}

fn decode_seconds(run: &[RequestCost]) -> f64 {
    timed_replies(run).map(|(tokens, speed)| tokens / speed).sum()
}

fn decode_speed(run: &[RequestCost]) -> f64 {
    timed_replies(run).map(|(tokens, _)| tokens).sum::<f64>() / decode_seconds(run).max(f64::MIN_POSITIVE)
}

pub fn total_seconds(run: &[RequestCost]) -> f64 {
    first_token_seconds(run) + decode_seconds(run)
}

impl PolicyResults {
    fn new(runs: &[&Run], costing: Costing) -> Option<Self> {
        let played = runs.iter().map(|run| run.turns.len()).min()?;
        let sum = |turns: std::ops::Range<usize>| {
            Totals::new(
                &runs.iter().map(|run| run.turns[turns.clone()].concat()).collect::<Vec<_>>(),
                costing,
            )
        };
        Some(Self { total: sum(0..played), turns: (0..played).map(|turn| sum(turn..turn + 1)).collect() })
    }
}

impl Playback {
    pub fn results(&self) -> Policies {
        let of =
            |&policy: &BenchPolicy| Some((policy, PolicyResults::new(&self.runs_of(policy), self.costing)?));
        self.policies.iter().filter_map(of).collect()
    }

    /// The most runs that any policy shows.
    pub fn repeats(&self) -> usize {
        self.policies.iter().map(|&policy| self.runs_of(policy).len()).max().unwrap_or(0)
    }

    pub fn notes(&self, results: &Policies) -> Vec<String> {
        let mut notes = Vec::new();
        let all = self.turns_reason.len();
        for (&policy, PolicyResults { turns, .. }) in results {
            let label = policy.label();
            if !self.runs_of(policy)[0].has_ended {
                notes.push(format!("The run ended in turn {} of {all} when {label}.", turns.len()));
            } else if turns.len() < all {
                notes
                    .push(format!("The context was full in turn {} of {all} when {label}.", turns.len() + 1));
            }
            if let Costing::Counted { context_length } = self.costing
                && let Some(turn) = turns.iter().position(|turn| turn.context_tokens > context_length)
                && MODES.contains(&policy)
            {
                notes.push(format!(
                    "The model's context of {context_length} tokens would be full in turn {} of {all} when {label}; \
                     the count goes on past it.",
                    turn + 1
                ));
            }
        }
        if self.skips_no_cache {
            notes.push("`no_cache` was left out, as the session is long; `--counts-only` counts it.".into());
        }
        let is_uncached =
            |results: &PolicyResults| results.total.cached_tokens == 0 && results.total.requests > 1;
        if results.iter().any(|(&policy, results)| policy != BenchPolicy::NoCache && is_uncached(results)) {
            notes.push(
                "The server reported no cached tokens: its cache is off, or it does not report it.".into(),
            );
        }
        notes
    }
}
