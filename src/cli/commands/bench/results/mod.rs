//! Sums requests into turns, and runs into medians. This is also the JSON that `--json` writes.

pub mod chart;
pub mod tables;
mod verdict;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::players::{BenchPolicy, RequestCost};
use super::session::Session;
use verdict::verdict;

const FORMAT_VERSION: u32 = 1;

/// One play of a session: the costs of the requests in each turn that fitted in the context.
pub type RunCosts = Vec<Vec<RequestCost>>;

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self {
            median: values[last / 2].midpoint(values[last.div_ceil(2)]),
            min: values[0],
            max: values[last],
        }
    }
}

/// The sums over one turn, or over the whole session.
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
    pub first_token_seconds: Spread,
    pub decode_tokens_per_second: Spread,
    /// The waits, plus the time for all generated tokens at the speed measured at their depth.
    pub total_seconds: Spread,
}

impl Totals {
    /// `runs` has the same requests, once for each repeat.
    fn new(runs: &[Vec<RequestCost>]) -> Self {
        let count = |of: fn(&RequestCost) -> usize| {
            Spread::of(runs.iter().map(|run| run.iter().map(of).sum::<usize>() as f64)).median as usize
        };
        let last = runs[0].last().copied().unwrap_or_default();
        Self {
            requests: runs[0].len(),
            context_tokens: last.prompt_tokens + last.generated_tokens,
            computed_tokens: count(|cost| cost.prompt_tokens - cost.cached_tokens),
            cached_tokens: count(|cost| cost.cached_tokens),
            prewarm_tokens: count(|cost| cost.prewarm_tokens),
            generated_tokens: count(|cost| cost.generated_tokens),
            kv_bytes: last.kv_bytes,
            first_token_seconds: Spread::of(runs.iter().map(|run| first_token_seconds(run))),
            decode_tokens_per_second: Spread::of(runs.iter().map(|run| decode_speed(run))),
            total_seconds: Spread::of(runs.iter().map(|run| total_seconds(run))),
        }
    }
}

fn first_token_seconds(run: &[RequestCost]) -> f64 {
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

fn total_seconds(run: &[RequestCost]) -> f64 {
    first_token_seconds(run) + decode_seconds(run)
}

#[derive(Serialize)]
pub struct PolicyResults {
    #[serde(flatten)]
    pub total: Totals,
    pub turns: Vec<Totals>,
}

#[derive(Serialize)]
pub struct Results {
    version: u32,
    pub subject: String,
    pub repeats: usize,
    pub policies: BTreeMap<BenchPolicy, PolicyResults>,
    pub notes: Vec<String>,
    pub conclusion: String,
}

impl Results {
    pub fn new(subject: String, session: &Session, runs: &[(BenchPolicy, RunCosts)]) -> Result<Self> {
        let session_turns = session.turns();
        let mut policies = BTreeMap::new();
        let mut notes = Vec::new();
        let mut repeats: BTreeMap<BenchPolicy, Vec<&RunCosts>> = BTreeMap::new();
        for (policy, run) in runs {
            repeats.entry(*policy).or_default().push(run);
        }
        for (&policy, runs) in &repeats {
            let played = runs.iter().map(|run| run.len()).min().unwrap_or(0);
            ensure!(
                played > 0,
                "the first turn does not fit in the context; raise `--ctx`, or use a smaller session"
            );
            if played < session_turns.len() {
                notes.push(format!(
                    "The context was full in turn {} of {} when {}.",
                    played + 1,
                    session_turns.len(),
                    policy.label()
                ));
            }
            let sum = |turns: std::ops::Range<usize>| {
                Totals::new(&runs.iter().map(|run| run[turns.clone()].concat()).collect::<Vec<_>>())
            };
            let turns = (0..played).map(|turn| sum(turn..turn + 1)).collect();
            policies.insert(policy, PolicyResults { total: sum(0..played), turns });
        }
        let preserved = &policies[&BenchPolicy::Preserved].total;
        if preserved.cached_tokens == 0 && preserved.requests > 1 {
            notes.push(
                "The server reported no cached tokens: its cache is off, or it does not report it.".into(),
            );
        }
        let conclusion = conclude(session, &policies, &repeats);
        Ok(Self {
            version: FORMAT_VERSION,
            subject,
            repeats: runs.len() / repeats.len(),
            policies,
            notes,
            conclusion,
        })
    }
}

/// Compares the two modes, over the turns that both played.
fn conclude(
    session: &Session,
    policies: &BTreeMap<BenchPolicy, PolicyResults>,
    repeats: &BTreeMap<BenchPolicy, Vec<&RunCosts>>,
) -> String {
    let preserved = &policies[&BenchPolicy::Preserved].turns;
    let interleaved = &policies[&BenchPolicy::Interleaved].turns;
    let played = preserved.len().min(interleaved.len());

    let earlier_replies = session.turns()[..played - 1].concat();
    if earlier_replies.iter().all(|&index| session.messages[index].trimmed_reasoning().is_empty()) {
        return "The modes cost the same here, as no turn follows one with reasoning.".into();
    }
    let growth = |turns: &[Totals]| turns[played - 1].context_tokens.saturating_sub(turns[0].context_tokens);
    if growth(preserved) == growth(interleaved) {
        return "This server ignores `clear_thinking`: its prompts were as long in both modes, \
                so they cannot be compared."
            .into();
    }
    let seconds = [BenchPolicy::Preserved, BenchPolicy::Interleaved]
        .map(|policy| repeats[&policy].iter().map(|run| total_seconds(&run[..played].concat())).collect());
    compare([&preserved[..played], &interleaved[..played]], seconds)
}

/// Takes the same turns in preserved and in interleaved mode, and the seconds that they took in each repeat.
fn compare(modes: [&[Totals]; 2], seconds: [Vec<f64>; 2]) -> String {
    let verdict = verdict(&seconds[0], &seconds[1]);
    let [preserved, interleaved] = seconds.map(|runs| Spread::of(runs.into_iter()).median);
    let [kept, cleared] =
        modes.map(|turns| turns.iter().map(|turn| turn.computed_tokens + turn.prewarm_tokens).sum::<usize>());
    format!(
        "{verdict}: preserved took {preserved:.2} s and prefilled {kept} tokens, \
         interleaved {interleaved:.2} s and {cleared}, counting any pre-warmed."
    )
}
