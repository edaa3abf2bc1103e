//! What a runtime says about itself.

use std::path::PathBuf;

use crate::ThinkingMode;

/// The model and the sizes that a runtime was loaded with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The name or path that was loaded.
    pub model: String,
    /// Where the model runs, in words.
    pub device: String,
    /// The longest prompt plus reply, in tokens.
    pub context_length: usize,
    /// The mode of requests that name none.
    pub mode: ThinkingMode,
    /// Whether the model's chat format has reasoning.
    pub thinks: bool,
    /// Whether a request can turn that reasoning off.
    pub can_skip_thinking: bool,
    /// Whether the two thinking modes give the model different prompts.
    pub has_modes: bool,
    /// The most tokens that an image takes. `None` if the model reads text only.
    pub image_tokens: Option<usize>,
    /// The folder of the disk cache, if there is one.
    pub cache_dir: Option<PathBuf>,
    /// The most that the disk cache may take, if there is one.
    pub cache_disk_bytes: Option<u64>,
    /// The pages that the KV cache may hold in memory.
    pub cache_pages: usize,
    /// The tokens in one page.
    pub page_tokens: usize,
    /// The size of one token's KV.
    pub token_bytes: usize,
    /// The recurrent states that may be held in memory. Zero if the model has no such state.
    pub cache_snapshots: usize,
    /// The size of one recurrent state.
    pub snapshot_bytes: usize,
    /// The text of the token that starts a document, if the checkpoint names one.
    pub bos_token: Option<String>,
    /// The text of the token that ends a document.
    pub eos_token: Option<String>,
    /// The checkpoint's Jinja template, unless the options chose another.
    pub chat_template: Option<String>,
}

/// Counts since the runtime was loaded, and what it holds at this moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Prompt tokens computed for requests.
    pub prefill_tokens: u64,
    /// Prompt tokens computed ahead of a request.
    pub prewarm_tokens: u64,
    /// Prompt tokens of requests that were not computed.
    pub cached_tokens: u64,
    /// The part of `cached_tokens` that was read from the disk.
    pub disk_tokens: u64,
    /// Tokens generated.
    pub generated_tokens: u64,
    /// Tokens that were guessed in advance, and checked by the model.
    pub draft_tokens: u64,
    /// The part of `draft_tokens` that was accepted.
    pub accepted_draft_tokens: u64,
    /// Images that were decoded for a request, as they were new.
    pub decoded_images: u64,
    /// Images that went through the vision tower.
    pub encoded_images: u64,
    /// Replies that came to their end.
    pub finished: u64,
    /// Replies whose stream was dropped.
    pub cancelled: u64,
    /// Replies that ended in an error.
    pub failed: u64,
    /// Times that a reply gave up its pages, to resume later.
    pub preemptions: u64,
    /// Replies being written.
    pub running: u64,
    /// Replies in the queue.
    pub waiting: u64,
    /// Pre-warms that have not finished.
    pub pending_prewarms: u64,
    /// KV pages that replies are using.
    pub held_pages: u64,
    /// KV pages that are kept for later requests.
    pub cached_pages: u64,
    /// KV pages that hold nothing.
    pub free_pages: u64,
    /// Snapshots of recurrent state that are kept in memory for later requests.
    pub snapshots: u64,
    /// Memory taken by remembered replies.
    pub ledger_bytes: u64,
    /// Memory taken by the tokens of texts that may be sent again.
    pub tokenized_bytes: u64,
    /// Memory taken by the features of images.
    pub feature_bytes: u64,
    /// The size of the disk cache.
    pub disk_bytes: u64,
}
