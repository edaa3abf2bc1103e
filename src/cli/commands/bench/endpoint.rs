//! Times chat requests on any OpenAI-compatible server, going by its reported usage and our clock.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ureq::http::StatusCode;

use super::session::words::Words;
use crate::cli::shared::client::{self, ApiClient};
use crate::server::protocols::openai::message;
use crate::{Message, Role, ThinkingMode, Tool};

/// Where servers state their version: ruminate and vLLM, llama.cpp, and ollama.
const VERSION_ROUTES: [(&str, &str); 3] =
    [("/version", "version"), ("/props", "build_info"), ("/api/version", "version")];

pub struct Endpoint {
    pub client: ApiClient,
    pub model: String,
    /// The server's name for itself, from its list of models.
    owner: Option<String>,
}

/// A request, in the fields that every server has.
#[derive(Clone, Copy)]
pub struct Chat<'a> {
    pub messages: &'a [Message],
    pub tools: &'a [Tool],
    pub max_tokens: u32,
    /// These two are extensions, and are sent only if they are set.
    pub mode: Option<ThinkingMode>,
    pub salt: Option<&'a str>,
}

pub struct Answer {
    /// The reply's text and reasoning.
    pub message: Message,
    pub prompt_tokens: usize,
    /// `None` if the server does not say.
    pub cached_tokens: Option<usize>,
    pub first_token: Duration,
    pub decode_speed: Option<f64>,
}

#[derive(Debug, thiserror::Error)]
#[error("the server answered {status}: {text:.300}")]
pub struct Refusal {
    pub status: StatusCode,
    text: String,
}

impl Refusal {
    pub fn is_of_length(&self) -> bool {
        self.status == 400 && ["context length", "context size"].iter().any(|words| self.text.contains(words))
    }
}

impl<'a> Chat<'a> {
    /// A request for one token.
    pub fn new(messages: &'a [Message]) -> Self {
        Self { messages, tools: &[], max_tokens: 1, mode: None, salt: None }
    }
}

impl Answer {
    pub fn computed_tokens(&self) -> usize {
        self.prompt_tokens - self.cached_tokens.unwrap_or(0)
    }
}

impl Endpoint {
    /// The model to ask for is by default the first that the server lists.
    pub fn connect(url: &str, api_key: Option<&str>, model: Option<&str>) -> Result<Self> {
        let client = ApiClient::new(url, api_key)?;
        let models: Value = client.list_models()?.body_mut().read_json().unwrap_or_default();
        let first = &models["data"][0];
        Ok(Self {
            client,
            model: model.or(first["id"].as_str()).unwrap_or("default").to_owned(),
            owner: first["owned_by"].as_str().map(str::to_owned),
        })
    }

    /// The server's name and version, as far as it tells them.
    pub fn version(&self) -> Option<String> {
        let version = VERSION_ROUTES.iter().find_map(|&(route, field)| {
            let answer: Value = self.client.get(route).ok()?.body_mut().read_json().ok()?;
            answer[field].as_str().map(str::to_owned)
        });
        let parts: Vec<String> = self.owner.clone().into_iter().chain(version).collect();
        (!parts.is_empty()).then(|| format!("{:.100}", parts.join(" ")))
    }

    pub fn tokens_per_word(&self) -> Result<f64> {
        let prompt = |words| {
            let messages = [Message::user(Words::default().take(words))];
            self.send(Chat::new(&messages)).map(|answer| answer.prompt_tokens as f64)
        };
        Ok((prompt(Words::SAMPLE + 1)? - prompt(1)?) / Words::SAMPLE as f64)
    }

    /// An error status gives a [`Refusal`]. A history that ends with a reply is sent to be read, and not answered.
    pub fn send(&self, chat: Chat) -> Result<Answer> {
        // No `ignore_eos`: llama.cpp refuses it beside tools, and a reply that ends early still times decoding.
        let mut body = json!({
            "model": self.model,
            "messages": chat.messages.iter().map(message::to_json).collect::<Value>(),
            "max_tokens": chat.max_tokens,
            "temperature": 0,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if let Some(mode) = chat.mode {
            let preserves = mode == ThinkingMode::Preserved;
            body["chat_template_kwargs"] =
                json!({"clear_thinking": !preserves, "preserve_thinking": preserves});
        }
        if let Some(salt) = chat.salt {
            body["cache_salt"] = salt.into();
        }
        if !chat.tools.is_empty() {
            body["tools"] = chat.tools.iter().map(|tool| tool.definition().clone()).collect();
        }
        if chat.messages.last().is_some_and(|last| last.role == Role::Assistant) {
            body["add_generation_prompt"] = false.into();
        }
        let started = Instant::now();
        let mut response = self.client.chat(&body)?;
        let status = response.status();
        if !status.is_success() {
            return Err(
                Refusal { status, text: response.body_mut().read_to_string().unwrap_or_default() }.into()
            );
        }
        read_answer(client::chunks(response), started)
    }
}

/// Reads a streamed reply to its end.
fn read_answer(chunks: impl Iterator<Item = Result<Value>>, started: Instant) -> Result<Answer> {
    let mut message = Message::assistant("");
    let mut first_token = None;
    let mut last = Value::Null;
    for chunk in chunks {
        let chunk = chunk?;
        let delta = &chunk["choices"][0]["delta"];
        let mut fields = delta.as_object().into_iter().flatten();
        if fields.any(|(key, value)| key != "role" && !value.is_null() && value != "") {
            first_token.get_or_insert(started.elapsed());
        }
        message.content += delta["content"].as_str().unwrap_or_default();
        if let Some(reasoning) = delta["reasoning_content"].as_str().or(delta["reasoning"].as_str()) {
            *message.reasoning.get_or_insert_default() += reasoning;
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
    Ok(Answer {
        message,
        prompt_tokens,
        cached_tokens: cached.map(|cached| cached.min(prompt_tokens)),
        first_token,
        decode_speed: has_decoded.then(|| (written - 1) as f64 / (elapsed - first_token).as_secs_f64()),
    })
}
