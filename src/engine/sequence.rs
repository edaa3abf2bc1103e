//! A run of tokens to compute: one reply of a request, or a pre-warm.

use std::time::Instant;

use ruminate_kernels::ops::Logits;

use super::job::{Drafter, Job, ReplyHandler, ReplyStats, catch_panic};
use crate::cache::{StateHandle, TreePath};
use crate::{Error, Result};

/// The rank of a pre-warm, behind every reply.
const LAST_RANK: usize = usize::MAX;

pub struct Sequence {
    /// Numbers the requests and pre-warms in their order of arrival.
    pub request: u64,
    /// How many open replies of the same request are before this one.
    pub rank: usize,
    pub tokens: Vec<u32>,
    /// The page table, and how many of the tokens it holds. A waiting sequence's is empty.
    pub path: TreePath,
    /// The recurrent state, if the model has any and the path is not empty.
    pub state: Option<StateHandle>,
    /// The lengths at which a snapshot of that state is kept.
    resume_points: Vec<usize>,
    /// One more such length: where the sequence resumed, or where its prompt left all cached ones if that is a page
    /// or more further on.
    pub fork_point: usize,
    pub prompt_len: usize,
    /// The first position whose logits are still wanted. The cache may supply all before it.
    pub wanted_from: usize,
    /// `None` for a pre-warm.
    pub handler: Option<Box<dyn ReplyHandler>>,
    pub drafters: Vec<Box<dyn Drafter>>,
    /// A guess at what follows the tokens, for the next step to check.
    pub draft: Vec<u32>,
    pub is_running: bool,
    /// Whether the next tokens or the state are still to come from the disk, and so should not be computed.
    pub is_restoring: bool,
    /// A sequence that has one leaves the queue within the step.
    pub end_reason: Option<EndReason>,
    pub stats: ReplyStats,
    arrived: Instant,
    admitted: Option<Instant>,
}

pub enum EndReason {
    Finished,
    Cancelled,
    Failed(Error),
}

/// What came of one sequence's part of a step.
pub enum SampleResult {
    /// The KV is good, even if the handler then failed.
    Accepted(SampledTokens),
    /// The model failed. What the pages held before is untouched.
    Failed(Error),
    /// The logits were not finite, so some of the KV may not be either.
    NotFinite,
}

#[derive(Default)]
pub struct SampledTokens {
    /// Tokens that the handler added.
    pub generated: usize,
    /// How many of the generated tokens were as drafted.
    pub matched_drafts: usize,
    /// Drafted tokens whose KV is kept: those that matched, unless the reply ended with one.
    pub kept_drafts: usize,
    pub end_reason: Option<EndReason>,
}

impl Sequence {
    pub fn reply(request: u64, rank: usize, job: Job, arrived: Instant) -> Self {
        Self {
            rank,
            // The same prompt again must compute its last token, for the logits.
            resume_points: [&job.resume_points[..], &[job.prompt.len() - 1]].concat(),
            wanted_from: if job.scores_prompt { 0 } else { job.prompt.len() - 1 },
            handler: Some(job.handler),
            drafters: job.drafters,
            arrived,
            ..Self::prewarm(request, job.prompt, TreePath::new(job.root))
        }
    }

    pub fn prewarm(request: u64, tokens: Vec<u32>, path: TreePath) -> Self {
        Self {
            request,
            rank: LAST_RANK,
            prompt_len: tokens.len(),
            wanted_from: tokens.len(),
            tokens,
            path,
            state: None,
            resume_points: Vec::new(),
            fork_point: 0,
            handler: None,
            drafters: Vec::new(),
            draft: Vec::new(),
            is_running: false,
            is_restoring: false,
            end_reason: None,
            stats: ReplyStats::default(),
            arrived: Instant::now(),
            admitted: None,
        }
    }

    pub fn is_prewarm(&self) -> bool {
        self.handler.is_none()
    }

    /// Tokens whose KV is still to be computed.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.path.len()
    }

    /// Whether a running reply has just its last token to compute.
    pub fn is_decoding(&self) -> bool {
        self.is_running && !self.is_prewarm() && !self.is_restoring && self.pending() == 1
    }

    pub fn is_prefilling(&self) -> bool {
        self.is_running && !self.is_decoding() && self.pending() > 0
    }

    /// Whether logits are still wanted for the prompt's tokens.
    pub fn is_scoring(&self) -> bool {
        self.wanted_from + 1 < self.tokens.len()
    }

    /// Whether the next token's KV may come from another sequence.
    pub fn can_reuse(&self) -> bool {
        self.path.len() < self.wanted_from
    }

    pub fn wants_snapshot(&self, len: usize) -> bool {
        len == self.fork_point || self.resume_points.contains(&len)
    }

    pub fn has_generated(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    pub fn start(&mut self) {
        self.is_running = true;
        let admitted = *self.admitted.get_or_insert_with(Instant::now);
        self.stats.queue_time = admitted - self.arrived;
    }

    pub fn report_progress(&mut self) {
        let reached = self.path.len().min(self.prompt_len);
        // After a pre-emption, part of the prompt may have been computed twice.
        let computed = self.stats.prefilled.min(reached);
        if let Some(handler) = &mut self.handler {
            handler.report(reached - computed, computed);
        }
    }

    pub fn temperature(&self) -> f32 {
        self.handler.as_ref().map_or(1.0, |handler| handler.temperature())
    }

    /// Hands the handler its rows of logits, if it has any in this step. No page is touched.
    pub fn sample(&mut self, logits: &mut [Logits], draft: &[u32]) -> SampleResult {
        if !logits.iter().all(Logits::is_finite) {
            return SampleResult::NotFinite;
        }
        let known = self.tokens.len();
        let mut sampled = SampledTokens::default();
        let verify = || self.verify_rows(logits, draft, &mut sampled);
        let end_reason = match catch_panic(verify) {
            Ok(true) => None,
            Ok(false) => Some(EndReason::Finished),
            Err(error) => Some(EndReason::Failed(error)),
        };
        SampleResult::Accepted(SampledTokens { generated: self.tokens.len() - known, end_reason, ..sampled })
    }

    /// A drafted token's row is used only if the handler has chosen that very token.
    ///
    /// Returns whether the sequence goes on.
    fn verify_rows(
        &mut self,
        rows: &mut [Logits],
        draft: &[u32],
        sampled: &mut SampledTokens,
    ) -> Result<bool> {
        let Some(handler) = &mut self.handler else { return Ok(true) };
        for row in rows {
            if let Some(&next) = self.tokens.get(self.wanted_from + 1) {
                handler.score(row.whole().map_err(Error::compute)?, next);
                self.wanted_from += 1;
                continue;
            }
            let elapsed = self.arrived.elapsed() - self.stats.queue_time;
            if self.tokens.len() == self.prompt_len {
                self.stats.prefill_time = elapsed;
            }
            self.stats.generation_time = elapsed - self.stats.prefill_time;
            let known = self.tokens.len();
            let goes_on = handler.advance(row, &mut self.tokens)?;
            self.wanted_from = self.tokens.len() - 1;
            let is_as_drafted =
                draft.get(sampled.matched_drafts).is_some_and(|&guess| self.tokens[known..] == [guess]);
            sampled.matched_drafts += usize::from(is_as_drafted);
            if !goes_on || !is_as_drafted {
                return Ok(goes_on);
            }
            sampled.kept_drafts += 1;
        }
        Ok(true)
    }
}
