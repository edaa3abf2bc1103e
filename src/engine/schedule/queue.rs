//! Decides which sequences run.
//!
//! All sequences stand in one order: the first reply of each request by age, then the second of each, and so on,
//! and last the pre-warms. A sequence starts when it fits beside those ahead of it, and takes pages from those
//! behind it when it must. So one that does not fit yet holds up nobody, and is not held up by those that pass it.
//!
//! Invariant: any one sequence fits in the cache, so the first that runs always gets its pages. Only older requests
//! are ever ahead of a request's first reply. So work is always finishing, and nobody starves.

use std::collections::HashMap;
use std::time::Instant;

use ruminate_kernels::PAGE_TOKENS;

use crate::cache::{PageId, Reuse};
use crate::engine::config::EngineConfig;
use crate::engine::job::Job;
use crate::engine::memory::{CacheManager, recurrent};
use crate::engine::sequence::{EndReason, Sequence};

/// Past this many pre-warms that no client has asked for, the oldest is dropped.
pub const MAX_PREWARMS: usize = 64;

pub struct Queue {
    /// In the order above. Only `push` and `take_ended` move a sequence.
    pub sequences: Vec<Sequence>,
    /// How often a reply has had to give up its pages.
    pub preemptions: u64,
    config: EngineConfig,
    arrivals: u64,
    /// Whether admission has nothing to do until a sequence comes, goes or is pre-empted.
    is_admission_done: bool,
}

/// Where a waiting sequence could run.
enum Vacancy {
    Free,
    /// The sequence with this index is pre-empted.
    InPlaceOf(usize),
}

impl Queue {
    pub fn new(config: EngineConfig) -> Self {
        Self { sequences: Vec::new(), preemptions: 0, config, arrivals: 0, is_admission_done: false }
    }

    pub fn running_replies(&self) -> usize {
        self.sequences.iter().filter(|sequence| sequence.is_running && !sequence.is_prewarm()).count()
    }

    pub fn prewarms(&self) -> usize {
        self.sequences.iter().filter(|sequence| sequence.is_prewarm()).count()
    }

    pub fn push_request(&mut self, jobs: Vec<Job>, arrived: Instant) {
        self.arrivals += 1;
        for (rank, job) in jobs.into_iter().enumerate() {
            self.end_overtaken_prewarms(&job);
            self.push(Sequence::requested(rank, job, arrived));
        }
    }

    /// A conversation's next request computes what it needs of its pre-warm, and must not be slowed by the rest.
    fn end_overtaken_prewarms(&mut self, job: &Job) {
        for prewarm in self.sequences.iter_mut().filter(|sequence| sequence.is_overtaken_by(&job.follows)) {
            prewarm.end_reason = Some(EndReason::Cancelled);
            // After a retry or a change of mode, the reply's own tokens are still needed.
            prewarm
                .replaces
                .take_if(|branch| job.prompt.get(..=branch.from) != prewarm.tokens.get(..=branch.from));
        }
    }

    pub fn push_prewarm(&mut self, prewarm: Sequence) {
        self.arrivals += 1;
        self.push(prewarm);
        let unrequested = self.sequences.iter_mut().rev().filter(|sequence| !sequence.is_requested());
        for surplus in unrequested.skip(MAX_PREWARMS) {
            surplus.end_reason = Some(EndReason::Cancelled);
        }
    }

    fn push(&mut self, mut sequence: Sequence) {
        sequence.request = self.arrivals;
        let index = self.sequences.partition_point(|other| other.rank <= sequence.rank);
        self.sequences.insert(index, sequence);
        self.is_admission_done = false;
    }

    /// Removes the sequences that have ended. The other replies of their requests move up.
    pub fn take_ended(&mut self) -> Vec<Sequence> {
        let ended: Vec<_> = self.sequences.extract_if(.., |sequence| sequence.end_reason.is_some()).collect();
        if ended.is_empty() {
            return ended;
        }
        let mut replies_seen: HashMap<u64, usize> = HashMap::new();
        for reply in self.sequences.iter_mut().filter(|sequence| !sequence.is_prewarm()) {
            let seen = replies_seen.entry(reply.request).or_default();
            reply.rank = *seen;
            *seen += 1;
        }
        self.sequences.sort_by_key(|sequence| (sequence.rank, sequence.request));
        self.is_admission_done = false;
        ended
    }

    /// Starts each waiting reply that has a vacancy and room for its pages, and the first pre-warm.
    pub fn admit(&mut self, cache: &mut CacheManager) {
        if self.is_admission_done {
            return;
        }
        let replies = self.sequences.partition_point(|sequence| !sequence.is_prewarm());
        let mut running: Vec<usize> =
            (0..replies).filter(|&index| self.sequences[index].is_running).collect();
        if running.len() < replies {
            let mut budget = PageBudget::new(cache.tree.capacity());
            for index in 0..replies {
                if !self.sequences[index].is_running {
                    self.try_start(index, &mut running, &budget, cache);
                }
                let sequence = &self.sequences[index];
                if sequence.is_running {
                    budget.set_aside(sequence, self.is_long(sequence.pending()));
                }
            }
        }
        if let Some(prewarm) = self.sequences.get_mut(replies) {
            prewarm.start();
        }
        // A prefill makes room as it goes, for those that share its pages and those that wait for its place.
        self.is_admission_done = !self.sequences[..replies].iter().any(Sequence::is_prefilling);
    }

