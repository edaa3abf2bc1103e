//! Continuous batching. A step is: schedule, run, sample, draft, commit.
//!
//! Invariant: the tree learns of a token only in `commit`, after its logits have been checked and sampled. What a
//! failed step or a rejected draft wrote lies past the end of each path, in pages that nobody else reads. So nothing
//! rolls back.
//!
//! `engine/tests/simulation.rs` checks every logit of random workloads against a model that hashes the pages it reads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use ruminate_kernels::ops::Logits;

use super::background::{BackgroundShare, Demand, Lane};
use super::budget::{fair_shares, prewarm_batch, reply_batch};
use super::queue::Queue;
use super::unrendered::{EndedReply, Unrendered};
use crate::engine::batch::BatchEntry;
use crate::engine::config::EngineConfig;
use crate::engine::draft::{self, AcceptedRange, DecodeLoad, DraftPolicy};
use crate::engine::forward::Chunk;
use crate::engine::job::catch_panic;
use crate::engine::memory::{CacheManager, recurrent};
use crate::engine::metrics::{EngineMetrics, count};
use crate::engine::sequence::{EndReason, SampleResult, SampledTokens, Sequence};
use crate::{Error, Result};

/// The bytes that all sequences together read from disk in one step, so that restores stall a reply no longer than a
/// prefill chunk does.
const RESTORE_BYTES: usize = 64 << 20;

pub struct Scheduler {
    pub queue: Queue,
    pub cache: CacheManager,
    pub restore_bytes: usize,
    pub background: BackgroundShare,
    pub unrendered: Unrendered,
    pub(super) prefill_chunk: usize,
    /// How long the model took in the last step.
    pub(super) model_time: Duration,
    policy: DraftPolicy,
    pub(super) metrics: Arc<EngineMetrics>,
    pub(super) ended: Vec<EndedReply>,
}

/// What the model gave for a batch.
#[derive(Default)]
struct BatchOutput {
    logits: Vec<Logits>,
    /// The tokens of the passes that succeeded. The model keeps a row of hidden state for each.
    tokens: usize,
    /// For each entry of the batch, where its rows are.
    entries: Vec<Result<EntryRows>>,
}

struct EntryRows {
    logits: Range<usize>,
    first_hidden_row: usize,
}

impl Scheduler {
    pub fn new(cache: CacheManager, config: EngineConfig, metrics: Arc<EngineMetrics>) -> Self {
        Self {
            queue: Queue::new(config),
            cache,
            restore_bytes: RESTORE_BYTES,
            background: BackgroundShare::new(config.prefill_chunk),
            unrendered: Unrendered::default(),
            prefill_chunk: config.prefill_chunk,
            model_time: Duration::ZERO,
            policy: DraftPolicy::new(config.draft_tokens),
            metrics,
            ended: Vec::new(),
        }
    }

    /// Returns the replies that ended in this step.
    pub fn step(&mut self) -> Vec<EndedReply> {
        self.drop_cancelled();
        self.queue.admit(&mut self.cache);
        let demand = Demand::of(&self.queue.sequences);
        let lane = self.background.choose(demand);
        let chosen = Instant::now();

        let batch = self.schedule(demand, lane);
        let started = Instant::now();
        let mut output = self.run(&batch);
        self.model_time = started.elapsed();
        let samples = self.sample(&batch, &mut output);
        self.draft(&batch, &samples, &output);
        self.commit(&batch, samples, started);

        self.background.record(demand, lane, output.tokens, chosen.elapsed());
        self.take_ended()
    }

    /// Decides what to compute, and reserves the pages for it.
    fn schedule(&mut self, demand: Demand, lane: Lane) -> Vec<BatchEntry> {
        self.reuse_prefixes(lane);
        self.prepare_images(lane);
        let sequences = &self.queue.sequences;
        // A pre-warm that a client waits for has an idle engine as any request would.
        let is_own_engine = !demand.is_decoding && sequences.first().is_some_and(Sequence::is_requested);
        let mut batch = match lane {
            Lane::Replies => reply_batch(sequences, &self.cache.tree, self.prefill_chunk),
            Lane::Prewarm if is_own_engine => prewarm_batch(sequences, self.prefill_chunk),
            Lane::Prewarm => prewarm_batch(sequences, self.background.chunk),
        };
        batch.retain(|entry| self.queue.reserve(entry.sequence, entry.tokens.end, &mut self.cache));
        // Drafts come last, and get only the pages that are left, as a draft must pre-empt nobody.
        for entry in &mut batch {
            let sequence = &mut self.queue.sequences[entry.sequence];
            let draft = std::mem::take(&mut sequence.draft);
            if sequence.is_decoding()
                && self.cache.tree.reserve(&mut sequence.path, entry.tokens.end + draft.len())
            {
                entry.draft = draft;
            }
        }
        recurrent::reserve(&mut batch, &self.queue.sequences, &mut self.cache);
        batch
    }

