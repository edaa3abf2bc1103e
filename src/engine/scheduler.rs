//! Continuous batching: admit, plan a step, run it, commit.
//!
//! Invariant: the oldest running sequence always gets its pages, if need be by pre-empting all the others,
//! and any one sequence fits in the cache. So work is always finishing, and nothing can deadlock.

use std::collections::{HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed, Ordering::Release};
use std::time::{Duration, Instant};

use ruminate_kernels::{PAGE_TOKENS, Step};
use ruminate_models::Model;

use super::pages::Pages;
use super::sequence::Sequence;
use super::{Command, EngineConfig, Metrics, Prewarm};
use crate::cache::Path;
use crate::{Error, Result};

/// The longest that a request waits for background work.
const PREWARM_CHUNK: usize = 64;
const MAX_PREWARMS: usize = 64;
/// Rows of logits that one sequence gets in a step, when it scores its prompt.
const SCORING_CHUNK: usize = 64;
const DISK_POLL: Duration = Duration::from_millis(5);

struct Background {
    render: Option<Prewarm>,
    tokens: Vec<u32>,
    path: Path,
}

pub struct Scheduler {
    model: Model,
    pages: Pages,
    config: EngineConfig,
    metrics: Arc<Metrics>,
    waiting: VecDeque<Sequence>,
    /// Oldest first.
    running: Vec<Sequence>,
    prewarms: VecDeque<Background>,
}

fn count(counter: &AtomicU64, amount: usize) {
    counter.fetch_add(amount as u64, Relaxed);
}

/// Turns a panic into the failure of one request.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::compute("an internal error; please report the server's log")))
}

impl Scheduler {
    pub fn new(model: Model, pages: Pages, config: EngineConfig, metrics: Arc<Metrics>) -> Self {
        Self {
            model,
            pages,
            config,
            metrics,
            waiting: VecDeque::new(),
            running: Vec::new(),
            prewarms: VecDeque::new(),
        }
    }

