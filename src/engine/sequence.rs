//! A request as the engine sees it.

use std::time::{Duration, Instant};

use crate::Result;
use crate::cache::{Hash, Path};

/// Gives the tokens to have ready. It is called once the engine is idle.
pub type Prewarm = Box<dyn FnOnce() -> Option<Vec<u32>> + Send>;

/// The side of a request that chooses tokens and knows what they mean. It runs on the engine's thread.
pub trait Client: Send {
    fn has_hung_up(&self) -> bool;

    /// Sees the logits before each prompt token but the first, if the job asked for that.
    fn score(&mut self, logits: &[f32], token: u32);

    /// Appends what follows `tokens`. Returns whether the reply goes on.
    fn advance(&mut self, logits: &mut [f32], tokens: &mut Vec<u32>) -> Result<bool>;

    fn finish(self: Box<Self>, outcome: Result<Cost>) -> Option<Prewarm>;
}

pub struct Job {
    /// Only jobs with the same root share pages.
    pub root: Hash,
    pub prompt: Vec<u32>,
    pub scores_prompt: bool,
    pub client: Box<dyn Client>,
}

#[derive(Clone, Copy, Default)]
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

pub struct Sequence {
    pub tokens: Vec<u32>,
    pub path: Path,
    pub prompt_len: usize,
    /// The first position whose logits are still wanted. The cache may supply all before it.
    pub wanted_from: usize,
    pub client: Box<dyn Client>,
    pub cost: Cost,
    pub arrived: Instant,
    pub admitted: Option<Instant>,
}

impl Sequence {
    pub fn new(job: Job) -> Self {
        Self {
            path: Path::new(job.root),
            prompt_len: job.prompt.len(),
            wanted_from: if job.scores_prompt { 0 } else { job.prompt.len() - 1 },
            tokens: job.prompt,
            client: job.client,
            cost: Cost::default(),
            arrived: Instant::now(),
            admitted: None,
        }
    }

    /// Tokens whose KV is still to be computed.
    pub fn pending(&self) -> usize {
        self.tokens.len() - self.path.len()
    }

    pub fn is_scoring(&self) -> bool {
        self.wanted_from + 1 < self.tokens.len()
    }

    /// Hands the client the next rows of logits. Returns whether the sequence goes on.
    pub fn take_logits(&mut self, logits: &mut [f32], vocab_size: usize) -> Result<bool> {
        for row in logits.chunks_mut(vocab_size) {
            // No early exit, so that the check is vectorised.
            if !row.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
                let hint = "the weights may be damaged; `ruminate doctor` checks the device";
                return Err(crate::Error::compute(format_args!(
                    "the model gave NaN or infinite logits; {hint}"
                )));
            }
            if self.is_scoring() {
                self.wanted_from += 1;
                self.client.score(row, self.tokens[self.wanted_from]);
                continue;
            }
            let elapsed = self.admitted.map_or(Duration::ZERO, |admitted| admitted.elapsed());
            if self.tokens.len() == self.prompt_len {
                self.cost.prefill_time = elapsed;
            }
            self.cost.generation_time = elapsed - self.cost.prefill_time;
            let goes_on = self.client.advance(row, &mut self.tokens)?;
            self.wanted_from = self.tokens.len() - 1;
            return Ok(goes_on);
        }
        Ok(true)
    }
}
