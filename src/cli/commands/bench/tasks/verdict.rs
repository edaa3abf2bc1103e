//! Names the better mode for the user's tasks, if their runs show one.

use std::collections::HashMap;

use super::results::{Pair, pairs};
use super::watcher::Contrast;
use super::{Outcome, TaskRun};
use crate::ThinkingMode;
use crate::cli::commands::bench::saving::Saving;
use crate::cli::commands::bench::statistics::{MIN_DECISIVE_PAIRS, SignTest};

pub struct Verdict {
    pub better_mode: Option<ThinkingMode>,
    pub text: String,
}

impl Verdict {
    pub fn new(runs: &[TaskRun]) -> Self {
        let pairs = pairs(runs);
        let contrast = runs.iter().map(|run| run.traffic.contrast).max().unwrap_or_default();
        let same = "The two modes never gave different prompts, so the runs cannot compare them";
        let text = match contrast {
            Contrast::NoRequest => format!(
                "{same}: no chat request reached the model. Have the task use `OPENAI_BASE_URL` or `ANTHROPIC_BASE_URL`."
            ),
            Contrast::OneTurn => format!(
                "{same}: they differ only once a user message follows a reply. Give the task a second turn."
            ),
            Contrast::NoReasoning => format!(
                "{same}: no reasoning came back in a history. If the client drops it, add `--restore-reasoning`."
            ),
            Contrast::SamePrompts => format!("{same}: this chat format shows past reasoning alike in both."),
            Contrast::DifferentPrompts if pairs.is_empty() => {
                "It takes a run in each mode to compare them.".into()
            }
            Contrast::DifferentPrompts => return Self::compare(&pairs),
        };
        Self { better_mode: None, text }
    }

    /// Passes decide. Only where they do not, time does.
    fn compare(pairs: &[Pair]) -> Self {
        let passed = |run: &TaskRun| run.outcome == Outcome::Passed;
        let both: Vec<&Pair> = pairs.iter().filter(|pair| pair.iter().all(|run| passed(run))).collect();
        let [kept, cleared] = [0, 1].map(|side| pairs.iter().filter(|pair| passed(pair[side])).count());
        let test = SignTest::new(kept - both.len(), cleared - both.len());
        let leader = ThinkingMode::from_clear_thinking(cleared > kept);
        let mut figures =
            format!("{kept} of {} runs passed when preserved, and {cleared} when interleaved", pairs.len());
        if kept != cleared && kept.min(cleared) == 0 {
            figures = format!(
                "it passed in {} mode only. {figures}",
                if kept > 0 { "preserved" } else { "interleaved" }
            );
        }
        if test.rules_out_chance() {
            let text =
                format!("{leader:?} is better for this task: {figures} (p = {:.3}).", test.p.max(0.001));
            return Self { better_mode: Some(leader), text };
        }

        // A run that fails may end early, so only pairs that passed twice tell of the time.
        let [kept_seconds, cleared_seconds] =
            [0, 1].map(|side| both.iter().map(|pair| pair[side].seconds).collect::<Vec<_>>());
        let saving = Saving::of(&kept_seconds, &cleared_seconds);
        let faster = saving.as_ref().and_then(|saving| Some((saving.winner?, saving.figures())));
        if let Some((mode, saved)) = faster.filter(|&(mode, _)| kept == cleared || mode == leader) {
            let text = format!("{mode:?} is better for this task, as it saved {saved}: {figures}.");
            return Self { better_mode: Some(mode), text };
        }
        let mut text = format!("The runs do not show a better mode: {figures}.");
        if kept != cleared {
            text += &format!(
                " That may be chance (p = {:.2}), as it takes {MIN_DECISIVE_PAIRS} or more pairs that differ to rule \
                 that out; raise `--repeat`.",
                test.p
            );
        }
        if let Some(saving) = saving {
            text += &format!(" Where both passed, they differ by {}.", saving.figures());
        }
        Self { better_mode: None, text }
    }
}

pub fn notes(runs: &[TaskRun]) -> Vec<String> {
    let mut notes = Vec::new();
    let timeouts = runs.iter().filter(|run| run.outcome == Outcome::TimedOut).count();
    if timeouts > 0 {
        notes.push(format!(
            "{timeouts} of {} runs timed out, and count as failed; `--task-timeout` sets the limit.",
            runs.len()
        ));
    }
    let mut first_replies = HashMap::new();
    let mut repeats_first = |run: &TaskRun| {
        *first_replies.entry((run.task, run.mode)).or_insert(run.traffic.replies) == run.traffic.replies
    };
    if runs.iter().all(|run| run.traffic.requests > 0 && repeats_first(run))
        && runs.len() > first_replies.len()
    {
        notes.push(
            "Every repeat got the same replies, so the result holds for these inputs only; \
             sample above temperature 0, or vary the task by `RUMINATE_TASK_SEED`."
                .into(),
        );
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::commands::bench::policy::MODES;
    use crate::cli::commands::bench::tasks::watcher::Traffic;

    /// Takes for each pair whether each mode passed, and its seconds.
    fn verdict(pairs: impl IntoIterator<Item = [(bool, f64); 2]>) -> Verdict {
        let mut runs = Vec::new();
        for (seed, pair) in (0..).zip(pairs) {
            for (mode, (passed, seconds)) in MODES.into_iter().zip(pair) {
                let outcome = if passed { Outcome::Passed } else { Outcome::Failed };
                let traffic = Traffic { contrast: Contrast::DifferentPrompts, ..Traffic::default() };
                let command = String::new();
                runs.push(TaskRun {
                    task: 1,
                    command,
                    seed,
                    mode,
                    outcome,
                    seconds,
                    prewarm_tokens: 0,
                    traffic,
                });
            }
        }
        Verdict::new(&runs)
    }

    #[test]
    fn passes_decide_before_time_and_failing_fast_wins_nothing() {
        let better = |pairs: &[[(bool, f64); 2]]| verdict(pairs.iter().copied()).better_mode;
        let only_kept = [(true, 9.0), (false, 1.0)];
        let cleared_is_faster = [(true, 9.0), (true, 6.0)];
        assert_eq!(better(&[only_kept; 6]), Some(ThinkingMode::Preserved));
        assert_eq!(better(&[only_kept; 5]), None);
        assert_eq!(better(&[[(false, 1.0), (true, 9.0)]; 6]), Some(ThinkingMode::Interleaved));
        assert_eq!(better(&[[(false, 9.0), (false, 1.0)]; 9]), None);
        assert_eq!(better(&[cleared_is_faster; 3]), Some(ThinkingMode::Interleaved));
        assert_eq!(better(&[only_kept, cleared_is_faster, cleared_is_faster, cleared_is_faster]), None);
    }

    #[test]
    fn equal_modes_seldom_get_a_winner() {
        let mut rng = fastrand::Rng::with_seed(0);
        for (repeats, pass_rate) in [(6, 1.0), (10, 0.5), (40, 0.8)] {
            let mut run = || (rng.f64() < pass_rate, 10.0 + 3.0 * (rng.f64() + rng.f64()));
            let winners =
                (0..1000).filter(|_| verdict((0..repeats).map(|_| [run(), run()])).better_mode.is_some());
            let winners = winners.count();
            assert!(winners < 70, "{winners} with {repeats} repeats");
        }
    }
}
