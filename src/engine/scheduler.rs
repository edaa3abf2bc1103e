//! Continuous batching. A step is: schedule, run, sample, draft, commit.
//!
//! Invariant: the tree learns of a token only in `commit`, after its logits have been checked and sampled. What a
//! failed step or a rejected draft wrote lies past the end of each path, in pages that nobody else reads. So nothing
//! rolls back.
//!
//! `tests/simulation.rs` checks every logit of random workloads against a model that hashes the pages it reads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use ruminate_kernels::ops::Logits;

use super::config::EngineConfig;
use super::draft::{Batch, Policy};
use super::drafting::{self, Kept};
use super::forward::Chunk;
use super::job::{Client, Cost, contained};
use super::metrics::{Metrics, count};
use super::pages::Pages;
use super::plan::{Plan, Work, turns};
use super::queue::Queue;
use super::recurrence;
use super::sequence::{Accepted, Outcome, Sample};
use crate::cache::Path;
use crate::{Error, Result};

/// Read from disk in one step by all sequences together, so that restores hold up a stream no more than a chunk does.
const RESTORE_BYTES: usize = 64 << 20;

pub struct Scheduler {
    pub queue: Queue,
    pub pages: Pages,
    pub restore_bytes: usize,
    prefill_chunk: usize,
    policy: Policy,
    metrics: Arc<Metrics>,
    ended: Vec<Ended>,
}

/// A reply that has left the engine. Its client has yet to be told.
pub struct Ended {
    pub client: Box<dyn Client>,
    pub outcome: Result<Cost>,
    /// For its pre-warm, which may evict the reply's own pages and no other conversation's.
    pub prewarm_path: Path,
}

/// What the model gave for a plan.
#[derive(Default)]
struct Computed {
    logits: Vec<Logits>,
    /// The tokens of the passes that succeeded. The model keeps a row of hidden state for each.
    tokens: usize,
    /// For each part of the plan, where its rows are.
    parts: Vec<Result<Part>>,
}

struct Part {
    logits: Range<usize>,
    first_hidden_row: usize,
}

impl Scheduler {
    pub fn new(pages: Pages, config: EngineConfig, metrics: Arc<Metrics>) -> Self {
        Self {
            queue: Queue::new(config),
            pages,
            restore_bytes: RESTORE_BYTES,
            prefill_chunk: config.prefill_chunk,
            policy: Policy::new(config.draft_tokens),
            metrics,
            ended: Vec::new(),
        }
    }

    /// Returns the replies that ended in this step.
    pub fn step(&mut self) -> Vec<Ended> {
        let plan = self.schedule();
        let started = Instant::now();
        let mut computed = self.run(&plan);
        let samples = self.sample(&plan, &mut computed);
        self.draft(&plan, &samples, &computed);
        self.commit(&plan, samples, started);
        std::mem::take(&mut self.ended)
    }

    /// Decides what to compute, and reserves the pages for it.
    fn schedule(&mut self) -> Plan {
        self.drop_abandoned();
        self.queue.admit(&mut self.pages);
        self.catch_up();
        let mut plan = Plan::new(&self.queue.sequences, &self.pages.tree, self.prefill_chunk);
        plan.work.retain(|work| self.queue.reserve(work.sequence, work.tokens.end, &mut self.pages));
        // Last, and from the pages that are left, as a draft must pre-empt nobody.
        for work in &mut plan.work {
            let sequence = &mut self.queue.sequences[work.sequence];
            let draft = std::mem::take(&mut sequence.draft);
            if sequence.is_decoding()
                && self.pages.tree.reserve(&mut sequence.path, work.tokens.end + draft.len())
            {
                work.draft = draft;
            }
        }
        recurrence::reserve(&mut plan.work, &self.queue.sequences, &mut self.pages);
        plan
    }

    /// One forward pass. If it fails, each part is run alone, so that only the one at fault fails.
    fn run(&mut self, plan: &Plan) -> Computed {
        let started = Instant::now();
        let mut computed = Computed::default();
        if self.forward(&plan.work, &mut computed).is_ok() {
            self.note_time(plan, started.elapsed());
            return computed;
        }
        for alone in plan.work.chunks(1) {
            if let Err(error) = self.forward(alone, &mut computed) {
                computed.parts.push(Err(error));
            }
        }
        computed
    }

    /// Each client chooses its next token, and one more for each drafted token that it agrees with.
    fn sample(&mut self, plan: &Plan, computed: &mut Computed) -> Vec<Sample> {
        let sample = |(work, part): (&Work, &Result<Part>)| match part {
            Ok(part) => {
                let logits = &mut computed.logits[part.logits.clone()];
                self.queue.sequences[work.sequence].sample(logits, &work.draft)
            }
            Err(error) => Sample::Failed(error.clone()),
        };
        plan.work.iter().zip(&computed.parts).map(sample).collect()
    }

