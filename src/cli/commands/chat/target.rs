//! Where the replies come from: a model in this process, or a running server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::stream::{BoxStream, StreamExt};
use serde_json::{Value, json};

use crate::cli::shared::client::{self, ApiClient};
use crate::server::protocols::openai::message;
use crate::server::settings::defaults::mode_name;
use crate::{ChatRequest, Event, Finish, Reply, Runtime, ThinkingMode};

const LOADING_POLL: Duration = Duration::from_millis(500);

pub enum ChatTarget {
    Local(Box<Runtime>),
    /// `model` is the entry in the server's list.
    Remote {
        client: Arc<ApiClient>,
        model: Value,
    },
}

pub enum ReplyDelta {
    /// The server is loading a model, as this text says.
    Loading(String),
    Reasoning(String),
    Content(String),
    Done(ReplySummary),
}

pub struct ReplySummary {
    pub mode: String,
    pub cached_tokens: usize,
    pub computed_tokens: usize,
    pub generated_tokens: usize,
    pub prefill_time: Duration,
    pub decode_speed: f64,
    pub is_cut_off: bool,
    pub note: Option<String>,
}

/// Dropping the stream cancels the reply.
pub type ReplyDeltas = BoxStream<'static, Result<ReplyDelta>>;

impl ChatTarget {
    pub fn connect(url: &str, api_key: Option<&str>, name: Option<&str>) -> Result<Self> {
        let client = ApiClient::new(url, api_key)?;
        let model = client::choose_model(&client.wait_for_models()?, name)?.clone();
        Ok(Self::Remote { client: Arc::new(client), model })
    }

    pub fn is_demo(&self) -> bool {
        match self {
            Self::Local(runtime) => runtime.info().model.eq_ignore_ascii_case("demo"),
            Self::Remote { model, .. } => model["is_demo"] == true,
        }
    }

    pub fn sees_images(&self) -> bool {
        match self {
            Self::Local(runtime) => runtime.info().image_tokens.is_some(),
            Self::Remote { model, .. } => client::may_see_images(model),
        }
    }

    pub fn reply(&self, request: &ChatRequest) -> Result<ReplyDeltas> {
        match self {
            Self::Local(runtime) => {
                let events = runtime.chat(request.clone())?.into_stream();
                Ok(events
                    .filter_map(async |event| event.map(local_delta).map_err(Into::into).transpose())
                    .boxed())
            }
            Self::Remote { client, model } => {
                let body = request_body(request, &model["id"]);
                let (sender, deltas) = flume::unbounded();
                let (not_begun, begun) = flume::bounded::<()>(0);
                if model["owned_by"] == "ruminate" {
                    let (client, sender) = (client.clone(), sender.clone());
                    std::thread::spawn(move || report_loading(&client, &begun, &sender));
                }
                let client = client.clone();
                std::thread::spawn(move || {
                    let mut not_begun = Some(not_begun);
                    let summary = client.chat(&body).and_then(client::require_success).and_then(|response| {
                        let chunks = client::chunks(response).inspect(|chunk| {
                            not_begun.take_if(|_| !matches!(chunk, Ok(Value::Null)));
                        });
                        relay(chunks, &sender)
                    });
                    _ = sender.send(summary.map(ReplyDelta::Done));
                });
                Ok(deltas.into_stream().boxed())
            }
        }
    }
}

/// Passes on the progress of the server's load, until `begun` is closed by the reply's first chunk.
fn report_loading(
    client: &ApiClient,
    begun: &flume::Receiver<()>,
    sender: &flume::Sender<Result<ReplyDelta>>,
) {
    while begun.recv_timeout(LOADING_POLL) == Err(flume::RecvTimeoutError::Timeout)
        && !sender.is_disconnected()
    {
        let Ok(mut response) = client.get("/status") else { return };
        let status: Value = response.body_mut().read_json().unwrap_or_default();
        let Some(model) = status["loading"]["model"].as_str() else { continue };
        let progress = status["loading"]["progress"]["text"].as_str().unwrap_or("opening its files");
        _ = sender.send(Ok(ReplyDelta::Loading(format!("the server is loading {model}: {progress}"))));
    }
}

fn local_delta(event: Event) -> Option<ReplyDelta> {
    match event {
        Event::Reasoning(text) => Some(ReplyDelta::Reasoning(text)),
        Event::Content(text) => Some(ReplyDelta::Content(text)),
        Event::Done(reply) => Some(ReplyDelta::Done(local_summary(*reply))),
        _ => None,
    }
}

fn local_summary(reply: Reply) -> ReplySummary {
    ReplySummary {
        mode: mode_name(reply.thinking.mode).into(),
        cached_tokens: reply.usage.cached_tokens,
        computed_tokens: reply.usage.computed_tokens(),
        generated_tokens: reply.usage.completion_tokens,
        prefill_time: reply.usage.prefill_time,
        decode_speed: reply.usage.decode_speed.unwrap_or(0.0),
        is_cut_off: reply.finish == Finish::Length,
        note: reply.thinking.note,
    }
}

fn request_body(request: &ChatRequest, model: &Value) -> Value {
    let mut variables = json!({});
    if let Some(mode) = request.mode {
        variables["clear_thinking"] = (mode == ThinkingMode::Interleaved).into();
    }
    if let Some(thinks) = request.enable_thinking {
        variables["enable_thinking"] = thinks.into();
    }
    json!({
        "model": model,
        "messages": request.messages.iter().map(message::to_json).collect::<Vec<_>>(),
        "chat_template_kwargs": variables,
        "max_tokens": request.sampling.max_tokens,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "top_k": request.sampling.top_k,
        "min_p": request.sampling.min_p,
        "thinking_budget": request.thinking_budget,
        "stream": true,
    })
}

/// Passes on the text of a stream, and returns what its last chunk reports.
fn relay(
    chunks: impl Iterator<Item = Result<Value>>,
    sender: &flume::Sender<Result<ReplyDelta>>,
) -> Result<ReplySummary> {
    for chunk in chunks.take_while(|_| !sender.is_disconnected()) {
        let chunk = chunk?;
        let choice = &chunk["choices"][0];
        let text =
            |key: &str| choice["delta"][key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let deltas =
            [text("reasoning_content").map(ReplyDelta::Reasoning), text("content").map(ReplyDelta::Content)];
        for delta in deltas.into_iter().flatten() {
            _ = sender.send(Ok(delta));
        }
        if choice["finish_reason"].is_string() {
            return Ok(remote_summary(&chunk));
        }
    }
    bail!("the server's reply broke off")
}

fn remote_summary(chunk: &Value) -> ReplySummary {
    let count = |key: &str| chunk["timings"][key].as_u64().unwrap_or(0) as usize;
    let time = |key: &str| {
        let seconds = chunk["timings"][key].as_f64().unwrap_or(0.0) / 1e3;
        Duration::try_from_secs_f64(seconds).unwrap_or_default()
    };
    let decoded = count("predicted_n").saturating_sub(1) as f64;
    ReplySummary {
        mode: chunk["thinking"]["mode"].as_str().unwrap_or("mode not reported").into(),
        cached_tokens: count("cache_n"),
        computed_tokens: count("prompt_n"),
        generated_tokens: count("predicted_n"),
        prefill_time: time("prompt_ms"),
        decode_speed: decoded / time("predicted_ms").as_secs_f64().max(f64::MIN_POSITIVE),
        is_cut_off: chunk["choices"][0]["finish_reason"] == "length",
        note: chunk["thinking"]["note"].as_str().map(str::to_owned),
    }
}
