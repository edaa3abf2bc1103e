//! Plays a session on any OpenAI-compatible server, going by its reported usage and our clock.
//!
//! Such a server cannot be made to write a recorded reply. So after each timed request, untimed ones show it
//! that reply, which leaves its cache as if it had.

use std::time::Duration;

use anyhow::Result;

use super::{Player, RequestCost};
use crate::cli::commands::bench::args::Args;
use crate::cli::commands::bench::endpoint::{Answer, Chat, Endpoint, Refusal};
use crate::cli::commands::bench::policy::{BenchPolicy, MODES};
use crate::cli::commands::bench::session::Session;
use crate::{Message, Role, random_id};

/// A bound on the tokens that a template puts at the start of every prompt.
const COMMON_START_TOKENS: usize = 8;

pub struct RemotePlayer<'a> {
    endpoint: &'a Endpoint,
    decode_tokens: u32,
    pause: Duration,
    salt: String,
    /// A prefix for the first message, which keeps runs apart on a server that ignores the salt.
    nonce: String,
}

impl<'a> RemotePlayer<'a> {
    pub fn new(endpoint: &'a Endpoint, args: &Args) -> Self {
        Self {
            endpoint,
            decode_tokens: args.decode_tokens,
            pause: args.pause().unwrap_or_default(),
            salt: String::new(),
            nonce: String::new(),
        }
    }

    /// Returns `None` if the prompt is too long.
    fn send(&self, chat: Chat) -> Result<Option<Answer>> {
        let mut messages = chat.messages.to_vec();
        messages[0].content.insert_str(0, &self.nonce);
        match self.endpoint.send(Chat { messages: &messages, salt: Some(&self.salt), ..chat }) {
            Err(error) if error.downcast_ref().is_some_and(Refusal::is_of_length) => Ok(None),
            answer => answer.map(Some),
        }
    }
}

impl Player for RemotePlayer<'_> {
    fn tokens_per_word(&self) -> Result<f64> {
        self.endpoint.tokens_per_word()
    }

    fn policies(&self) -> &'static [BenchPolicy] {
        &MODES
    }

    fn start(&mut self) -> Result<()> {
        let probe = [Message::user("one two three four five six ".repeat(4))];
        self.nonce.clear();
        let mut shared = None;
        for _ in 0..2 {
            self.salt = random_id();
            shared = self.send(Chat::new(&probe))?.and_then(|answer| answer.cached_tokens);
        }
        self.salt = random_id();
        if shared > Some(COMMON_START_TOKENS) {
            self.nonce = format!("{:06} ", fastrand::u32(..1_000_000));
        }
        Ok(())
    }

    fn play(&mut self, session: &Session, index: usize, policy: BenchPolicy) -> Result<Option<RequestCost>> {
        if session.messages[index - 1].role == Role::User {
            std::thread::sleep(self.pause);
        }
        let chat =
            |messages| Chat { tools: &session.tools, mode: Some(policy.mode()), ..Chat::new(messages) };
        let timed = Chat { max_tokens: self.decode_tokens, ..chat(&session.messages[..index]) };
        let Some(answer) = self.send(timed)? else { return Ok(None) };
        // A tool result follows, as a user message would clear the reasoning.
        let call_id = session.messages[index].tool_calls.first().map_or("none", |call| &call.id);
        let with_reply = [&session.messages[..=index], &[Message::tool_result(call_id, "")]].concat();
        let shown = self.send(chat(&with_reply))?;
        // A hybrid model can resume only where a prompt has ended. Not every server takes this request.
        // It comes last, as any other would end the pre-warm that it starts.
        _ = self.send(chat(&session.messages[..=index]));
        Ok(shown.map(|shown| RequestCost {
            prompt_tokens: answer.prompt_tokens,
            cached_tokens: answer.cached_tokens.unwrap_or(0),
            generated_tokens: shown.prompt_tokens.saturating_sub(answer.prompt_tokens),
            first_token: answer.first_token,
            decode_speed: answer.decode_speed,
            ..RequestCost::default()
        }))
    }
}