    fn try_start(
        &mut self,
        index: usize,
        running: &mut Vec<usize>,
        budget: &PageBudget,
        cache: &mut CacheManager,
    ) {
        let sequence = &self.sequences[index];
        // A reply with no vacancy even as a short prefill has none at all, so a full queue need not walk the tree.
        if self.vacancy_for(sequence, false, running).is_none() {
            return;
        }
        let reusable = &sequence.tokens[..recurrent::reusable_tokens(sequence, cache)];
        let cached = cache.tree.prefix_pages(&sequence.path.root(), reusable);
        let is_long = self.is_long(sequence.tokens.len() - cached.len() * PAGE_TOKENS);
        let Some(vacancy) = self.vacancy_for(sequence, is_long, running) else { return };
        if !budget.fits(sequence, &cached, is_long) {
            return;
        }
        if let Vacancy::InPlaceOf(victim) = vacancy {
            running.retain(|&other| other != victim);
            self.preempt(victim, cache);
        }
        running.push(index);
        let sequence = &mut self.sequences[index];
        sequence.start();
        recurrent::reuse_prefix(sequence, cache, 0);
    }

    /// Long prefills get half of the running places at most. A place is taken only from a request that has more.
    fn vacancy_for(&self, sequence: &Sequence, is_long: bool, running: &[usize]) -> Option<Vacancy> {
        let all = running.iter().copied();
        let long = all.clone().filter(|&other| self.is_long(self.sequences[other].pending()));
        let last_rival = if is_long && long.clone().count() >= self.config.most_running().div_ceil(2) {
            long.max()?
        } else if running.len() >= self.config.most_running() {
            all.max()?
        } else {
            return Some(Vacancy::Free);
        };
        (self.sequences[last_rival].rank > sequence.rank).then_some(Vacancy::InPlaceOf(last_rival))
    }

    /// Whether this many tokens are more than one step's prefill.
    fn is_long(&self, pending: usize) -> bool {
        pending > self.config.prefill_chunk.max(PAGE_TOKENS)
    }

    /// Gives a sequence pages for `len` tokens, pre-empting from the back of the order, and last of all itself.
    pub fn reserve(&mut self, index: usize, len: usize, cache: &mut CacheManager) -> bool {
        while self.sequences[index].is_running {
            let sequence = &mut self.sequences[index];
            if cache.tree.reserve(&mut sequence.path, len) {
                return true;
            }
            if let Some(branch) = sequence.replaces.take() {
                cache.abandon(sequence.path.root(), &branch);
                continue;
            }
            let last = self.sequences.iter().rposition(|sequence| sequence.is_running).unwrap_or(index);
            self.preempt(last, cache);
        }
        false
    }

    /// The sequence's pages stay in the tree, so it resumes from whatever is left of them. A pre-warm that no client
    /// waits for is given up.
    fn preempt(&mut self, index: usize, cache: &mut CacheManager) {
        let sequence = &mut self.sequences[index];
        sequence.is_running = false;
        if sequence.is_requested() {
            recurrent::release(sequence, Reuse::Proven, cache);
        } else {
            recurrent::release(sequence, sequence.reuse(), cache);
            sequence.end_reason = Some(EndReason::Cancelled);
        }
        self.preemptions += u64::from(!sequence.is_prewarm());
        self.is_admission_done = false;
    }
}

/// The pages that are left by the running sequences ahead.
struct PageBudget {
    /// Whether each page has been counted.
    is_held: Vec<bool>,
    left: usize,
    /// The pages that long prefills will need later on. A short sequence may borrow them.
    reserved_for_long: usize,
}

impl PageBudget {
    fn new(capacity: usize) -> Self {
        Self { is_held: vec![false; capacity], left: capacity, reserved_for_long: 0 }
    }

    /// Counts a sequence's pages, those that its pending tokens need, and one to grow into.
    fn set_aside(&mut self, sequence: &Sequence, is_long: bool) {
        let mut taken = 1;
        for &page in sequence.path.pages() {
            let was_held = std::mem::replace(&mut self.is_held[page as usize], true);
            taken += usize::from(!was_held);
        }
        let owed = sequence.tokens.len().div_ceil(PAGE_TOKENS) - sequence.path.pages().len();
        if is_long {
            self.reserved_for_long += owed;
        } else {
            taken += owed;
        }
        self.left = self.left.saturating_sub(taken);
    }

    fn fits(&self, sequence: &Sequence, cached: &[PageId], is_long: bool) -> bool {
        let shared = cached.iter().filter(|&&page| self.is_held[page as usize]).count();
        let needed = sequence.tokens.len().div_ceil(PAGE_TOKENS) - shared;
        let reserved = if is_long { self.reserved_for_long } else { 0 };
        needed + reserved <= self.left
    }
}
