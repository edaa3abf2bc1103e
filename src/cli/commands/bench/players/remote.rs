//! Plays a session on any OpenAI-compatible server, going by its reported usage and our clock.
//!
//! Such a server cannot be made to write a recorded reply. So after each timed request, untimed ones show it
//! that reply, which leaves its cache as if it had.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::{BenchPolicy, Player, RequestCost};
use crate::cli::commands::bench::session::Session;
use crate::cli::shared::client::{self, ApiClient};
use crate::server::protocols::openai::message;
use crate::{Message, Role, random_id};

/// A bound on the tokens that a template puts at the start of every prompt.
const COMMON_START_TOKENS: usize = 8;

pub struct RemotePlayer {
    client: ApiClient,
    model: String,
    decode_tokens: u32,
    pause: Duration,
    salt: String,
    /// A prefix for the first message, which keeps runs apart on a server that ignores the salt.
    nonce: String,
}

pub struct RemoteOptions<'a> {
    pub api_key: Option<&'a str>,
    /// The model to ask for. By default it is the first that the server lists.
    pub model: Option<&'a str>,
    pub decode_tokens: u32,
    pub pause: Duration,
}

impl RemotePlayer {
    pub fn connect(url: &str, options: &RemoteOptions) -> Result<Self> {
        let client = ApiClient::new(url, options.api_key)?;
        let models: Value = client.list_models()?.body_mut().read_json().unwrap_or_default();
        Ok(Self {
            client,
            model: options.model.or(models["data"][0]["id"].as_str()).unwrap_or("default").to_owned(),
            decode_tokens: options.decode_tokens,
            pause: options.pause,
            salt: String::new(),
            nonce: String::new(),
        })
    }

    /// Times one request. Returns `None` if the prompt is too long.
    fn send(
        &self,
        session: &Session,
        messages: &[Message],
        policy: BenchPolicy,
        max_tokens: u32,
    ) -> Result<Option<RequestCost>> {
        let mut list: Vec<Value> = messages.iter().map(message::to_json).collect();
        list[0]["content"] = format!("{}{}", self.nonce, messages[0].content).into();
        let preserves = policy == BenchPolicy::Preserved;
        // No `ignore_eos`: llama.cpp refuses it beside tools, and a reply that ends early still times decoding.
        let mut body = json!({
            "model": self.model,
            "messages": list,
            "chat_template_kwargs": {"clear_thinking": !preserves, "preserve_thinking": preserves},
            "cache_salt": self.salt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if !session.tools.is_empty() {
            body["tools"] = session.tools.iter().map(|tool| tool.definition().clone()).collect();
        }
        if messages.last().is_some_and(|last| last.role == Role::Assistant) {
            body["add_generation_prompt"] = false.into();
        }
        let started = Instant::now();
        let mut response = self.client.chat(&body)?;
        if !response.status().is_success() {
            let problem = response.body_mut().read_to_string().unwrap_or_default();
            if response.status() == 400
                && ["context length", "context size"].iter().any(|words| problem.contains(words))
            {
                return Ok(None);
            }
            bail!("the server answered {}: {problem:.300}", response.status());
        }
        read_cost(client::chunks(response), started).map(Some)
    }
}

/// Reads a streamed reply to its end.
fn read_cost(chunks: impl Iterator<Item = Result<Value>>, started: Instant) -> Result<RequestCost> {
    let mut first_token = None;
    let mut last = Value::Null;
    for chunk in chunks {
        let chunk = chunk?;
        let mut delta = chunk["choices"][0]["delta"].as_object().into_iter().flatten();
        if delta.any(|(key, value)| key != "role" && !value.is_null() && value != "") {
            first_token.get_or_insert(started.elapsed());
        }
        if chunk["usage"].is_object() {
            last = chunk;
        }
    }
    let elapsed = started.elapsed();
    let first_token = first_token.unwrap_or(elapsed);
    let count = |pointer| last.pointer(pointer).and_then(Value::as_u64).map(|count| count as usize);
    let prompt_tokens = count("/usage/prompt_tokens")
        .context("the server reports no usage in a stream, so it cannot be measured")?;
    let cached = count("/usage/prompt_tokens_details/cached_tokens").or(count("/timings/cache_n"));
    let written = count("/usage/completion_tokens").unwrap_or(0);
    let has_decoded = written > 1 && elapsed > first_token;
    Ok(RequestCost {
        prompt_tokens,
        cached_tokens: cached.unwrap_or(0).min(prompt_tokens),
        first_token,
        decode_speed: has_decoded.then(|| (written - 1) as f64 / (elapsed - first_token).as_secs_f64()),
        ..RequestCost::default()
    })
}

impl Player for RemotePlayer {
    fn subject(&self) -> String {
        format!("{} at {}/v1", self.model, self.client.root)
    }

    fn policies(&self) -> &'static [BenchPolicy] {
        &[BenchPolicy::Preserved, BenchPolicy::Interleaved]
    }

    fn start(&mut self, session: &Session) -> Result<()> {
        let probe = [Message::user("one two three four five six ".repeat(4))];
        let bare = Session { messages: Vec::new(), tools: Vec::new() };
        self.nonce.clear();
        let mut shared = 0;
        for _ in 0..2 {
            self.salt = random_id();
            shared =
                self.send(&bare, &probe, BenchPolicy::Preserved, 1)?.map_or(0, |cost| cost.cached_tokens);
        }
        self.salt = random_id();
        if shared > COMMON_START_TOKENS && !session.messages.is_empty() {
            self.nonce = format!("{:06} ", fastrand::u32(..1_000_000));
        }
        Ok(())
    }

    fn play(&mut self, session: &Session, index: usize, policy: BenchPolicy) -> Result<Option<RequestCost>> {
        if session.messages[index - 1].role == Role::User {
            std::thread::sleep(self.pause);
        }
        let Some(cost) = self.send(session, &session.messages[..index], policy, self.decode_tokens)? else {
            return Ok(None);
        };
        // A tool result follows, as a user message would clear the reasoning.
        let call_id = session.messages[index].tool_calls.first().map_or("none", |call| &call.id);
        let with_reply = [&session.messages[..=index], &[Message::tool_result(call_id, "")]].concat();
        let shown = self.send(session, &with_reply, policy, 1)?;
        // A hybrid model can resume only where a prompt has ended. Not every server takes this request.
        // It comes last, as any other would end the pre-warm that it starts.
        _ = self.send(session, &session.messages[..=index], policy, 1);
        Ok(shown.map(|shown| RequestCost {
            generated_tokens: shown.prompt_tokens.saturating_sub(cost.prompt_tokens),
            ..cost
        }))
    }
}
