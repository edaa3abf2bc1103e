//! What the engine is given, and what it gives back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::cache::Hash;
use crate::{Error, Result};

/// Gives the tokens to have ready for the next request. It runs on a thread of its own, and may be slow.
pub type Prewarm = Box<dyn FnOnce() -> Option<Vec<u32>> + Send>;

/// The side of a request that chooses tokens and knows what they mean.
///
/// All but `finish` run on the engine's thread, where every other request waits for them. They must not block.
pub trait Client: Send {
    fn has_hung_up(&self) -> bool;

    /// Learns how much of the prompt has its KV, before and after each step that it runs in.
    fn report(&mut self, _cached: usize, _computed: usize) {}

    /// Sees the logits before each prompt token but the first, if the job asked for that.
    fn score(&mut self, logits: &[f32], token: u32);

    /// Appends what follows `tokens`, and returns whether the reply goes on. If it does, that is a token at least.
    fn advance(&mut self, logits: &mut [f32], tokens: &mut Vec<u32>) -> Result<bool>;

    /// Runs on another thread, so it may log and read files.
    fn finish(self: Box<Self>, outcome: Result<Cost>) -> Option<Prewarm>;
}

pub struct Job {
    /// Only jobs with the same root share pages.
    pub root: Hash,
    pub prompt: Vec<u32>,
    pub scores_prompt: bool,
    pub client: Box<dyn Client>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Prompt tokens that were computed for this request.
    pub prefilled: usize,
    /// From its arrival until it first ran.
    pub queue_time: Duration,
    pub prefill_time: Duration,
    pub generation_time: Duration,
    /// Steps that added one token, and their time.
    pub decode_steps: usize,
    pub decode_time: Duration,
}

/// Turns a panic into the failure of one request.
pub fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let failure = |_| Error::compute("an internal error; please report the server's log");
    catch_unwind(AssertUnwindSafe(work)).map_err(failure)?
}
