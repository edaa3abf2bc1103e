//! A model whose logits are a hash of every KV slot that it reads, and a handler that logs them.
//!
//! A slot that is stale, misplaced or another sequence's changes all later logits. [`ExpectedReply`] gives the
//! right ones from the tokens alone, with no pages. Given slots for recurrent state, it keeps that hash in them too,
//! and checks each one that it reads against the pages.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use ruminate_kernels::PAGE_TOKENS;
use ruminate_kernels::ops::Logits;

use super::oracle::OracleDrafter;
use crate::cache::{Hash, PageId, SlotId};
use crate::engine::config::EngineConfig;
use crate::engine::draft::MtpDrafter;
use crate::engine::forward::{Chunk, DraftChunk, Forward};
use crate::engine::job::{Drafter, Job, Prewarm, PrewarmRenderer, ReplyHandler, ReplyStats};
use crate::{Error, Result};

/// A token whose KV is NaN, so to speak.
pub const NAN_TOKEN: u32 = 666;
/// A token that makes its whole pass panic.
pub const PANIC_TOKEN: u32 = 667;
pub const PAGE_BYTES: usize = PAGE_TOKENS * size_of::<u64>();
const NAN_SLOT: u64 = u64::MAX;

pub fn root(salt: u8) -> Hash {
    blake3::hash(&[salt])
}

fn mix(state: u64, value: u64) -> u64 {
    (state ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// What a test can see of the fake, and do to it.
#[derive(Default)]
pub struct Probe {
    /// For each pass, the lengths of its chunks.
    pub passes: Mutex<Vec<Vec<usize>>>,
    /// This many passes to come will scribble on their slots and fail.
    pub failures: AtomicUsize,
    /// Makes the next pass give NaN, whatever its tokens.
    pub gives_nan_once: AtomicBool,
    pub imports: AtomicUsize,
    /// Set if the draft layer was given a state or a page that is not its token's, or a chunk a wrong slot.
    pub is_miswired: AtomicBool,
}

pub struct FakeModel {
    slots: Vec<u64>,
    recurrent: Vec<u64>,
    /// The KV slot of each token of this step's passes, which stands in for its hidden state.
    hidden_states: Vec<u64>,
    probe: Arc<Probe>,
}

impl FakeModel {
    pub fn new(config: EngineConfig, probe: Arc<Probe>) -> Self {
        Self {
            slots: vec![NAN_SLOT; config.pages * PAGE_TOKENS],
            recurrent: vec![NAN_SLOT; config.state_slots],
            hidden_states: Vec::new(),
            probe,
        }
    }

    /// Whether each slot that the pass writes is used by nothing else in it.
    fn has_own_slots(chunks: &[Chunk]) -> bool {
        let mut used: HashSet<SlotId> = chunks.iter().filter_map(|chunk| chunk.state.from).collect();
        chunks.iter().flat_map(|chunk| &chunk.state.saves).all(|save| used.insert(save.slot))
    }

    fn run(
        &mut self,
        chunk: &Chunk,
        is_faulty: bool,
        logits: &mut Vec<Logits>,
        hidden_states: &mut Vec<u64>,
    ) {
        let end = chunk.start + chunk.tokens.len();
        let mut state = 0;
        let mut is_nan = false;
        for position in 0..end {
            let page = chunk.pages[position / PAGE_TOKENS];
            let slot = &mut self.slots[first_slot(page) + position % PAGE_TOKENS];
            if position == chunk.start && !self.recurrent.is_empty() {
                let given = chunk.state.from.map_or(0, |from| self.recurrent[from as usize]);
                self.probe.is_miswired.fetch_or(given != state, Relaxed);
            }
            if position >= chunk.start {
                let token = chunk.tokens[position - chunk.start];
                assert_ne!(token, PANIC_TOKEN, "the fake was told to break");
                *slot = if is_faulty || token == NAN_TOKEN { NAN_SLOT } else { mix(state, token.into()) };
                hidden_states.push(*slot);
            }
            state = mix(state, *slot);
            if let Some(save) =
                chunk.state.saves.iter().find(|save| chunk.start + save.tokens == position + 1)
            {
                self.recurrent[save.slot as usize] = state;
            }
            is_nan |= *slot == NAN_SLOT;
            if position + chunk.outputs >= end {
                // A row of logits is the hash, a byte in each.
                let row = state.to_le_bytes().map(|byte| if is_nan { f32::NAN } else { byte.into() });
                logits.push(row.to_vec().into());
            }
        }
    }
}

fn first_slot(page: PageId) -> usize {
    page as usize * PAGE_TOKENS
}

impl Forward for FakeModel {
    fn forward(&mut self, chunks: &[Chunk]) -> Result<Vec<Logits>> {
        self.probe.passes.lock().push(chunks.iter().map(|chunk| chunk.tokens.len()).collect());
        let fails = self.probe.failures.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        let is_faulty = fails || self.probe.gives_nan_once.swap(false, Relaxed);
        self.probe.is_miswired.fetch_or(!Self::has_own_slots(chunks), Relaxed);
        let mut logits = Vec::new();
        let mut hidden_states = Vec::new();
        for chunk in chunks {
            self.run(chunk, is_faulty, &mut logits, &mut hidden_states);
        }
        if fails {
            return Err(Error::compute("out of memory"));
        }
        self.hidden_states.extend(hidden_states);
        Ok(logits)
    }

    fn has_draft_layer(&self) -> bool {
        true
    }

    fn draft(&mut self, chunks: &[DraftChunk]) -> Result<Vec<Vec<u32>>> {
        let hidden_states = std::mem::take(&mut self.hidden_states);
        for chunk in chunks {
            let end = chunk.start + chunk.next_tokens.len();
            let rows = hidden_states.iter().copied().skip(chunk.first_row).take(chunk.next_tokens.len());
            let slot = |position| {
                self.slots[first_slot(chunk.pages[position / PAGE_TOKENS]) + position % PAGE_TOKENS]
            };
            let is_right = end + chunk.chain.saturating_sub(1) <= chunk.pages.len() * PAGE_TOKENS
                && (chunk.start..end).map(slot).eq(rows);
            self.probe.is_miswired.fetch_or(!is_right, Relaxed);
        }
        Ok(chunks.iter().map(|chunk| vec![0; chunk.chain]).collect())
    }

    fn copy_page(&mut self, from: PageId, to: PageId, tokens: usize) -> Result<()> {
        assert_ne!(from, to);
        self.slots.copy_within(first_slot(from)..first_slot(from) + tokens, first_slot(to));
        Ok(())
    }

    fn export_page(&self, page: PageId, tokens: usize) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&self.slots[first_slot(page)..][..tokens]).to_vec())
    }

    fn import_page(&mut self, page: PageId, tokens: usize, bytes: &[u8]) -> Result<()> {
        self.probe.imports.fetch_add(1, Relaxed);
        bytemuck::cast_slice_mut(&mut self.slots[first_slot(page)..][..tokens]).copy_from_slice(bytes);
        Ok(())
    }

    fn export_state(&self, slot: SlotId) -> Result<Vec<u8>> {
        Ok(self.recurrent[slot as usize].to_le_bytes().to_vec())
    }

    fn import_state(&mut self, slot: SlotId, bytes: &[u8]) -> Result<()> {
        self.recurrent[slot as usize] = u64::from_le_bytes(bytes.try_into().map_err(Error::compute)?);
        Ok(())
    }
}

