//! Turns the events of replies into an HTTP response, streamed or whole.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::http::header;
use axum::response::sse::Sse;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, StreamExt};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::action::Delivery;
use super::protocol::{Frames, Protocol, finish_reason};
use crate::server::app::App;
use crate::server::error::Result;
use crate::server::json::RawJson;
use crate::server::models::ModelLease;
use crate::server::observe::request_log::RequestLog;
use crate::server::observe::watcher::ReplyWatcher;
use crate::server::request::warning::Warning;
use crate::{Choices, Event, Finish, Reply, ReplyStream};

/// The events of all replies, each with the number of its choice.
type Events = BoxStream<'static, (usize, Result<Event>)>;

pub fn json_response(body: RawJson) -> Response {
    let text = String::from(Box::<str>::from(body));
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

pub async fn deliver(
    app: Arc<App>,
    log: Arc<RequestLog>,
    model: ModelLease,
    choices: Choices,
    watcher: Option<ReplyWatcher>,
    delivery: Delivery,
    warnings: Vec<Warning>,
) -> Result<Response> {
    let Delivery { mut protocol, is_streamed } = delivery;
    let mut frames = Frames::new(is_streamed);
    protocol.open(choices.prompt_tokens, &mut frames);
    let mut events = interleaved(choices.streams);
    if let Some(watcher) = watcher {
        events = watched(events, watcher);
    }
    let writer = ReplyWriter {
        app,
        log,
        events: Some(events),
        _model: model,
        protocol,
        frames,
        warnings,
        report: Value::Null,
    };
    if is_streamed { Ok(writer.streamed()) } else { writer.whole().await }
}

fn interleaved(streams: Vec<ReplyStream>) -> Events {
    let numbered = |(choice, stream): (usize, ReplyStream)| {
        stream.into_stream().map(move |event| (choice, event.map_err(Into::into)))
    };
    stream::select_all(streams.into_iter().enumerate().map(numbered)).boxed()
}

fn watched(events: Events, watcher: ReplyWatcher) -> Events {
    let mut watcher = Some(watcher);
    let show = move |(choice, event): (usize, Result<Event>)| {
        let reply = match &event {
            Ok(Event::Done(reply)) if choice == 0 => Some(reply.clone()),
            _ => None,
        };
        let ended = reply.and_then(|reply| Some((watcher.take()?, reply)));
        async move {
            if let Some((watcher, reply)) = ended {
                _ = tokio::task::spawn_blocking(move || watcher(&reply)).await;
            }
            (choice, event)
        }
    };
    events.then(show).boxed()
}

struct ReplyWriter {
    app: Arc<App>,
    log: Arc<RequestLog>,
    /// The events to come, or `None` after the end. Dropping them cancels the replies.
    events: Option<Events>,
    _model: ModelLease,
    protocol: Box<dyn Protocol>,
    frames: Frames,
    warnings: Vec<Warning>,
    /// The report of the first choice, once that has ended.
    report: Value,
}

impl ReplyWriter {
    async fn whole(mut self) -> Result<Response> {
        while let Some(events) = &mut self.events
            && let Some((choice, event)) = events.next().await
        {
            self.write_event(choice, event?);
        }
        let report = self.take_report();
        Ok(json_response(self.protocol.whole(report)))
    }

    fn streamed(self) -> Response {
        let batches = stream::unfold(self, async |mut writer| {
            writer.fill().await;
            let frames = writer.frames.take();
            (!frames.is_empty()).then(|| (stream::iter(frames), writer))
        });
        Sse::new(batches.flatten().map(Ok::<_, Infallible>)).into_response()
    }

    /// Waits until there is something to send, or the stream has ended.
    async fn fill(&mut self) {
        let deadline = Instant::now() + self.app.settings.keep_alive;
        while self.frames.is_empty()
            && let Some(events) = &mut self.events
        {
            match timeout_at(deadline, events.next()).await {
                Err(_) => self.protocol.keep_alive(&mut self.frames),
                Ok(Some((choice, Ok(event)))) => self.write_event(choice, event),
                Ok(Some((_, Err(error)))) => {
                    self.events = None;
                    self.log.fail(error.for_log());
                    self.protocol.fail(&error, &mut self.frames);
                }
                Ok(None) => {
                    self.events = None;
                    let report = self.take_report();
                    self.protocol.close(report, &mut self.frames);
                }
            }
        }
    }

    fn write_event(&mut self, choice: usize, event: Event) {
        let Event::Done(reply) = &event else { return self.protocol.event(choice, event, &mut self.frames) };
        self.app.metrics.observe(reply);
        self.warnings.extend(Warning::of_reply(reply, choice));
        if choice == 0 {
            self.report = report(reply);
        }
        let mut finish = reply.finish.clone();
        let mode = reply.thinking.mode;
        let usage = reply.usage;
        self.protocol.event(choice, event, &mut self.frames);
        if self.protocol.has_sent_broken_call(choice) {
            finish = Finish::Length;
        }
        self.log.finish(finish_reason(&finish), mode, usage);
    }

    fn take_report(&mut self) -> Value {
        if !self.warnings.is_empty() {
            self.report["warnings"] = json!(self.warnings);
        }
        self.report.take()
    }
}

/// What a reply reports on every protocol, beside its usage.
fn report(reply: &Reply) -> Value {
    let usage = &reply.usage;
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    let mut timings = json!({
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.computed_tokens(),
        "prompt_ms": milliseconds(usage.prefill_time),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": milliseconds(usage.generation_time),
    });
    if usage.draft_tokens > 0 {
        timings["draft_n"] = usage.draft_tokens.into();
        timings["draft_n_accepted"] = usage.accepted_draft_tokens.into();
    }
    let mut report = json!({"timings": timings, "thinking": reply.thinking});
    if let Some(miss) = &reply.cache_miss {
        report["cache_miss"] = json!(miss);
    }
    if let Some(changes) = &reply.appended_changes {
        report["appended_changes"] = json!(changes);
    }
    report
}
