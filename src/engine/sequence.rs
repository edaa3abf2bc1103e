//! A run of tokens to compute: one reply of a request, or a pre-warm.

use std::time::Instant;

use ruminate_kernels::ops::Logits;

use super::held_images::HeldImages;
use super::job::{Drafter, Job, Prewarm, ReplyHandler, ReplyStats, catch_panic};
use super::snapshot_plan::SnapshotPlan;
use crate::cache::{Hash, Reuse, StateHandle, TreePath, common_prefix};
use crate::images::is_image_key;
use crate::{Error, Result};

/// The rank of a pre-warm, behind every reply.
const LAST_RANK: usize = usize::MAX;

pub struct Sequence {
    /// Numbers the requests and pre-warms in their order of arrival.
    pub request: u64,
    /// How many open replies of the same request are before this one.
    pub rank: usize,
    /// An image's tokens are its keys.
    pub tokens: Vec<u32>,
    pub images: HeldImages,
    /// The page table, and how many of the tokens it holds. A waiting sequence's is empty.
    pub path: TreePath,
    /// The recurrent state, if the model has any and the path is not empty.
    pub state: Option<StateHandle>,
    pub snapshot_plan: SnapshotPlan,
    pub prompt_len: usize,
    /// The first position whose logits are still wanted. The cache may supply all before it.
    pub wanted_from: usize,
    /// `None` for a pre-warm that no client has asked for.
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
    /// What is known of reuse, apart from what the handler knows.
    reuse: Reuse,
    /// A pre-warm's [lineage](Prewarm::lineage).
    lineage: Vec<Hash>,
    /// The branch that a pre-warm makes needless.
    pub replaces: Option<Branch>,
    arrived: Instant,
    admitted: Option<Instant>,
}

/// The part of a sequence past its first `from` tokens.
pub struct Branch {
    pub tokens: Vec<u32>,
    pub from: usize,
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
    pub fn requested(rank: usize, job: Job, arrived: Instant) -> Self {
        let prompt_len = job.prompt.len();
        let plan = SnapshotPlan::for_request(job.resume_points, prompt_len);
        let prewarm = Self {
            handler: Some(job.handler),
            images: HeldImages::new(job.images),
            arrived,
            ..Self::new(job.prompt, TreePath::new(job.root), plan)
        };
        if job.is_prewarm {
            return prewarm;
        }
        let wanted_from = if job.scores_prompt { 0 } else { prompt_len - 1 };
        Self { rank, wanted_from, drafters: job.drafters, reuse: Reuse::Unproven, ..prewarm }
    }

    /// The pre-warm that follows a reply with these tokens, and is as likely to be reused.
    pub fn prewarm(prewarm: Prewarm, path: TreePath, reply: Vec<u32>, reuse: Reuse) -> Self {
        let shared = common_prefix(&prewarm.tokens, &reply);
        let plan = SnapshotPlan::for_prewarm(prewarm.tokens.len(), shared);
        Self {
            reuse,
            images: HeldImages::new(prewarm.images),
            lineage: prewarm.lineage,
            replaces: prewarm.replaces_reply.then_some(Branch { tokens: reply, from: shared }),
            ..Self::new(prewarm.tokens, path, plan)
        }
    }

    fn new(tokens: Vec<u32>, path: TreePath, snapshot_plan: SnapshotPlan) -> Self {
        Self {
            request: 0,
            rank: LAST_RANK,
            prompt_len: tokens.len(),
            wanted_from: tokens.len(),
            tokens,
            images: HeldImages::default(),
            path,
            state: None,
            snapshot_plan,
            handler: None,
            drafters: Vec::new(),
            draft: Vec::new(),
            is_running: false,
            is_restoring: false,
            end_reason: None,
            stats: ReplyStats::default(),
            reuse: Reuse::Proven,
            lineage: Vec::new(),
            replaces: None,
            arrived: Instant::now(),
            admitted: None,
        }
    }

    pub fn is_prewarm(&self) -> bool {
        self.rank == LAST_RANK
    }

    /// Whether a client waits for the sequence.
    pub fn is_requested(&self) -> bool {
        self.handler.is_some()
    }

    /// Whether a request that follows on from these points takes the place of this pre-warm.
    pub fn is_overtaken_by(&self, follows: &[Hash]) -> bool {
        follows.iter().any(|point| self.lineage.contains(point))
    }

    /// How likely the tokens are to be asked for again.
    pub fn reuse(&self) -> Reuse {
        let will_be_continued = self.handler.as_ref().is_some_and(|handler| handler.will_be_continued());
        if will_be_continued { Reuse::Proven } else { self.reuse }
    }

    /// Tokens whose KV is still to be computed.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.path.len()
    }

    /// The pending tokens before the first image that waits for its features.
    pub fn computable(&self) -> usize {
        let missing = self.images.first_missing(self.path.len()..self.tokens.len());
        missing.map_or(self.tokens.len(), |(_, first_token)| first_token) - self.path.len()
    }

    /// Whether a running reply has just its last token to compute, and that is text.
    pub fn is_decoding(&self) -> bool {
        let has_one_token = matches!(self.tokens[self.path.len()..], [last] if !is_image_key(last));
        self.is_running && !self.is_prewarm() && !self.is_restoring && has_one_token
    }

    pub fn is_prefilling(&self) -> bool {
        self.is_running && !self.is_decoding() && self.pending() > 0
    }

    pub fn can_prefill(&self) -> bool {
        self.is_prefilling() && !self.is_restoring && self.computable() > 0
    }

    /// Whether logits are still wanted for the prompt's tokens.
    pub fn is_scoring(&self) -> bool {
        self.wanted_from + 1 < self.tokens.len()
    }

    /// Whether the next token's KV may come from another sequence.
    pub fn can_reuse(&self) -> bool {
        self.path.len() < self.wanted_from
    }

    pub fn has_generated(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    pub fn start(&mut self) {
        self.is_running = true;
        let admitted = *self.admitted.get_or_insert_with(Instant::now);
        self.stats.queue_time = admitted - self.arrived;
    }

    /// Ends a pre-warm that has all its KV.
    pub fn finish_prewarm(&mut self) {
        self.stats.prefill_time = self.arrived.elapsed() - self.stats.queue_time;
        self.end_reason = Some(EndReason::Finished);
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
                handler.score(row.whole().map_err(Error::compute)?, self.images.spans.token_id(next));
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
