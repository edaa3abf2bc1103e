//! Joins chat, decoding and the engine into one flow. `load.rs` builds a [`Runtime`], with the cache that `sizing.rs`
//! chooses. `jobs.rs` turns its requests into the engine's jobs, and `drafts.rs` gives those their drafters.
//! `vision.rs` places its vision tower, and `forget.rs` empties its stores.

pub mod drafts;
mod forget;
mod jobs;
pub mod load;
pub mod sizing;
#[cfg(test)]
mod tests;
pub mod vision;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};

use ruminate_models::GenerationConfig;

use self::drafts::DrafterFactory;
use crate::cache::{DiskCache, Hash, RootRegistry, derive};
use crate::chat::ChatPipeline;
use crate::decode::Vocabulary;
use crate::engine::Engine;
use crate::images::FeatureStore;
use crate::{ChatRequest, Choices, CompletionRequest, Info, Prompt, ReplyStream, Result, Sampling, Stats};

/// A loaded model with its cache. Share it between threads: their requests are batched together.
///
/// Dropping a runtime ends open replies with [`Error::Stopped`](crate::Error::Stopped), brings the disk cache up to
/// date, and gives the memory of the weights and the cache back to the system.
pub struct Runtime {
    pub(crate) engine: Engine,
    pub(crate) chat: Arc<ChatPipeline>,
    disk: Option<Arc<DiskCache>>,
    /// `None` if the model reads text only.
    features: Option<Arc<FeatureStore>>,
    pub(crate) info: Info,
    pub(crate) vocabulary: Arc<Vocabulary>,
    generation: GenerationConfig,
    pub(crate) drafts: DrafterFactory,
    /// Names the weights, and all settings that decide a page's bytes.
    identity: Hash,
    roots: RootRegistry,
}

impl Runtime {
    /// What was loaded, and how.
    pub fn info(&self) -> &Info {
        &self.info
    }

    /// The longest prompt plus reply, in tokens.
    pub fn context_length(&self) -> usize {
        self.info.context_length
    }

    /// What the runtime has done so far, and what it holds now.
    pub fn stats(&self) -> Stats {
        let metrics = &self.engine.metrics;
        let read = |counter: &AtomicU64| counter.load(Acquire);
        // The gauges are read first, so that whoever finds the engine idle has its final counts.
        let open = self.engine.open_requests() as u64;
        let running = read(&metrics.running);
        let pending_prewarms = read(&metrics.pending_prewarms);
        let held_pages = read(&metrics.held_pages);
        let cached_pages = read(&metrics.idle_pages);
        let features = self.features.as_deref();
        Stats {
            prefill_tokens: read(&metrics.request_prefill_tokens),
            prewarm_tokens: read(&metrics.prewarm_tokens),
            cached_tokens: read(&metrics.cached_tokens),
            disk_tokens: read(&metrics.disk_tokens),
            generated_tokens: read(&metrics.generated_tokens),
            draft_tokens: read(&metrics.draft_tokens),
            accepted_draft_tokens: read(&metrics.accepted_draft_tokens),
            decoded_images: features.map_or(0, |features| read(&features.decoded_images)),
            encoded_images: features.map_or(0, |features| read(&features.encoded_images)),
            feature_bytes: features.map_or(0, |features| features.bytes() as u64),
            finished: read(&metrics.finished),
            cancelled: read(&metrics.cancelled),
            failed: read(&metrics.failed),
            preemptions: read(&metrics.preemptions),
            running,
            waiting: open.saturating_sub(running),
            pending_prewarms,
            held_pages,
            cached_pages,
            free_pages: (self.info.cache_pages as u64).saturating_sub(held_pages + cached_pages),
            snapshots: read(&metrics.snapshots),
            ledger_bytes: self.chat.renderer.ledger.bytes() as u64,
            tokenized_bytes: self.chat.renderer.encoder.cached_bytes() as u64,
            disk_bytes: self.disk.as_ref().map_or(0, |disk| disk.pages.bytes() + disk.ledger.bytes()),
        }
    }

