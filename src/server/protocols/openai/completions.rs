//! Raw prompts: OpenAI's `/v1/completions`.

use serde_json::{Map, Value, json};

use super::envelope::Envelope;
use super::tokenize;
use crate::server::app::App;
use crate::server::error::{ApiError, Result};
use crate::server::json::{RawJson, extended, raw};
use crate::server::models::ModelLease;
use crate::server::reply::action::{GenerationRequest, RouteAction};
use crate::server::reply::protocol::{Frames, Protocol, finish_reason};
use crate::server::request::constraint::OutputConstraint;
use crate::server::request::field::JsonField;
use crate::server::request::images;
use crate::server::request::sampling;
use crate::{CompletionRequest, Event, Runtime, TokenLogprob};

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn create(app: &App, model: &ModelLease, body: &JsonField) -> Result<RouteAction> {
    refuse_unsupported(body)?;
    let prompt = body.get("prompt");
    let is_batch = prompt.value[0].is_string() || prompt.value[0].is_array();
    let prompts = if is_batch { prompt.items()? } else { vec![prompt] };
    let echoes = body.get("echo").is_set()?;
    let mut request = read_settings(app, body, prompts.len(), echoes)?;

    let mut choices = Vec::new();
    for prompt in &prompts {
        let tokens = tokenize::prompt(model, prompt, body)?;
        // A prompt past the context is refused when the replies start, and must not be copied for each before.
        let is_too_long = tokens.len() >= model.context_length();
        let echoed = if echoes && !is_too_long { &tokens[..] } else { &[] };
        let choice = CompletionChoice::new(model, echoed, request.scores_prompt)?;
        choices.extend(std::iter::repeat_n(choice, request.choices));
        request.prompts.push(tokens);
        if is_too_long {
            break;
        }
    }
    let envelope =
        Envelope::new(model.name(), body, "cmpl-", "text_completion", request.choices, prompts.len())?;
    RouteAction::generate(
        app,
        model,
        body,
        GenerationRequest::Completion(Box::new(request)),
        CompletionsProtocol { envelope, choices },
    )
}

/// Reads all of a request but its prompts.
fn read_settings(app: &App, body: &JsonField, prompts: usize, echoes: bool) -> Result<CompletionRequest> {
    let mut request = CompletionRequest::default();
    request.choices = app.settings.limits.choices(&body.get("n"), prompts)?;
    request.cache_salt = body.salt()?;
    let image_data = body.get("image_data");
    if image_data.is_present() {
        request.images = image_data.one_or_more().iter().map(images::from_url).collect::<Result<_>>()?;
    }
    request.sampling = sampling::read(body, &app.settings)?;
    if !body.first_of(&sampling::MAX_TOKENS).is_present() {
        request.sampling.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    }
    let logprobs = body.get("logprobs");
    request.sampling.logprobs = match logprobs.value.as_bool() {
        Some(are_wanted) => sampling::logprobs(body, are_wanted)?,
        None => logprobs.count()?,
    };
    request.scores_prompt = echoes && request.sampling.logprobs.is_some();
    Ok(request)
}

fn refuse_unsupported(body: &JsonField) -> Result<()> {
    let suffix = body.get("suffix");
    if !suffix.text_or_empty()?.is_empty() {
        return Err(suffix.invalid("is not supported; write the model's own fill-in markers in the prompt"));
    }
    match OutputConstraint::find(body)? {
        Some(constraint) => Err(constraint.field.invalid("is not supported here; use /v1/chat/completions")),
        None => Ok(()),
    }
}

/// Parallel lists, with one entry for each token.
#[derive(Clone, Default, serde::Serialize)]
struct Logprobs {
    token_ids: Vec<u32>,
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<RawJson>>,
    text_offset: Vec<usize>,
}

/// What one choice has yet to send.
#[derive(Clone, Default)]
struct CompletionChoice {
    text: String,
    logprobs: Logprobs,
    /// Where the next token starts, in characters.
    offset: usize,
    whole: Option<RawJson>,
}

fn token_text(token: &TokenLogprob) -> String {
    String::from_utf8_lossy(&token.bytes).into_owned()
}

impl CompletionChoice {
    fn new(runtime: &Runtime, echoed: &[u32], is_scored: bool) -> Result<Self> {
        let mut choice = Self { text: runtime.detokenize(echoed)?, ..Self::default() };
        // Nothing precedes the first token, so it has no score.
        if let Some(&first) = echoed.first().filter(|_| is_scored) {
            choice.add_token(first, runtime.detokenize(&[first])?, None, None);
        }
        Ok(choice)
    }

    fn add_token(&mut self, id: u32, text: String, logprob: Option<f64>, best: Option<RawJson>) {
        self.logprobs.text_offset.push(self.offset);
        self.offset += text.chars().count();
        self.logprobs.token_ids.push(id);
        self.logprobs.tokens.push(text);
        self.logprobs.token_logprobs.push(logprob);
        self.logprobs.top_logprobs.push(best);
    }

    fn add_scored(&mut self, token: &TokenLogprob) {
        let mut best = Map::new();
        for other in &token.alternatives {
            // Of tokens that read alike, the likeliest stays.
            best.entry(token_text(other)).or_insert(other.logprob.into());
        }
        self.add_token(token.token, token_text(token), Some(token.logprob.into()), Some(raw(&best)));
    }

    fn take_json(&mut self, index: usize, finish_reason: Option<&str>) -> RawJson {
        let logprobs =
            Some(std::mem::take(&mut self.logprobs)).filter(|logprobs| !logprobs.tokens.is_empty());
        let fields =
            json!({"index": index, "text": std::mem::take(&mut self.text), "finish_reason": finish_reason});
        extended(&fields, &[("logprobs", &raw(&logprobs))])
    }
}

struct CompletionsProtocol {
    envelope: Envelope,
    choices: Vec<CompletionChoice>,
}

impl Protocol for CompletionsProtocol {
    fn open(&mut self, _: usize, _: &mut Frames) {}

    fn event(&mut self, index: usize, event: Event, out: &mut Frames) {
        let choice = &mut self.choices[index];
        match event {
            Event::Logprob(token) => choice.add_scored(&token),
            Event::Content(text) => {
                choice.text += &text;
                if out.is_streamed() {
                    self.envelope.chunk(&choice.take_json(index, None), out);
                }
            }
            Event::Done(reply) => {
                self.envelope.count(index, &reply.usage);
                let json = choice.take_json(index, Some(finish_reason(&reply.finish)));
                if out.is_streamed() {
                    self.envelope.last_chunk(json, out);
                } else {
                    choice.whole = Some(json);
                }
            }
            _ => {}
        }
    }

    fn close(&mut self, report: Value, out: &mut Frames) {
        self.envelope.close(report, out);
    }

    fn whole(&mut self, report: Value) -> RawJson {
        let choices = self.choices.drain(..).filter_map(|choice| choice.whole).collect();
        self.envelope.whole(choices, report)
    }

    fn fail(&mut self, error: &ApiError, out: &mut Frames) {
        self.envelope.fail(error, out);
    }
}
