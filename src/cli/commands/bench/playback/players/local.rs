//! Plays a session on our own engine. Replies are forced through the decode path, so the cache, the ledger and
//! pre-warming all do what they would have done.

use anyhow::Result;

use super::{Player, RequestCost};
use crate::cli::commands::bench::hooks::scripted;
use crate::cli::commands::bench::policy::BenchPolicy;
use crate::cli::commands::bench::session::Session;
use crate::cli::commands::bench::session::words::Words;
use crate::{ChatRequest, Error, Finish, Reply, Runtime, random_id};

pub struct LocalPlayer {
    runtime: Runtime,
    decode_tokens: usize,
    salt: String,
}

impl LocalPlayer {
    pub fn new(runtime: Runtime, decode_tokens: u32) -> Self {
        Self { runtime, decode_tokens: decode_tokens as usize, salt: String::new() }
    }

    fn prewarmed_tokens(&self) -> usize {
        self.runtime.stats().prewarm_tokens as usize
    }
}

impl Player for LocalPlayer {
    fn tokens_per_word(&self) -> Result<f64> {
        let tokens = self.runtime.tokenize(&Words::default().take(Words::SAMPLE))?;
        Ok(tokens.len() as f64 / Words::SAMPLE as f64)
    }

    fn policies(&self) -> &'static [BenchPolicy] {
        &[
            BenchPolicy::Preserved,
            BenchPolicy::Interleaved,
            BenchPolicy::InterleavedCold,
            BenchPolicy::NoCache,
        ]
    }

    fn start(&mut self) -> Result<()> {
        self.salt = random_id();
        Ok(())
    }

    fn play(&mut self, session: &Session, index: usize, policy: BenchPolicy) -> Result<Option<RequestCost>> {
        let mut request = ChatRequest::new(&session.messages[..index])
            .with_tools(&session.tools[..])
            .with_mode(policy.mode());
        request.cache_salt = Some(self.salt.clone());
        let reply = &session.messages[index];
        let prewarmed_before = self.prewarmed_tokens();
        let (stream, rendering) =
            match scripted::submit(&self.runtime, request, reply, self.decode_tokens, policy) {
                Err(Error::PromptTooLong { .. }) => return Ok(None),
                submitted => submitted?,
            };
        let Reply { finish, usage, .. } = stream.wait()?;
        self.runtime.wait_until_idle();
        if finish == Finish::Length {
            return Ok(None);
        }
        let context_tokens = usage.prompt_tokens + usage.completion_tokens;
        Ok(Some(RequestCost {
            prompt_tokens: usage.prompt_tokens,
            cached_tokens: usage.cached_tokens,
            generated_tokens: usage.completion_tokens,
            prewarm_tokens: self.prewarmed_tokens() - prewarmed_before,
            kv_bytes: Some(context_tokens * self.runtime.info.token_bytes),
            first_token: rendering + usage.prefill_time,
            decode_speed: usage.decode_speed,
        }))
    }
}