/// One reply to ask for.
#[derive(Clone, Default)]
pub struct FakeRequest {
    pub prompt: Vec<u32>,
    pub resume_points: Vec<usize>,
    pub max_tokens: usize,
    pub scores_prompt: bool,
    /// Makes the choices of one prompt differ.
    pub seed: u64,
    /// The handler fails in place of its last token.
    pub handler_fails: bool,
    pub prewarm: Option<Vec<u32>>,
    pub prewarm_replaces_reply: bool,
    /// Requests with the same number overtake each other's pre-warms.
    pub conversation: Option<u8>,
    pub will_be_continued: bool,
    /// Whether the request is itself a pre-warm.
    pub is_prewarm: bool,
    pub salt: u8,
    pub drafts: Option<FakeDrafts>,
}

/// What a reply drafts.
#[derive(Clone, Copy)]
pub enum FakeDrafts {
    /// The right token, with this chance.
    Right(f32),
    Always(u32),
    Layer,
}

/// A reply as it must be.
pub struct ExpectedReply {
    /// The prompt, and what follows it.
    pub tokens: Vec<u32>,
    pub rows: Vec<u64>,
}

impl FakeRequest {
    pub fn new(prompt: Vec<u32>, max_tokens: usize) -> Self {
        Self { prompt, max_tokens, ..Self::default() }
    }

    /// From so few tokens that replies often run alike for a while.
    fn choose(&self, row: u64) -> u32 {
        (mix(row, self.seed) % 3) as u32
    }