    /// One forward pass. If it fails, each entry is run alone, so that only the one at fault fails.
    fn run(&mut self, batch: &[BatchEntry]) -> BatchOutput {
        let started = Instant::now();
        let mut output = BatchOutput::default();
        if self.forward(batch, &mut output).is_ok() {
            self.record_time(batch, started.elapsed());
            return output;
        }
        for alone in batch.chunks(1) {
            if let Err(error) = self.forward(alone, &mut output) {
                output.entries.push(Err(error));
            }
        }
        output
    }

    /// Each handler chooses its next token, and one more for each drafted token that it agrees with.
    fn sample(&mut self, batch: &[BatchEntry], output: &mut BatchOutput) -> Vec<SampleResult> {
        let sample = |(entry, rows): (&BatchEntry, &Result<EntryRows>)| match rows {
            Ok(rows) => {
                let logits = &mut output.logits[rows.logits.clone()];
                self.queue.sequences[entry.sequence].sample(logits, &entry.draft)
            }
            Err(error) => SampleResult::Failed(error.clone()),
        };
        batch.iter().zip(&output.entries).map(sample).collect()
    }

    /// Guesses the tokens that the next step will check.
    fn draft(&mut self, batch: &[BatchEntry], samples: &[SampleResult], output: &BatchOutput) {
        let mut ranges = Vec::new();
        for ((entry, sample), rows) in batch.iter().zip(samples).zip(&output.entries) {
            let (SampleResult::Accepted(sampled), Ok(rows)) = (sample, rows) else { continue };
            let positions = entry.tokens.start..entry.tokens.end + sampled.kept_drafts;
            let pending = self.queue.sequences[entry.sequence].tokens.len() - positions.end;
            ranges.push(AcceptedRange {
                sequence: entry.sequence,
                first_hidden_row: rows.first_hidden_row,
                positions,
                decodes: sampled.generated > 0 && sampled.end_reason.is_none() && pending == 1,
            });
        }
        draft::propose(&ranges, &mut self.queue.sequences, &mut self.cache, &mut self.policy);
    }

    /// Enters the accepted tokens in the tree, and retires the sequences that have ended.
    fn commit(&mut self, batch: &[BatchEntry], samples: Vec<SampleResult>, started: Instant) {
        for (entry, sample) in batch.iter().zip(samples) {
            self.queue.sequences[entry.sequence].end_reason = match sample {
                SampleResult::Accepted(sampled) => {
                    self.accept(entry, &sampled, started);
                    sampled.end_reason
                }
                // The draft may be to blame, so the reply tries again without any.
                _ if !entry.draft.is_empty() => {
                    self.queue.sequences[entry.sequence].drafters.clear();
                    None
                }
                SampleResult::Failed(error) => Some(EndReason::Failed(error)),
                SampleResult::NotFinite => Some(self.discard_suspect_pages(entry)),
            };
            self.cache.tree.trim(&mut self.queue.sequences[entry.sequence].path);
        }
        self.retire();
    }

    /// Only a step in which every sequence decodes tells what a draft costs.
    fn record_time(&mut self, batch: &[BatchEntry], time: Duration) {
        let decodes = |entry: &BatchEntry| self.queue.sequences[entry.sequence].is_decoding();
        if batch.is_empty() || !batch.iter().all(decodes) {
            return;
        }
        let context = batch.iter().map(|entry| entry.tokens.start).sum();
        let drafts: Vec<usize> = batch.iter().map(|entry| entry.draft.len()).filter(|&len| len > 0).collect();
        self.policy.cost_model.record_step(DecodeLoad { replies: batch.len(), context }, &drafts, time);
    }

    /// Extends each running sequence over all that memory has, and over its share of what the disk has.
    fn reuse_prefixes(&mut self, lane: Lane) {
        let sequences = &mut self.queue.sequences;
        let is_served = |sequence: &Sequence| {
            sequence.is_prefilling() && sequence.is_prewarm() == (lane == Lane::Prewarm)
        };
        let candidates = (0..sequences.len()).filter(|&index| is_served(&sequences[index])).collect();
        let mut budget = self.restore_bytes;
        for (index, most) in fair_shares(sequences, candidates, budget) {
            let sequence = &mut sequences[index];
            let restored = recurrent::reuse_prefix(sequence, &mut self.cache, most.min(budget));
            sequence.report_progress();
            budget = budget.saturating_sub(restored.bytes);
            if sequence.is_requested() {
                count(&self.metrics.disk_tokens, restored.tokens);
            }
        }
        // A restore gets its next page as a prefill would, so that those behind it cannot hold it up.
        for index in 0..self.queue.sequences.len() {
            let sequence = &self.queue.sequences[index];
            if sequence.is_restoring && is_served(sequence) {
                self.queue.reserve(index, sequence.path.len() + 1, &mut self.cache);
            }
        }
    }