    /// False once the engine has stopped, is stuck in a step, has lost a GPU, or has had its model's files overwritten.
    pub fn is_healthy(&self) -> bool {
        self.engine.is_stepping() && self.check_weights().is_ok() && self.check_devices().is_ok()
    }

    /// Fails with [`Error::DeviceLost`](crate::Error::DeviceLost) once a GPU has failed for good. The program should
    /// then exit.
    pub fn check_devices(&self) -> Result<()> {
        self.engine.check_devices()
    }

    /// Fails with [`Error::ModelChanged`](crate::Error::ModelChanged) once the model's files have been overwritten.
    pub fn check_weights(&self) -> Result<()> {
        self.engine.check_weights()
    }

    /// Starts a reply. A request that cannot be served fails here, before any event.
    pub fn chat(&self, request: ChatRequest) -> Result<ReplyStream> {
        Ok(self.chat_choices(request, 1)?.streams.remove(0))
    }

    /// Starts `count` replies that share the prompt's pages, and together take one request's share of the engine.
    pub fn chat_choices(&self, request: ChatRequest, count: usize) -> Result<Choices> {
        let _in_use = self.use_root(request.cache_salt.as_deref());
        let (turn, jobs, streams) = self.chat_jobs(request, count)?;
        self.engine.submit_all(jobs)?;
        Ok(Choices { prompt_tokens: turn.prompt.tokens.len(), streams })
    }

    /// What the model would be given for this request.
    pub fn render(&self, request: ChatRequest) -> Result<Prompt> {
        let in_use = self.use_root(request.cache_salt.as_deref());
        Ok(self.chat.render(request, in_use.root)?.1)
    }

    /// Continues these tokens, with no template and no parsing: all text comes as content.
    pub fn complete(&self, prompt: &[u32], sampling: &Sampling) -> Result<ReplyStream> {
        let request = CompletionRequest { sampling: sampling.clone(), ..CompletionRequest::new(prompt) };
        Ok(self.complete_choices(&request)?.streams.remove(0))
    }

    /// As [`Self::complete`], for several prompts and choices, or to score a prompt.
    pub fn complete_choices(&self, request: &CompletionRequest) -> Result<Choices> {
        let _in_use = self.use_root(request.cache_salt.as_deref());
        let (jobs, streams) = self.completion_jobs(request)?;
        self.engine.submit_all(jobs)?;
        Ok(Choices { prompt_tokens: request.prompts.iter().map(Vec::len).sum(), streams })
    }

    /// The tokens of a raw prompt. Markers such as `<|user|>` in it become control tokens.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenize_salted(text, None)
    }

    /// As [`Self::tokenize`], but not even the time taken tells whether a text has been sent under another salt.
    pub fn tokenize_salted(&self, text: &str, cache_salt: Option<&str>) -> Result<Vec<u32>> {
        let in_use = self.use_root(cache_salt);
        self.chat.renderer.encoder.encode_raw(text, &in_use.root)
    }

    /// The text of these tokens, control tokens included. Part of a character becomes U+FFFD.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        self.check_tokens(tokens)?;
        Ok(self.chat.renderer.encoder.decode(tokens))
    }

    /// Blocks until no request is running, and pre-warming has caught up.
    pub fn wait_until_idle(&self) {
        self.engine.await_idle();
    }

    /// Does what dropping the runtime does, while other threads still hold it. Later requests fail with
    /// [`Error::Stopped`](crate::Error::Stopped).
    pub fn shut_down(&self) {
        self.engine.stop();
    }

    /// Drops the runtime, and has the process's allocator hand what it took back to the system. Returns the last counts.
    pub fn unload(self) -> Stats {
        ruminate_kernels::with_memory_returned(move || {
            self.shut_down();
            let stats = self.stats();
            drop(self);
            stats
        })
    }

    /// The hash that every page hash of a salt is chained from. Whoever stores under it holds [`Self::use_root`].
    fn root(&self, salt: Option<&str>) -> Hash {
        derive(&self.identity, format!("salt:{}", salt.unwrap_or_default()).as_bytes())
    }
}
