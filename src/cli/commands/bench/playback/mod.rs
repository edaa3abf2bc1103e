//! Plays a session's recorded replies under each policy, and keeps what every request cost.

pub mod players;
pub mod prediction;
pub mod results;
pub mod verdict;

use anyhow::{Result, ensure};

use super::policy::BenchPolicy;
use super::progress::Progress;
use super::session::Session;
use players::{Player, RequestCost};

/// Without a cache, the time grows with the square of the length. This is about 25,000 tokens.
const MAX_UNCACHED_BYTES: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Costing {
    Timed,
    /// Nothing is computed. The count goes on past the model's context, which has this length.
    Counted {
        context_length: usize,
    },
}

/// The runs of one session, as far as they have come.
pub struct Playback {
    pub costing: Costing,
    pub policies: Vec<BenchPolicy>,
    /// Whether `no_cache` was left out for the session's length.
    pub skips_no_cache: bool,
    /// For each turn of the session, whether a reply in it has reasoning.
    pub turns_reason: Vec<bool>,
    pub runs: Vec<Run>,
}

pub struct Run {
    pub policy: BenchPolicy,
    pub turns: Vec<Vec<RequestCost>>,
    /// Whether the run has reached the end of the session, or of the context.
    pub has_ended: bool,
}

pub enum Step {
    Start(BenchPolicy),
    Request {
        turn: usize,
        cost: RequestCost,
    },
    /// The run has ended, and so many of its turns were whole.
    End {
        turns: usize,
    },
}

impl Playback {
    pub fn new(
        session: &Session,
        player: &dyn Player,
        chosen: &[BenchPolicy],
        costing: Costing,
    ) -> Result<Self> {
        let mut policies = player.policies().to_vec();
        ensure!(
            chosen.iter().all(|policy| policies.contains(policy)),
            "another server's cache cannot be turned off; with `--url`, the `--policies` are preserved and interleaved"
        );
        let is_long = session.texts().map(str::len).sum::<usize>() > MAX_UNCACHED_BYTES;
        let skips_no_cache = chosen.is_empty()
            && is_long
            && costing == Costing::Timed
            && policies.contains(&BenchPolicy::NoCache);
        policies.retain(|policy| chosen.is_empty() || chosen.contains(policy));
        policies.retain(|&policy| !(skips_no_cache && policy == BenchPolicy::NoCache));

        let reasons = |&reply: &usize| !session.messages[reply].trimmed_reasoning().is_empty();
        let turns_reason = session.turns().iter().map(|replies| replies.iter().any(reasons)).collect();
        Ok(Self { costing, policies, skips_no_cache, turns_reason, runs: Vec::new() })
    }

    pub fn record(&mut self, step: Step) {
        match (step, self.runs.last_mut()) {
            (Step::Start(policy), _) => self.runs.push(Run { policy, turns: Vec::new(), has_ended: false }),
            (Step::Request { turn, cost }, Some(run)) => {
                run.turns.resize(turn + 1, Vec::new());
                run.turns[turn].push(cost);
            }
            (Step::End { turns }, Some(run)) => {
                run.turns.truncate(turns);
                run.has_ended = true;
            }
            (_, None) => unreachable!("a run starts first"),
        }
    }

    /// A policy's runs that have something to show. One that was cut short counts only if there is no other.
    pub fn runs_of(&self, policy: BenchPolicy) -> Vec<&Run> {
        let mut runs: Vec<&Run> =
            self.runs.iter().filter(|run| run.policy == policy && !run.turns.is_empty()).collect();
        if runs.len() > 1 {
            runs.retain(|run| run.has_ended);
        }
        runs
    }
}

pub fn play_all(
    player: &mut dyn Player,
    session: &Session,
    mut policies: Vec<BenchPolicy>,
    repeats: u16,
    record: &mut dyn FnMut(Step),
) -> Result<()> {
    let turns = session.turns();
    let mut progress =
        Progress::new(turns.concat().len() * policies.len() * usize::from(repeats), "requests");
    for _ in 0..repeats {
        for &policy in &policies {
            progress.stage(policy.label());
            player.start()?;
            record(Step::Start(policy));
            let mut whole_turns = 0;
            'run: for (turn, replies) in turns.iter().enumerate() {
                for &index in replies {
                    let Some(cost) = player.play(session, index, policy)? else { break 'run };
                    record(Step::Request { turn, cost });
                    progress.advance();
                }
                whole_turns += 1;
            }
            record(Step::End { turns: whole_turns });
            ensure!(
                whole_turns > 0,
                "the first turn does not fit in the context; raise `--ctx`, or use a smaller session"
            );
        }
        // The order alternates, so that neither a drift in the machine's speed nor going first favours a policy.
        policies.reverse();
    }
    Ok(())
}