    /// Computes these entries together, and appends their rows to `output`.
    fn forward(&mut self, batch: &[BatchEntry], output: &mut BatchOutput) -> Result<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let chunk = |entry: &BatchEntry| {
            let sequence = &self.queue.sequences[entry.sequence];
            let spans = &sequence.images.spans;
            let tokens = sequence.tokens[entry.tokens.clone()].iter().chain(&entry.draft);
            Chunk {
                tokens: tokens.map(|&token| spans.token_id(token)).collect(),
                coordinates: spans.coordinates(entry.tokens.start..entry.tokens.end + entry.draft.len()),
                features: sequence.images.rows_for(entry.tokens.clone()),
                start: entry.tokens.start,
                pages: sequence.path.pages(),
                state: recurrent::slots(entry, sequence),
                outputs: entry.outputs + entry.draft.len(),
                temperature: sequence.temperature(),
            }
        };
        let chunks: Vec<Chunk> = batch.iter().map(chunk).collect();
        let logits = catch_panic(|| self.cache.model.forward(&chunks))?;
        let mut rows = 0..output.logits.len();
        for chunk in &chunks {
            rows = rows.end..rows.end + chunk.outputs;
            output.entries.push(Ok(EntryRows { logits: rows.clone(), first_hidden_row: output.tokens }));
            output.tokens += chunk.tokens.len();
        }
        output.logits.extend(logits);
        Ok(())
    }

    fn accept(&mut self, entry: &BatchEntry, sampled: &SampledTokens, started: Instant) {
        let sequence = &mut self.queue.sequences[entry.sequence];
        recurrent::commit(entry, sequence, entry.tokens.end + sampled.kept_drafts, &mut self.cache);
        sequence.images.keep_for(entry.tokens.end..entry.tokens.end.saturating_add(self.prefill_chunk));
        let prefilled = sequence.prompt_len.min(entry.tokens.end).saturating_sub(entry.tokens.start);
        sequence.stats.prefilled += prefilled;
        sequence.report_progress();
        if sequence.is_prewarm() {
            count(&self.metrics.prewarm_tokens, prefilled);
            return;
        }
        count(&self.metrics.request_prefill_tokens, prefilled);
        count(&self.metrics.generated_tokens, sampled.generated);
        count(&self.metrics.draft_tokens, entry.draft.len());
        count(&self.metrics.accepted_draft_tokens, sampled.matched_drafts);
        sequence.stats.draft_tokens += entry.draft.len();
        sequence.stats.accepted_draft_tokens += sampled.matched_drafts;
        if prefilled == 0 && entry.tokens.len() == 1 {
            sequence.stats.decoded_tokens += 1 + sampled.kept_drafts;
            sequence.stats.decode_time += started.elapsed();
        }
    }

    /// After logits that are not finite, drops the pages that may be to blame.
    fn discard_suspect_pages(&mut self, entry: &BatchEntry) -> EndReason {
        let sequence = &mut self.queue.sequences[entry.sequence];
        // Once a reply has begun, all that it has committed has given finite logits.
        if !sequence.has_generated() {
            recurrent::discard(sequence, &mut self.cache);
        }
        let hint = "the weights may be damaged; `ruminate doctor` checks the device";
        EndReason::Failed(Error::compute(format_args!("the model gave NaN or infinite logits; {hint}")))
    }

    pub fn publish_gauges(&self) {
        let metrics = &self.metrics;
        metrics.preemptions.store(self.queue.preemptions, Relaxed);
        metrics.held_pages.store(self.cache.tree.held_pages() as u64, Relaxed);
        metrics.idle_pages.store(self.cache.tree.idle_pages() as u64, Relaxed);
        metrics.snapshots.store(self.cache.snapshots.retained_count() as u64, Relaxed);
        // These two come last, so that a reader who finds the engine idle has its final counts.
        metrics.pending_prewarms.store((self.queue.prewarms() + self.unrendered.len()) as u64, Release);
        metrics.running.store(self.queue.running_replies() as u64, Release);
    }

    /// Panics if a page or a slot has leaked, or holds other tokens than its sequence's.
    #[cfg(any(test, debug_assertions))]
    pub fn audit(&self) {
        let sequences = self.queue.sequences.iter();
        self.cache.tree.audit(sequences.map(|sequence| (&sequence.path, &sequence.tokens[..])));
        let states = self.queue.sequences.iter().filter(|sequence| sequence.state.is_some());
        assert_eq!(self.cache.snapshots.handle_count(), states.count(), "only sequences hold slots");
    }
}