    /// Guesses the tokens that the next step will check.
    fn draft(&mut self, plan: &Plan, samples: &[Sample], computed: &Computed) {
        let mut kept = Vec::new();
        for ((work, sample), part) in plan.work.iter().zip(samples).zip(&computed.parts) {
            let (Sample::Accepted(accepted), Ok(part)) = (sample, part) else { continue };
            let positions = work.tokens.start..work.tokens.end + accepted.kept;
            let pending = self.queue.sequences[work.sequence].tokens.len() - positions.end;
            kept.push(Kept {
                sequence: work.sequence,
                first_row: part.first_hidden_row,
                positions,
                decodes: accepted.generated > 0 && accepted.outcome.is_none() && pending == 1,
            });
        }
        drafting::draft(&kept, &mut self.queue.sequences, &mut self.pages, &mut self.policy);
    }

    /// Enters the accepted tokens in the tree, and retires the sequences that have ended.
    fn commit(&mut self, plan: &Plan, samples: Vec<Sample>, started: Instant) {
        for (work, sample) in plan.work.iter().zip(samples) {
            self.queue.sequences[work.sequence].outcome = match sample {
                Sample::Accepted(accepted) => {
                    self.accept(work, &accepted, started);
                    accepted.outcome
                }
                // The draft may be to blame, so the reply tries again without any.
                _ if !work.draft.is_empty() => {
                    self.queue.sequences[work.sequence].drafters.clear();
                    None
                }
                Sample::Failed(error) => Some(Outcome::Failed(error)),
                Sample::NotFinite => Some(self.quarantine(work)),
            };
            self.pages.tree.trim(&mut self.queue.sequences[work.sequence].path);
        }
        self.retire();
    }

    /// Only a step in which all decode tells what a draft costs.
    fn note_time(&mut self, plan: &Plan, time: Duration) {
        let decodes = |work: &Work| self.queue.sequences[work.sequence].is_decoding();
        if plan.work.is_empty() || !plan.work.iter().all(decodes) {
            return;
        }
        let context = plan.work.iter().map(|work| work.tokens.start).sum();
        let drafts: Vec<usize> =
            plan.work.iter().map(|work| work.draft.len()).filter(|&len| len > 0).collect();
        self.policy.prices.record_step(Batch { replies: plan.work.len(), context }, &drafts, time);
    }

    fn drop_abandoned(&mut self) {
        for sequence in &mut self.queue.sequences {
            if sequence.client.as_ref().is_some_and(|client| client.has_hung_up()) {
                sequence.outcome = Some(Outcome::Cancelled);
            }
        }
        self.retire();
    }

    /// Extends each running sequence over all that memory has, and over its share of what the disk has.
    fn catch_up(&mut self) {
        let sequences = &mut self.queue.sequences;
        let candidates = (0..sequences.len()).filter(|&index| sequences[index].is_prefilling()).collect();
        let mut budget = self.restore_bytes;
        for (index, most) in turns(sequences, candidates, budget) {
            let sequence = &mut sequences[index];
            let restored = recurrence::catch_up(sequence, &mut self.pages, most.min(budget));
            sequence.report();
            budget = budget.saturating_sub(restored.bytes);
            if !sequence.is_prewarm() {
                count(&self.metrics.disk_tokens, restored.tokens);
            }
        }
        // A restore gets its next page as a prefill would, so that those behind it cannot hold it up.
        for index in 0..self.queue.sequences.len() {
            let sequence = &self.queue.sequences[index];
            if sequence.is_restoring && sequence.pending() > 0 {
                self.queue.reserve(index, sequence.path.len() + 1, &mut self.pages);
            }
        }
    }