    pub fn reference(&self) -> ExpectedReply {
        let mut tokens = self.prompt.clone();
        let mut rows = Vec::new();
        let mut state = 0;
        let computed = if self.is_prewarm { 0 } else { self.prompt.len() + self.max_tokens - 1 };
        for position in 0..computed {
            state = mix(state, mix(state, tokens[position].into()));
            let is_last = position + 1 == tokens.len();
            if is_last || self.scores_prompt {
                rows.push(state);
            }
            if is_last {
                tokens.push(self.choose(state));
            }
        }
        ExpectedReply { tokens, rows }
    }

    fn drafter(&self, drafts: FakeDrafts) -> Box<dyn Drafter> {
        let oracle = |accuracy| OracleDrafter::new(self.reference().tokens, accuracy, self.seed);
        match drafts {
            FakeDrafts::Right(accuracy) => Box::new(oracle(accuracy)),
            FakeDrafts::Always(token) => Box::new(oracle(0.0).with_mistake(token)),
            FakeDrafts::Layer => Box::<MtpDrafter>::default(),
        }
    }

    fn lineage(&self) -> Vec<Hash> {
        self.conversation.iter().map(|&number| blake3::hash(&[number, self.salt])).collect()
    }

    pub fn job(self) -> (Job, Arc<ReplyLog>) {
        let log = Arc::new(ReplyLog { request: self.clone(), ..ReplyLog::default() });
        let job = Job {
            root: root(self.salt),
            follows: self.lineage(),
            is_prewarm: self.is_prewarm,
            drafters: self.drafts.iter().map(|&drafts| self.drafter(drafts)).collect(),
            prompt: self.prompt,
            images: Default::default(),
            resume_points: self.resume_points,
            scores_prompt: self.scores_prompt,
            handler: Box::new(LoggingHandler(log.clone())),
        };
        (job, log)
    }
}

/// What a handler has been given so far.
#[derive(Default)]
pub struct ReplyLog {
    pub request: FakeRequest,
    pub rows: Mutex<Vec<u64>>,
    pub result: Mutex<Option<Result<ReplyStats>>>,
    pub has_hung_up: AtomicBool,
}

impl ReplyLog {
    pub fn rows_seen(&self) -> usize {
        self.rows.lock().len()
    }

    pub fn has_ended(&self) -> bool {
        self.result.lock().is_some()
    }

    /// The counts of a reply that must have ended well, with exactly the right logits.
    #[track_caller]
    pub fn exact_stats(&self) -> ReplyStats {
        let stats = self.result.lock().clone().expect("it has ended").unwrap();
        assert!(*self.rows.lock() == self.request.reference().rows, "the logits are exact");
        stats
    }

    #[track_caller]
    pub fn error(&self) -> Error {
        self.result.lock().clone().expect("it has ended").unwrap_err()
    }
}

struct LoggingHandler(Arc<ReplyLog>);

impl LoggingHandler {
    fn log_row(&self, logits: &[f32]) -> u64 {
        let row = u64::from_le_bytes(std::array::from_fn(|index| logits[index] as u8));
        self.0.rows.lock().push(row);
        row
    }
}

impl ReplyHandler for LoggingHandler {
    fn has_hung_up(&self) -> bool {
        self.0.has_hung_up.load(Relaxed)
    }

    fn score(&mut self, logits: &[f32], token: u32) {
        self.log_row(logits);
        assert_eq!(token, self.0.request.prompt[self.0.rows_seen()]);
    }

    fn advance(&mut self, logits: &mut Logits, tokens: &mut Vec<u32>) -> Result<bool> {
        let request = &self.0.request;
        let row = self.log_row(logits.whole().unwrap());
        let is_last = tokens.len() + 1 == request.prompt.len() + request.max_tokens;
        if is_last && request.handler_fails {
            return Err(Error::compute("the handler failed"));
        }
        tokens.push(request.choose(row));
        Ok(!is_last)
    }

    fn tokens_left(&self) -> usize {
        let scored = if self.0.request.scores_prompt { self.0.request.prompt.len() - 1 } else { 0 };
        self.0.request.max_tokens + scored - self.0.rows_seen()
    }

    fn will_be_continued(&self) -> bool {
        self.0.request.will_be_continued
    }

    fn finish(self: Box<Self>, result: Result<ReplyStats>) -> Option<PrewarmRenderer> {
        let is_forgotten = result.as_ref().is_ok_and(|stats| stats.is_forgotten);
        *self.0.result.lock() = Some(result);
        let request = &self.0.request;
        let prewarm = Prewarm {
            images: Default::default(),
            tokens: request.prewarm.clone().filter(|_| !is_forgotten)?,
            lineage: request.lineage(),
            replaces_reply: request.prewarm_replaces_reply,
        };
        Some(Box::new(|| Some(prewarm)))
    }
}
