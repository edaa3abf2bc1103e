//! Sums the runs of tasks by mode, and pairs them.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::{Outcome, TaskRun};
use crate::cli::commands::bench::policy::{BenchPolicy, MODES};
use crate::cli::commands::bench::statistics::Estimate;

/// What a run cost, in some form.
#[derive(Serialize)]
pub struct Costs<T> {
    pub requests: T,
    pub reasoning_tokens: T,
    pub generated_tokens: T,
    pub computed_tokens: T,
    pub prewarm_tokens: T,
    pub tool_calls: T,
}

/// One mode's runs. The flat figures are their sums.
#[derive(Serialize)]
pub struct ModeResults {
    pub runs: usize,
    pub passes: usize,
    pub timeouts: usize,
    pub pass_rate: Estimate,
    #[serde(flatten)]
    pub sums: Costs<u64>,
    pub seconds: f64,
    pub per_run: MeanCosts,
}

#[derive(Serialize)]
pub struct MeanCosts {
    #[serde(flatten)]
    pub counts: Costs<Estimate>,
    pub seconds: Estimate,
}

/// The preserved and the interleaved run of one task and seed.
pub type Pair<'a> = [&'a TaskRun; 2];

type Measure = fn(&TaskRun) -> f64;

impl<T> Costs<T> {
    fn new(summarise: impl Fn(Measure) -> T) -> Self {
        Self {
            requests: summarise(|run| run.traffic.requests as f64),
            reasoning_tokens: summarise(|run| run.traffic.reasoning_tokens as f64),
            generated_tokens: summarise(|run| run.traffic.generated_tokens as f64),
            computed_tokens: summarise(|run| run.traffic.computed_tokens as f64),
            prewarm_tokens: summarise(|run| run.prewarm_tokens as f64),
            tool_calls: summarise(|run| run.traffic.tool_calls as f64),
        }
    }
}

impl MeanCosts {
    fn new<T>(items: &[T], value: impl Fn(&T, Measure) -> f64) -> Self {
        let mean =
            |measure| Estimate::of_mean(&items.iter().map(|item| value(item, measure)).collect::<Vec<_>>());
        Self { counts: Costs::new(mean), seconds: mean(|run| run.seconds) }
    }
}

pub fn by_mode(runs: &[TaskRun]) -> BTreeMap<BenchPolicy, ModeResults> {
    let results = |mode| {
        let runs: Vec<&TaskRun> = runs.iter().filter(|run| run.mode == mode).collect();
        let count = |outcome| runs.iter().filter(|run| run.outcome == outcome).count();
        let sum = |measure: Measure| runs.iter().copied().map(measure).sum::<f64>();
        (!runs.is_empty()).then(|| ModeResults {
            runs: runs.len(),
            passes: count(Outcome::Passed),
            timeouts: count(Outcome::TimedOut),
            pass_rate: Estimate::of_share(count(Outcome::Passed), runs.len()),
            sums: Costs::new(|measure| sum(measure) as u64),
            seconds: sum(|run| run.seconds),
            per_run: MeanCosts::new(&runs, |run, measure| measure(run)),
        })
    };
    MODES.into_iter().filter_map(|mode| Some((mode, results(mode)?))).collect()
}

pub fn pairs(runs: &[TaskRun]) -> Vec<Pair<'_>> {
    let of_mode = |mode| runs.iter().filter(move |run| run.mode == mode);
    let interleaved: HashMap<_, _> =
        of_mode(BenchPolicy::Interleaved).map(|run| ((run.task, run.seed), run)).collect();
    of_mode(BenchPolicy::Preserved)
        .filter_map(|run| Some([run, *interleaved.get(&(run.task, run.seed))?]))
        .collect()
}

/// Preserved minus interleaved, pair by pair.
pub fn differences(pairs: &[Pair]) -> Option<MeanCosts> {
    (!pairs.is_empty())
        .then(|| MeanCosts::new(pairs, |[kept, cleared], measure| measure(kept) - measure(cleared)))
}