    /// Computes these parts together, and appends their rows to `computed`.
    fn forward(&mut self, batch: &[Work], computed: &mut Computed) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let chunk = |work: &Work| {
            let sequence = &self.queue.sequences[work.sequence];
            Chunk {
                tokens: [&sequence.tokens[work.tokens.clone()], &work.draft].concat(),
                start: work.tokens.start,
                pages: sequence.path.pages(),
                state: recurrence::slots(work, sequence),
                outputs: work.outputs + work.draft.len(),
                temperature: sequence.temperature(),
            }
        };
        let chunks: Vec<Chunk> = batch.iter().map(chunk).collect();
        let logits = contained(|| self.pages.model.forward(&chunks))?;
        let mut rows = 0..computed.logits.len();
        for chunk in &chunks {
            rows = rows.end..rows.end + chunk.outputs;
            computed.parts.push(Ok(Part { logits: rows.clone(), first_hidden_row: computed.tokens }));
            computed.tokens += chunk.tokens.len();
        }
        computed.logits.extend(logits);
        Ok(())
    }

    fn accept(&mut self, work: &Work, accepted: &Accepted, started: Instant) {
        let sequence = &mut self.queue.sequences[work.sequence];
        recurrence::commit(work, sequence, work.tokens.end + accepted.kept, &mut self.pages);
        let prefilled = sequence.prompt_len.min(work.tokens.end).saturating_sub(work.tokens.start);
        if sequence.is_prewarm() {
            count(&self.metrics.prewarm_tokens, prefilled);
            return;
        }
        count(&self.metrics.request_prefill_tokens, prefilled);
        count(&self.metrics.generated_tokens, accepted.generated);
        count(&self.metrics.draft_tokens, work.draft.len());
        count(&self.metrics.accepted_draft_tokens, accepted.matched);
        sequence.cost.prefilled += prefilled;
        sequence.cost.draft_tokens += work.draft.len();
        sequence.cost.accepted_draft_tokens += accepted.matched;
        sequence.report();
        if prefilled == 0 && work.tokens.len() == 1 {
            sequence.cost.decoded_tokens += 1 + accepted.kept;
            sequence.cost.decode_time += started.elapsed();
        }
    }

    /// After logits that are not finite, drops the pages that may be to blame.
    fn quarantine(&mut self, work: &Work) -> Outcome {
        let sequence = &mut self.queue.sequences[work.sequence];
        // Once a reply has begun, all that it has committed has given finite logits.
        if !sequence.has_generated() {
            recurrence::discard(sequence, &mut self.pages);
        }
        let hint = "the weights may be damaged; `ruminate doctor` checks the device";
        Outcome::Failed(Error::compute(format_args!("the model gave NaN or infinite logits; {hint}")))
    }

    fn retire(&mut self) {
        for sequence in &mut self.queue.sequences {
            if sequence.is_prewarm() && sequence.pending() == 0 {
                sequence.outcome = Some(Outcome::Finished);
            }
        }
        for mut sequence in self.queue.take_ended() {
            let reached = sequence.path.len().min(sequence.prompt_len);
            let leases = recurrence::release(&mut sequence, &mut self.pages);
            let Some(client) = sequence.client else { continue };
            let mut cost = sequence.cost;
            // After a pre-emption, part of the prompt may have been computed twice.
            cost.prefilled = cost.prefilled.min(sequence.prompt_len);
            count(&self.metrics.cached_tokens, reached.saturating_sub(cost.prefilled));
            let (counter, outcome) = match sequence.outcome {
                Some(Outcome::Failed(error)) => (&self.metrics.failed, Err(error)),
                Some(Outcome::Cancelled) => (&self.metrics.cancelled, Ok(cost)),
                _ => (&self.metrics.finished, Ok(cost)),
            };
            count(counter, 1);
            let prewarm_path = Path::sparing_others(sequence.path.root(), leases);
            self.ended.push(Ended { client, outcome, prewarm_path });
        }
    }

    /// Ends every sequence with [`Error::Stopped`].
    pub fn stop(&mut self) -> Vec<Ended> {
        for sequence in &mut self.queue.sequences {
            sequence.outcome = Some(Outcome::Failed(Error::Stopped));
        }
        self.retire();
        std::mem::take(&mut self.ended)
    }

    /// Updates the gauges. `closing` replies have ended, and may yet ask for a pre-warm.
    pub fn publish(&self, closing: usize) {
        let metrics = &self.metrics;
        metrics.preemptions.store(self.queue.preemptions, Relaxed);
        metrics.held_pages.store(self.pages.tree.held_pages() as u64, Relaxed);
        metrics.idle_pages.store(self.pages.tree.idle_pages() as u64, Relaxed);
        metrics.snapshots.store(self.pages.snapshots.kept() as u64, Relaxed);
        // Last, so that a reader who finds the engine idle has its final counts.
        metrics.pending_prewarms.store((self.queue.prewarms() + closing) as u64, Release);
        metrics.running.store(self.queue.running_replies() as u64, Release);
    }

    /// Panics if a page or a slot has leaked, or holds other tokens than its sequence's.
    #[cfg(any(test, debug_assertions))]
    pub fn audit(&self) {
        let sequences = self.queue.sequences.iter();
        self.pages.tree.audit(sequences.map(|sequence| (&sequence.path, &sequence.tokens[..])));
        let states = self.queue.sequences.iter().filter(|sequence| sequence.state.is_some());
        assert_eq!(self.pages.snapshots.holds(), states.count(), "only sequences hold slots");
    }
}
