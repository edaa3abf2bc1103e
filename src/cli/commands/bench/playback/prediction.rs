//! Predicts a session's time from its counted tokens and the model's speed by depth.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::Playback;
use super::players::RequestCost;
use super::results::{first_token_seconds, total_seconds};
use crate::cli::commands::bench::depths::curve::SpeedCurve;
use crate::cli::commands::bench::policy::BenchPolicy;

/// A policy leads once it has saved this share of the time so far. Less is within the curve's error.
const MIN_LEAD: f64 = 0.01;

#[derive(Serialize)]
pub struct Prediction {
    pub policies: BTreeMap<BenchPolicy, PredictedPolicy>,
    pub crossings: Vec<Crossing>,
    /// The depth past which the speeds are extrapolated, if the session passes it.
    pub extrapolated_from: Option<usize>,
}

#[derive(Serialize)]
pub struct PredictedPolicy {
    #[serde(flatten)]
    pub total: PredictedTime,
    pub turns: Vec<PredictedTime>,
}

#[derive(Clone, Copy, Serialize)]
pub struct PredictedTime {
    pub first_token_seconds: f64,
    pub total_seconds: f64,
}

/// Where the lead passes for good between preserved mode and another policy.
#[derive(Debug, PartialEq, Serialize)]
pub struct Crossing {
    pub policy: BenchPolicy,
    /// The first turn, counted from one, after which `cheaper` has cost less so far.
    pub turn: usize,
    pub cheaper: BenchPolicy,
}

impl PredictedTime {
    fn of(requests: &[RequestCost]) -> Self {
        Self { first_token_seconds: first_token_seconds(requests), total_seconds: total_seconds(requests) }
    }
}

impl PredictedPolicy {
    /// The total at the end of each turn.
    pub fn seconds_so_far(&self) -> Vec<f64> {
        let mut sum = 0.0;
        let add = |turn: &PredictedTime| {
            sum += turn.total_seconds;
            sum
        };
        self.turns.iter().map(add).collect()
    }
}

impl Prediction {
    /// `None` without two depths.
    pub fn new(playback: &Playback, curve: &SpeedCurve) -> Option<Self> {
        let reach = curve.reach()?;
        let with_times = |cost: &RequestCost| RequestCost {
            first_token: Duration::from_secs_f64(
                curve.prefill_seconds(cost.cached_tokens, cost.prompt_tokens),
            ),
            decode_speed: Some(curve.decode_speed(cost.prompt_tokens + cost.generated_tokens / 2)),
            ..*cost
        };
        // `--ctx` may end one run before another, and their times must be for the same turns.
        let shared_turns = playback.runs.iter().map(|run| run.turns.len()).min()?;
        let mut policies = BTreeMap::new();
        for run in &playback.runs {
            let turns: Vec<Vec<_>> =
                run.turns[..shared_turns].iter().map(|turn| turn.iter().map(with_times).collect()).collect();
            let total = PredictedTime::of(&turns.concat());
            let turns = turns.iter().map(|turn| PredictedTime::of(turn)).collect();
            policies.insert(run.policy, PredictedPolicy { total, turns });
        }
        let mut crossings = Vec::new();
        if let Some(preserved) = policies.get(&BenchPolicy::Preserved).map(PredictedPolicy::seconds_so_far) {
            let others = policies.iter();
            crossings.extend(
                others.filter_map(|(&policy, other)| crossing(&preserved, policy, &other.seconds_so_far())),
            );
        }
        let mut requests = playback.runs.iter().flat_map(|run| run.turns.iter().flatten());
        let is_extrapolated = requests.any(|cost| cost.context_tokens() > reach);
        Some(Self { policies, crossings, extrapolated_from: is_extrapolated.then_some(reach) })
    }

    pub fn notes(&self) -> Vec<String> {
        let deeper = |depth| {
            format!("The speeds past a depth of {depth} are extrapolated; add a greater one to `--depths`.")
        };
        self.extrapolated_from.map(deeper).into_iter().collect()
    }

    pub fn conclusion(&self) -> String {
        let time = |(policy, predicted): (&BenchPolicy, &PredictedPolicy)| {
            format!("{:.1} s when {}", predicted.total.total_seconds, policy.label())
        };
        let times: Vec<String> = self.policies.iter().map(time).collect();
        let turns = self.policies.values().next().map_or(0, |predicted| predicted.turns.len());
        let mut text = format!(
            "A prediction, and not a measurement: to the end of turn {turns}, the session takes {}.",
            times.join("; ")
        );
        for Crossing { policy, turn, cheaper } in &self.crossings {
            let other = if cheaper == policy { BenchPolicy::Preserved } else { *policy };
            text += &format!(
                " From turn {turn} on, it has cost less when {} than when {}.",
                cheaper.label(),
                other.label()
            );
        }
        let are_compared = self.policies.len() > 1 && self.policies.contains_key(&BenchPolicy::Preserved);
        if are_compared && self.crossings.is_empty() {
            text += " The modes do not cross.";
        }
        text
    }
}

/// Takes the seconds so far, at the end of each turn.
fn crossing(preserved: &[f64], policy: BenchPolicy, other: &[f64]) -> Option<Crossing> {
    let leads: Vec<f64> =
        preserved.iter().zip(other).map(|(kept, other)| (kept - other) / kept.max(*other)).collect();
    let last = *leads.last().filter(|lead| lead.abs() >= MIN_LEAD)?;
    leads.iter().find(|&lead| lead * last.signum() <= -MIN_LEAD)?;
    let behind = leads.iter().rposition(|lead| lead * last <= 0.0)?;
    let cheaper = if last > 0.0 { policy } else { BenchPolicy::Preserved };
    Some(Crossing { policy, turn: behind + 2, cheaper })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_modes_cross_only_where_a_clear_lead_changes_hands() {
        let policy = BenchPolicy::InterleavedCold;
        let preserved = [10.0, 20.0, 35.0, 55.0];
        let cross = |other: [f64; 4]| crossing(&preserved, policy, &other);
        assert_eq!(cross([10.0, 23.0, 36.0, 50.0]), Some(Crossing { policy, turn: 4, cheaper: policy }));
        assert_eq!(
            cross([9.0, 21.0, 40.0, 60.0]),
            Some(Crossing { policy, turn: 2, cheaper: BenchPolicy::Preserved })
        );
        assert_eq!(cross([10.0, 19.0, 30.0, 45.0]), None);
        assert_eq!(cross([10.01, 19.0, 30.0, 45.0]), None);
        assert_eq!(cross([10.0, 23.0, 36.0, 54.9]), None);
    }
}