    pub fn run(mut self, inbox: &flume::Receiver<Command>, pulse: &super::Pulse) {
        let mut idle_watchers = Vec::new();
        'serving: loop {
            self.pages.save_some();
            self.publish();
            let first = match self.running.len() + self.waiting.len() + self.prewarms.len() {
                0 if self.pages.has_unsaved() => inbox.recv_timeout(DISK_POLL).ok(),
                0 => {
                    idle_watchers.clear();
                    Some(inbox.recv().unwrap_or(Command::Stop))
                }
                _ => None,
            };
            for command in first.into_iter().chain(inbox.drain()) {
                match command {
                    Command::Run(job) => self.waiting.push_back(Sequence::new(job)),
                    Command::AwaitIdle(watcher) => idle_watchers.push(watcher),
                    Command::Stop => break 'serving,
                }
            }
            self.drop_abandoned();
            if self.running.is_empty() && self.waiting.is_empty() {
                pulse.watch(|| self.prewarm());
            } else {
                self.pause_prewarm();
                self.admit();
                let chunks = self.plan();
                pulse.watch(|| self.step(&chunks));
            }
        }
        self.pause_prewarm();
        for sequence in std::mem::take(&mut self.running).into_iter().chain(std::mem::take(&mut self.waiting))
        {
            self.retire(sequence, Err(Error::Stopped));
        }
        self.pages.save_all();
    }

    fn drop_abandoned(&mut self) {
        let mut abandoned: Vec<_> =
            self.running.extract_if(.., |sequence| sequence.client.has_hung_up()).collect();
        while let Some(index) = self.waiting.iter().position(|sequence| sequence.client.has_hung_up()) {
            abandoned.extend(self.waiting.remove(index));
        }
        abandoned.into_iter().for_each(|sequence| self.retire(sequence, Ok(())));
    }

    /// In order of arrival, while whole prompts fit beside a page of growth for each running sequence.
    fn admit(&mut self) {
        while let Some(next) = self.waiting.front().filter(|_| self.running.len() < self.config.max_running) {
            let owed = |sequence: &Sequence| {
                sequence.tokens.len().div_ceil(PAGE_TOKENS) + 1 - sequence.path.pages().len()
            };
            let needed = self.running.iter().map(owed).sum::<usize>()
                + self.pages.tree.demand(&next.path.root(), &next.tokens);
            if needed > self.pages.tree.available_pages() && !self.running.is_empty() {
                break;
            }
            self.running.extend(self.waiting.pop_front().map(|mut sequence| {
                let admitted = *sequence.admitted.get_or_insert_with(Instant::now);
                sequence.cost.queue_time = admitted - sequence.arrived;
                sequence
            }));
        }
    }

    /// How many tokens each running sequence computes in this step. Their pages are reserved.
    fn plan(&mut self) -> Vec<usize> {
        let wishes = self.wishes_after_catching_up();
        let mut chunks = self.share_out(&wishes);
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            let len = sequence.path.len() + chunks[index];
            if self.pages.tree.reserve(&mut sequence.path, len) {
                index += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                assert!(!self.running.is_empty(), "one sequence alone fits in the cache");
                self.pages.release(&mut youngest.path);
                self.waiting.push_front(youngest);
                count(&self.metrics.preemptions, 1);
            }
        }
        chunks.truncate(self.running.len());
        chunks
    }

    /// Takes from the cache all that it has. Returns how many tokens each sequence could compute now.
    fn wishes_after_catching_up(&mut self) -> Vec<usize> {
        let mut claimed = HashSet::new();
        let wish = |sequence: &mut Sequence| {
            let progress = self.pages.catch_up(&mut sequence.path, &sequence.tokens[..sequence.wanted_from]);
            count(&self.metrics.disk_tokens, progress.disk_tokens);
            // Of those at the same point of the same text, the oldest computes it and the others reuse that.
            let len = sequence.path.len();
            let is_first = claimed.insert((
                self.pages.tree.hash_at(&sequence.path, len.div_ceil(PAGE_TOKENS)),
                sequence.tokens[len],
            ));
            match sequence.pending() {
                _ if progress.interrupted || !is_first && len < sequence.wanted_from => 0,
                pending if sequence.is_scoring() => pending.min(SCORING_CHUNK),
                pending => pending,
            }
        };
        self.running.iter_mut().map(wish).collect()
    }

    /// Every decode runs. Of the prefill budget, the oldest gets half and the shortest get the rest first.
    fn share_out(&self, wishes: &[usize]) -> Vec<usize> {
        let mut chunks: Vec<usize> = wishes.iter().map(|&wish| usize::from(wish == 1)).collect();
        let mut budget = self.config.prefill_chunk.div_ceil(if chunks.contains(&1) { 4 } else { 1 });
        let mut prefills: Vec<usize> = (0..wishes.len()).filter(|&index| wishes[index] > 1).collect();
        if let Some(&oldest) = prefills.first() {
            chunks[oldest] = wishes[oldest].min(budget.div_ceil(2));
            budget -= chunks[oldest];
        }
        prefills.sort_by_key(|&index| wishes[index]);
        for index in prefills {
            let more = budget.min(wishes[index] - chunks[index]);
            chunks[index] += more;
            budget -= more;
        }
        chunks
    }

    fn step(&mut self, chunks: &[usize]) {
        let batch: Vec<(usize, usize)> =
            chunks.iter().copied().enumerate().filter(|&(_, chunk)| chunk > 0).collect();
        let mut ended = match self.forward(&batch) {
            Ok(ended) => ended,
            // Alone, only the one at fault fails.
            Err(_) => batch
                .iter()
                .flat_map(|&one| self.forward(&[one]).unwrap_or_else(|error| vec![(one.0, Err(error))]))
                .collect(),
        };
        while let Some((index, result)) = ended.pop() {
            let sequence = self.running.remove(index);
            self.retire(sequence, result);
        }
    }

    /// Runs these (sequence, tokens) pairs together. Returns the sequences that ended, in order.
    fn forward(&mut self, batch: &[(usize, usize)]) -> Result<Vec<(usize, Result<()>)>> {
        let (mut step, mut ended, started) = (Step::default(), Vec::new(), Instant::now());
        let outputs = |sequence: &Sequence, chunk: usize| {
            (sequence.path.len() + chunk).saturating_sub(sequence.wanted_from)
        };
        for &(index, chunk) in batch {
            let (sequence, start) = (&self.running[index], self.running[index].path.len());
            step.push(
                &sequence.tokens[start..start + chunk],
                start,
                sequence.path.pages(),
                outputs(sequence, chunk),
            );
        }
        let (mut logits, vocab_size) =
            (if batch.is_empty() { Vec::new() } else { self.compute(&step)? }, self.model.vocab_size());
        let mut logits = &mut logits[..];
        for &(index, chunk) in batch {
            let sequence = &mut self.running[index];
            let rows =
                logits.split_off_mut(..outputs(sequence, chunk) * vocab_size).expect("a row for each output");
            let (start, known) = (sequence.path.len(), sequence.tokens.len());
            self.pages.commit(&mut sequence.path, &sequence.tokens[..start + chunk]);
            let prefilled = sequence.prompt_len.saturating_sub(start).min(chunk);
            sequence.cost.prefilled += prefilled;
            count(&self.metrics.request_prefill_tokens, prefilled);
            match contained(|| sequence.take_logits(rows, vocab_size)) {
                Ok(true) => {}
                result => ended.push((index, result.map(drop))),
            }
            count(&self.metrics.generated_tokens, sequence.tokens.len() - known);
            if (chunk, prefilled) == (1, 0) {
                sequence.cost.decode_steps += 1;
                sequence.cost.decode_time += started.elapsed();
            }
        }
        Ok(ended)
    }

    fn compute(&mut self, step: &Step) -> Result<Vec<f32>> {
        contained(|| self.model.forward(step, &mut self.pages.kv).map_err(Error::compute))
    }

    fn retire(&mut self, mut sequence: Sequence, result: Result<()>) {
        let Sequence { path, cost, prompt_len, .. } = &mut sequence;
        cost.prefilled = cost.prefilled.min(*prompt_len);
        count(&self.metrics.cached_tokens, path.len().min(*prompt_len).saturating_sub(cost.prefilled));
        if let Err(error @ Error::Compute(_)) = &result {
            tracing::error!("a request failed: {error}");
            self.pages.discard(path);
        }
        let path = Path::sparing_others(path.root(), self.pages.release(path));
        let outcome = match &result {
            Ok(()) if sequence.client.has_hung_up() => &self.metrics.cancelled,
            Ok(()) => &self.metrics.finished,
            Err(_) => &self.metrics.failed,
        };
        count(outcome, 1);
        self.metrics.open.fetch_sub(1, Relaxed);
        // It counts as running until its pre-warm is queued, so that the engine never looks idle between.
        self.publish_pages();
        if let Ok(Some(render)) = contained(|| Ok(sequence.client.finish(result.map(|()| sequence.cost)))) {
            self.prewarms.push_back(Background { render: Some(render), tokens: Vec::new(), path });
            if self.prewarms.len() > MAX_PREWARMS {
                self.end_prewarm();
            }
        }
    }

    /// One small chunk of the oldest pre-warm.
    fn prewarm(&mut self) {
        let Some(Background { render, tokens, path }) = self.prewarms.front_mut() else { return };
        if let Some(render) = render.take() {
            *tokens = contained(|| Ok(render())).ok().flatten().unwrap_or_default();
            return;
        }
        if self.pages.catch_up(path, tokens).interrupted {
            return;
        }
        let (start, end, mut step) =
            (path.len(), tokens.len().min(path.len() + PREWARM_CHUNK), Step::default());
        if start == end || !self.pages.tree.reserve(path, end) {
            return self.end_prewarm();
        }
        step.push(&tokens[start..end], start, path.pages(), 0);
        if self.compute(&step).is_err() {
            return self.end_prewarm();
        }
        let Background { tokens, path, .. } = &mut self.prewarms[0];
        self.pages.commit(path, &tokens[..end]);
        count(&self.metrics.prewarm_tokens, end - start);
    }

    /// Lets go of its pages, which it finds again in the tree.
    fn pause_prewarm(&mut self) {
        if let Some(background) = self.prewarms.front_mut() {
            self.pages.release(&mut background.path);
        }
    }

    fn end_prewarm(&mut self) {
        self.pause_prewarm();
        self.prewarms.pop_front();
    }

    fn publish(&self) {
        self.publish_pages();
        self.metrics.pending_prewarms.store(self.prewarms.len() as u64, Release);
        self.metrics.running.store(self.running.len() as u64, Release);
    }

    fn publish_pages(&self) {
        self.metrics.held_pages.store(self.pages.tree.held_pages() as u64, Relaxed);
        self.metrics.idle_pages.store(self.pages.tree.idle_pages() as u64, Relaxed);
    }
}
