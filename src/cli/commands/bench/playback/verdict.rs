//! Compares the two modes on a session, over the turns that both played.

use super::results::{Policies, Totals, total_seconds};
use super::{Costing, Playback};
use crate::cli::commands::bench::policy::BenchPolicy;
use crate::cli::commands::bench::saving;
use crate::cli::commands::bench::statistics::Spread;

/// The policy that stands for interleaved mode is the best of those that were played.
pub fn conclude(playback: &Playback, results: &Policies) -> String {
    let mut whole = results.keys().copied().filter(|&policy| playback.runs_of(policy)[0].has_ended);
    let (Some(BenchPolicy::Preserved), Some(cleared)) = (whole.next(), whole.next()) else {
        return "It takes a whole run in each mode to compare them.".into();
    };
    let policies = [BenchPolicy::Preserved, cleared];
    let played = results[&BenchPolicy::Preserved].turns.len().min(results[&cleared].turns.len());
    let [preserved, interleaved] = policies.map(|policy| &results[&policy].turns[..played]);

    if !playback.turns_reason[..played - 1].contains(&true) {
        return "The modes cost the same here, as no turn follows one with reasoning.".into();
    }
    let growth = |turns: &[Totals]| turns[played - 1].context_tokens.saturating_sub(turns[0].context_tokens);
    if growth(preserved) == growth(interleaved) {
        return "This server ignores `clear_thinking`: its prompts were as long in both modes, \
                so they cannot be compared."
            .into();
    }
    let [kept_tokens, cleared_tokens] = [preserved, interleaved]
        .map(|turns| turns.iter().map(|turn| turn.computed_tokens + turn.prewarm_tokens).sum::<usize>());
    let label = cleared.label();
    if playback.costing != Costing::Timed {
        return format!(
            "Counted, and not played: preserved prefills {kept_tokens} tokens and ends at a context of {}; \
             {label} prefills {cleared_tokens}, counting any pre-warmed, and ends at {}.",
            preserved[played - 1].context_tokens,
            interleaved[played - 1].context_tokens,
        );
    }
    let seconds = policies.map(|policy| {
        playback
            .runs_of(policy)
            .iter()
            .map(|run| total_seconds(&run.turns[..played].concat()))
            .collect::<Vec<_>>()
    });
    let verdict = saving::verdict(&seconds[0], &seconds[1]);
    let [kept_seconds, cleared_seconds] = seconds.map(|runs| Spread::of(runs).median);
    format!(
        "{verdict}: preserved took {kept_seconds:.2} s and prefilled {kept_tokens} tokens, \
         {label} {cleared_seconds:.2} s and {cleared_tokens}, counting any pre-warmed."
    )
}
