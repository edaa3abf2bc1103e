//! Makes the engine write a recorded reply, by raising each token's logit before the ordinary handler samples.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ruminate_kernels::ops::Logits;

use crate::cache::derive;
use crate::cli::commands::bench::policy::BenchPolicy;
use crate::engine::{Job, PrewarmRenderer, ReplyHandler, ReplyStats};
use crate::{ChatRequest, Error, Message, ReplyStream, Result, Runtime, Sampling, random_id};

pub struct ScriptedHandler {
    /// The ordinary handler, which must sample as [`sampling`] says.
    pub decoder: Box<dyn ReplyHandler>,
    pub tokens: VecDeque<u32>,
    /// How many more tokens take a step each, before the rest are appended at once.
    pub single_steps: usize,
    pub prewarms: bool,
}

/// Greedy sampling with no penalty, so that the raised logit wins.
pub fn sampling() -> Sampling {
    Sampling { temperature: Some(0.0), repetition_penalty: Some(1.0), ..Sampling::default() }
}

/// Submits `request`, to be answered with `reply`. Also returns how long the prompt took to render.
pub fn submit(
    runtime: &Runtime,
    mut request: ChatRequest,
    reply: &Message,
    single_steps: usize,
    policy: BenchPolicy,
) -> Result<(ReplyStream, Duration)> {
    request.sampling = sampling();
    // A recorded reply plays whole, even if its reasoning loops.
    request.thinking_budget = Some(usize::MAX);
    let started = Instant::now();
    let (turn, mut jobs, mut streams) = runtime.chat_jobs(request, 1)?;
    let rendering = started.elapsed();
    let mut job = jobs.remove(0);
    if policy == BenchPolicy::NoCache {
        // A root of its own hides all pages from the job, and spares tokenising the history again as a new salt would.
        job.root = derive(&job.root, random_id().as_bytes());
    }
    let prewarms = policy == BenchPolicy::Interleaved;
    let tokens = end_with_stop_token(turn.script(reply)?, &runtime.vocabulary.stop_tokens);
    let handler = ScriptedHandler { decoder: job.handler, tokens, single_steps, prewarms };
    runtime.engine.submit_all(vec![Job { handler: Box::new(handler), ..job }])?;
    Ok((streams.remove(0), rendering))
}

/// A rendered reply up to its first stop token, and then the stop token that the model would write.
fn end_with_stop_token(tokens: Vec<u32>, stop_tokens: &[u32]) -> VecDeque<u32> {
    let reply = tokens.into_iter().take_while(|token| !stop_tokens.contains(token));
    reply.chain(stop_tokens.first().copied()).collect()
}

impl ReplyHandler for ScriptedHandler {
    fn has_hung_up(&self) -> bool {
        self.decoder.has_hung_up()
    }

    fn score(&mut self, logits: &[f32], token: u32) {
        self.decoder.score(logits, token);
    }

    fn advance(&mut self, logits: &mut Logits, tokens: &mut Vec<u32>) -> Result<bool> {
        while let Some(token) = self.tokens.pop_front() {
            let logit =
                std::mem::replace(&mut logits.whole().map_err(Error::compute)?[token as usize], f32::MAX);
            if !self.decoder.advance(logits, tokens)? {
                return Ok(false);
            }
            logits.whole().map_err(Error::compute)?[token as usize] = logit;
            if self.single_steps > 0 {
                self.single_steps -= 1;
                return Ok(true);
            }
            // The last token waits for the others' KV, as it would have.
            if self.tokens.len() <= 1 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn tokens_left(&self) -> usize {
        self.decoder.tokens_left()
    }

    fn will_be_continued(&self) -> bool {
        self.decoder.will_be_continued()
    }

    fn finish(self: Box<Self>, outcome: Result<ReplyStats>) -> Option<PrewarmRenderer> {
        self.decoder.finish(outcome).filter(|_| self.prewarms)
    }
}
