//! A run of tokens to compute: one reply of a request, or a pre-warm.

use std::time::Instant;

use ruminate_kernels::ops::Logits;

use super::job::{Client, Cost, Drafter, Job, contained};
use crate::Error;
use crate::cache::{Path, State};

/// The rank of a pre-warm, behind every reply.
const LAST_RANK: usize = usize::MAX;

pub struct Sequence {
    /// Numbers the requests and pre-warms in their order of arrival.
    pub request: u64,
    /// How many open replies of its request are before it.
    pub rank: usize,
    pub tokens: Vec<u32>,
    /// Its pages, and how many of the tokens they hold. It is empty while the sequence waits.
    pub path: Path,
    /// Its recurrent state, if the model has any and the path is not empty.
    pub state: Option<State>,
    /// After so many tokens, it leaves a snapshot of that state.
    resume_points: Vec<usize>,
    /// One more such point: where it resumed, or where its prompt left all known ones if that is well beyond.
    pub fork: usize,
    pub prompt_len: usize,
    /// The first position whose logits are still wanted. The cache may supply all before it.
    pub wanted_from: usize,
    /// A pre-warm has none.
    pub client: Option<Box<dyn Client>>,
    pub drafters: Vec<Box<dyn Drafter>>,
    /// A guess at what follows the tokens, for its next step to check.
    pub draft: Vec<u32>,
    pub is_running: bool,
    /// Whether the disk has its next tokens or its state, so that it should not compute them.
    pub is_restoring: bool,
    /// Set when it has ended. It then leaves the queue within the step.
    pub outcome: Option<Outcome>,
    pub cost: Cost,
    arrived: Instant,
    admitted: Option<Instant>,
}

pub enum Outcome {
    Finished,
    Cancelled,
    Failed(Error),
}

/// What came of one sequence's part of a step.
pub enum Sample {
    /// Its KV is good. The client's own failure is also this.
    Accepted(Accepted),
    /// The model failed. What the pages held before is untouched.
    Failed(Error),
    /// The logits were not finite, so some of the KV may not be either.
    NotFinite,
}

#[derive(Default)]
pub struct Accepted {
    /// Tokens that the client added.
    pub generated: usize,
    /// How many of them were as drafted.
    pub matched: usize,
    /// Drafted tokens whose KV is kept: those that matched, unless the reply ended with one.
    pub kept: usize,
    pub outcome: Option<Outcome>,
}

impl Sequence {
    pub fn reply(request: u64, rank: usize, job: Job, arrived: Instant) -> Self {
        Self {
            rank,
            // The same prompt again must compute its last token, for the logits.
            resume_points: [&job.resume_points[..], &[job.prompt.len() - 1]].concat(),
            wanted_from: if job.scores_prompt { 0 } else { job.prompt.len() - 1 },
            client: Some(job.client),
            drafters: job.drafters,
            arrived,
            ..Self::prewarm(request, job.prompt, Path::new(job.root))
        }
    }

    pub fn prewarm(request: u64, tokens: Vec<u32>, path: Path) -> Self {
        Self {
            request,
            rank: LAST_RANK,
            prompt_len: tokens.len(),
            wanted_from: tokens.len(),
            tokens,
            path,
            state: None,
            resume_points: Vec::new(),
            fork: 0,
            client: None,
            drafters: Vec::new(),
            draft: Vec::new(),
            is_running: false,
            is_restoring: false,
            outcome: None,
            cost: Cost::default(),
            arrived: Instant::now(),
            admitted: None,
        }
    }

    pub fn is_prewarm(&self) -> bool {
        self.client.is_none()
    }

    /// Tokens whose KV is still to be computed.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.path.len()
    }

    /// Whether one token is all that it needs for its next.
    pub fn is_decoding(&self) -> bool {
        self.is_running && !self.is_prewarm() && !self.is_restoring && self.pending() == 1
    }

    pub fn is_prefilling(&self) -> bool {
        self.is_running && !self.is_decoding() && self.pending() > 0
    }

    /// Whether it wants the logits of its prompt's tokens.
    pub fn is_scoring(&self) -> bool {
        self.wanted_from + 1 < self.tokens.len()
    }

    /// Whether its next token's KV may come from another sequence.
    pub fn can_reuse(&self) -> bool {
        self.path.len() < self.wanted_from
    }

    pub fn wants_snapshot(&self, len: usize) -> bool {
        len == self.fork || self.resume_points.contains(&len)
    }

    pub fn has_generated(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    pub fn start(&mut self) {
        self.is_running = true;
        let admitted = *self.admitted.get_or_insert_with(Instant::now);
        self.cost.queue_time = admitted - self.arrived;
    }

    pub fn report(&mut self) {
        let reached = self.path.len().min(self.prompt_len);
        // After a pre-emption, part of the prompt may have been computed twice.
        let computed = self.cost.prefilled.min(reached);
        if let Some(client) = &mut self.client {
            client.report(reached - computed, computed);
        }
    }

    pub fn temperature(&self) -> f32 {
        self.client.as_ref().map_or(1.0, |client| client.temperature())
    }

    /// Hands the client its rows of logits, if it has any in this step. It touches no page.
    pub fn sample(&mut self, logits: &mut [Logits], draft: &[u32]) -> Sample {
        if !logits.iter().all(Logits::is_finite) {
            return Sample::NotFinite;
        }
        let known = self.tokens.len();
        let mut accepted = Accepted::default();
        let take = || self.take_rows(logits, draft, &mut accepted);
        let outcome = match contained(take) {
            Ok(true) => None,
            Ok(false) => Some(Outcome::Finished),
            Err(error) => Some(Outcome::Failed(error)),
        };
        Sample::Accepted(Accepted { generated: self.tokens.len() - known, outcome, ..accepted })
    }

    /// The verifying loop: a drafted token's row is used only if the client has chosen that very token.
    ///
    /// Returns whether the sequence goes on.
    fn take_rows(
        &mut self,
        rows: &mut [Logits],
        draft: &[u32],
        accepted: &mut Accepted,
    ) -> crate::Result<bool> {
        let Some(client) = &mut self.client else { return Ok(true) };
        for row in rows {
            if let Some(&next) = self.tokens.get(self.wanted_from + 1) {
                client.score(row.whole().map_err(Error::compute)?, next);
                self.wanted_from += 1;
                continue;
            }
            let elapsed = self.arrived.elapsed() - self.cost.queue_time;
            if self.tokens.len() == self.prompt_len {
                self.cost.prefill_time = elapsed;
            }
            self.cost.generation_time = elapsed - self.cost.prefill_time;
            let known = self.tokens.len();
            let goes_on = client.advance(row, &mut self.tokens)?;
            self.wanted_from = self.tokens.len() - 1;
            let is_as_drafted =
                draft.get(accepted.matched).is_some_and(|&guess| self.tokens[known..] == [guess]);
            accepted.matched += usize::from(is_as_drafted);
            if !goes_on || !is_as_drafted {
                return Ok(goes_on);
            }
            accepted.kept += 1;
        }
        Ok(true)
    }
}
