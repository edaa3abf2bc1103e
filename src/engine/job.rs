//! What the engine is given, and what it gives back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ruminate_kernels::ops::Logits;

use crate::cache::Hash;
use crate::images::ImageSpans;
use crate::{Error, Result};

/// The tokens to have ready for a later request of a reply's conversation.
#[derive(Clone, Default)]
pub struct Prewarm {
    pub tokens: Vec<u32>,
    pub images: ImageSpans,
    /// The points in the conversation's history. A request that [follows](Job::follows) one ends the pre-warm.
    pub lineage: Vec<Hash>,
    /// Whether the conversation is done with the reply's own tokens, from where they depart from these.
    pub replaces_reply: bool,
}

/// A renderer runs on a thread of its own, and may be slow.
pub type PrewarmRenderer = Box<dyn FnOnce() -> Option<Prewarm> + Send>;

/// Samples one reply's tokens, and knows what they mean.
///
/// All methods but `finish` run on the engine's thread, where every other request waits for them. They must not block.
pub trait ReplyHandler: Send {
    fn has_hung_up(&self) -> bool;

    /// Is told how much of the prompt has its KV, before and after each step of the reply.
    fn report(&mut self, _cached: usize, _computed: usize) {}

    /// Sees the logits before each prompt token but the first, if the job asked for that.
    fn score(&mut self, logits: &[f32], token: u32);

    /// What the logits are divided by, which is above zero.
    fn temperature(&self) -> f32 {
        1.0
    }

    /// Appends what follows `tokens`, and returns whether the reply goes on. If it does, that is a token at least.
    fn advance(&mut self, logits: &mut Logits, tokens: &mut Vec<u32>) -> Result<bool>;

    /// The most tokens that `advance` may still append. No draft reaches past them.
    fn tokens_left(&self) -> usize {
        0
    }

    /// The likely spelling of the text that a grammar forces next, if there is any.
    fn forced_tokens(&mut self) -> Vec<u32> {
        Vec::new()
    }

    /// Whether a later request is sure enough to go on from this reply.
    fn will_be_continued(&self) -> bool {
        false
    }

    /// Runs on another thread, so it may log and read files.
    fn finish(self: Box<Self>, result: Result<ReplyStats>) -> Option<PrewarmRenderer>;
}

/// Guesses the next tokens of one reply, and learns how good its guesses were from the tokens that follow.
pub trait Drafter: Send {
    /// For each token that could be drafted after `tokens`, the chance that it is right if those before it are.
    ///
    /// The engine asks after each step of the reply, drafted or not, so this must be cheap.
    fn chances(&mut self, tokens: &[u32], handler: &mut dyn ReplyHandler, most: usize) -> Vec<f32>;

    /// Whether each token takes a pass of the model's draft layer.
    fn uses_layer(&self) -> bool {
        false
    }

    /// The first `count` tokens that `chances` rated. `predicted` is the draft layer's chain, if this drafter uses it.
    fn draft(&mut self, count: usize, predicted: Vec<u32>) -> Vec<u32>;
}

/// One reply to generate.
pub struct Job {
    /// Only jobs with the same root share pages.
    pub root: Hash,
    /// The prompt's tokens, with its images' keys in place of their placeholders.
    pub prompt: Vec<u32>,
    pub images: ImageSpans,
    /// The lengths at which a later prompt is likely to depart from this one.
    pub resume_points: Vec<usize>,
    /// The points in earlier histories that the prompt goes on from.
    pub follows: Vec<Hash>,
    pub scores_prompt: bool,
    /// Whether only the prompt's KV is wanted, and in the background.
    pub is_prewarm: bool,
    pub handler: Box<dyn ReplyHandler>,
    pub drafters: Vec<Box<dyn Drafter>>,
}

impl Job {
    /// A job with nothing but its reply.
    pub fn new(root: Hash, prompt: Vec<u32>, handler: Box<dyn ReplyHandler>) -> Self {
        Self {
            root,
            prompt,
            images: ImageSpans::default(),
            resume_points: Vec::new(),
            follows: Vec::new(),
            scores_prompt: false,
            is_prewarm: false,
            handler,
            drafters: Vec::new(),
        }
    }
}

/// The tokens and the time that one reply took.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplyStats {
    /// Prompt tokens that were computed for this request.
    pub prefilled: usize,
    /// With recurrent state, the prompt tokens whose KV was found, whether a snapshot made it of use or not.
    pub matched: usize,
    /// From the reply's arrival until its first step.
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub generation_time: Duration,
    /// Tokens from steps that only decoded, and the time of those steps.
    pub decoded_tokens: usize,
    pub decode_time: Duration,
    /// Drafted tokens that a step checked, and those of them that the handler chose too.
    pub draft_tokens: usize,
    pub accepted_draft_tokens: usize,
    /// Whether the reply's root was forgotten while it ran. Nothing of it may then be kept.
    pub is_forgotten: bool,
}

/// Turns a panic into the failure of one request.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let failure = |_| Error::compute("an internal error; please report the server's log");
    catch_unwind(AssertUnwindSafe(work)).map_err(failure)?
}
