//! One reply in the making: tokens in, events out.

use std::sync::Arc;

use super::sampler::logprobs;
use super::steering::Position;
use super::text::{StopStrings, Utf8Stream};
use super::{Sampler, Steering, Vocabulary};
use crate::chat::Turn;
use crate::engine::{Client, Cost, Prewarm};
use crate::reply::Draft;
use crate::{
    Event, Finish, Parser, Phase, Reply, ReplyStream, Result, Sampling, Thinking, ThinkingMode, TokenLogprob,
    Usage,
};

/// What a reply follows.
pub enum Source {
    Chat(Arc<Turn>, Box<Steering>),
    /// A raw prompt of this many tokens.
    Text(usize),
}

pub struct Responder {
    vocabulary: Arc<Vocabulary>,
    sampler: Sampler,
    steering: Steering,
    turn: Option<Arc<Turn>>,
    parser: Parser,
    context_length: usize,
    max_tokens: usize,
    ignore_eos: bool,
    logprobs: Option<usize>,
    events: flume::Sender<Result<Event>>,

    utf8: Utf8Stream,
    stops: StopStrings,
    /// All but a stop token, and their text.
    tokens: Vec<u32>,
    text: String,
    /// The lengths of those two wherever the text ended in a whole character.
    boundaries: Vec<(usize, usize)>,
    draft: Draft,
    usage: Usage,
    finish: Option<Finish>,
}

impl Responder {
    pub fn new(
        source: Source,
        sampling: &Sampling,
        sampler: Sampler,
        vocabulary: Arc<Vocabulary>,
        context_length: usize,
    ) -> (Self, ReplyStream) {
        let (prompt_tokens, mut parser, turn, steering) = match source {
            Source::Chat(turn, steering) => (turn.prompt.tokens.len(), turn.parser(), Some(turn), *steering),
            Source::Text(len) => {
                (len, Parser::new(Phase::Answer).continuing(true), None, Steering::default())
            }
        };
        if steering.has_grammar() {
            parser.keep_calls_out_of_reasoning();
        }
        let (events, stream) = flume::unbounded();
        let responder = Self {
            vocabulary,
            sampler,
            steering,
            turn,
            parser: parser.with_id_prefix(crate::random_id()),
            context_length,
            max_tokens: sampling.max_tokens.unwrap_or(usize::MAX).min(context_length - prompt_tokens),
            ignore_eos: sampling.ignore_eos,
            logprobs: sampling.logprobs,
            events,
            utf8: Utf8Stream::default(),
            stops: StopStrings::new(&sampling.stop),
            tokens: Vec::new(),
            text: String::new(),
            boundaries: vec![(0, 0)],
            draft: Draft::new(),
            usage: Usage { prompt_tokens, ..Usage::default() },
            finish: None,
        };
        (responder, ReplyStream::new(stream))
    }

    fn accept(&mut self, token: u32) {
        self.usage.completion_tokens += 1;
        if self.vocabulary.stop_tokens.contains(&token) && !self.ignore_eos {
            self.finish = Some(Finish::Stop);
            return;
        }
        self.sampler.observe(token);
        self.tokens.push(token);
        let text = self.utf8.push(self.vocabulary.shown_bytes(token));
        self.read(&text);
        self.usage.reasoning_tokens += usize::from(self.parser.phase() == Phase::Reasoning);
        if self.utf8.is_empty() {
            self.boundaries.push((self.tokens.len(), self.text.len()));
        }
        if self.usage.completion_tokens >= self.max_tokens {
            self.finish.get_or_insert(Finish::Length);
        }
    }

    fn read(&mut self, text: &str) {
        self.text += text;
        let events = self.parser.push(text);
        self.pass_on(events);
    }

    /// Sends the parser's events, up to a stop string or the one call that was asked for.
    fn pass_on(&mut self, events: Vec<Event>) {
        let wants_one_call = self.turn.as_ref().is_some_and(|turn| turn.request().single_tool_call);
        for event in events {
            if matches!(self.finish, Some(Finish::StopString(_) | Finish::ToolCalls)) {
                return;
            }
            let text = match &event {
                Event::Content(text) => self.stops.push(text),
                _ => self.stops.release(),
            };
            self.send_content(text);
            match event {
                Event::Content(_) => {
                    self.finish = self.stops.reached.clone().map(Finish::StopString).or(self.finish.take())
                }
                Event::CallEnd if wants_one_call => {
                    self.finish = Some(Finish::ToolCalls);
                    self.send(event);
                }
                event => self.send(event),
            }
        }
    }

    fn send_content(&mut self, text: String) {
        if !text.is_empty() {
            self.send(Event::Content(text));
        }
    }

    fn send(&mut self, event: Event) {
        self.draft.add(&event);
        // A client that has hung up is noticed before the next step.
        drop(self.events.send(Ok(event)));
    }

    /// Lets out what was held back, and settles why the reply ended.
    fn close(&mut self) -> Finish {
        let text = self.utf8.finish();
        self.read(&text);
        let events = self.parser.finish();
        self.pass_on(events);
        let held = self.stops.release();
        self.send_content(held);
        let has_calls = !self.draft.message.tool_calls.is_empty() && !self.draft.has_unfinished_call();
        match self.finish.take() {
            Some(Finish::Stop) if has_calls => Finish::ToolCalls,
            finish => finish.unwrap_or(Finish::Length),
        }
    }

    /// Records the tokens that stand for the message, if some start of the reply does.
    fn record(&self, turn: &Turn, finish: &Finish) {
        let (message, opener) =
            (&self.draft.message, self.vocabulary.syntax.map(|syntax| syntax.markers()[0]));
        let cut = match finish {
            Finish::StopString(stop) => self.text.rfind(stop),
            _ if self.draft.has_unfinished_call() => opener.and_then(|opener| self.text.rfind(opener)),
            _ => None,
        };
        let computed = &self.tokens[..self.tokens.len().min(self.usage.completion_tokens.saturating_sub(1))];
        let (Some(cut), mut parser, mut draft) = (cut, turn.parser(), Draft::new()) else {
            let is_whole = !self.draft.has_unfinished_call();
            return turn.record(
                message,
                computed,
                is_whole.then_some((&self.tokens, "", self.parser.closing_marker())),
            );
        };
        parser.push(&self.text[..cut]).iter().chain(&parser.finish()).for_each(|event| draft.add(event));
        let is_same = !draft.has_unfinished_call()
            && draft.message.content.trim() == message.content.trim()
            && draft.message.tool_calls.len() == message.tool_calls.len();
        let (tokens, text) = self.boundaries[self.boundaries.partition_point(|&(_, text)| text <= cut) - 1];
        turn.record(
            message,
            computed,
            is_same.then_some((&self.tokens[..tokens], &self.text[text..cut], parser.closing_marker())),
        );
    }
}

impl Client for Responder {
    fn has_hung_up(&self) -> bool {
        self.events.is_disconnected()
    }

    fn score(&mut self, logits: &[f32], token: u32) {
        let (logprob, best) = logprobs(logits, token, self.logprobs.unwrap_or(0));
        let entry = |token, logprob, alternatives| TokenLogprob {
            token,
            bytes: self.vocabulary.bytes(token).to_vec(),
            logprob,
            alternatives,
        };
        let alternatives =
            best.into_iter().map(|(token, logprob)| entry(token, logprob, Vec::new())).collect();
        self.send(Event::Logprob(entry(token, logprob, alternatives)));
    }

    fn advance(&mut self, logits: &mut [f32], tokens: &mut Vec<u32>) -> Result<bool> {
        let unchanged = self.logprobs.map(|_| logits.to_vec());
        while self.usage.completion_tokens < self.max_tokens {
            let at = Position {
                phase: self.parser.phase(),
                text: &self.text,
                reasoning_tokens: self.usage.reasoning_tokens,
            };
            let token = self.steering.choose(logits, &at, &mut self.sampler, &self.vocabulary)?;
            if let Some(logits) = &unchanged {
                self.score(logits, token);
            }
            self.accept(token);
            tokens.push(token);
            if self.finish.is_some() || !self.steering.can_run_ahead(self.usage.completion_tokens) {
                return Ok(self.finish.is_none());
            }
        }
        Ok(false)
    }

    fn finish(mut self: Box<Self>, outcome: Result<Cost>) -> Option<Prewarm> {
        let cost = outcome.map_err(|error| self.events.send(Err(error))).ok()?;
        let (finish, has_begun) = (self.close(), self.usage.completion_tokens > 0);
        let usage = Usage {
            cached_tokens: self.usage.prompt_tokens - cost.prefilled,
            prefill_time: cost.prefill_time,
            generation_time: cost.generation_time,
            decode_speed: (cost.decode_steps > 0)
                .then(|| cost.decode_steps as f64 / cost.decode_time.as_secs_f64()),
            ..self.usage
        };
        let turn = self.turn.take();
        let thinking = turn
            .as_ref()
            .map_or(Thinking { enabled: false, mode: ThinkingMode::Preserved, note: None }, |turn| {
                turn.thinking.clone()
            });
        let turn = turn.filter(|_| has_begun);
        // Before the client hears of the end, as it may send the reply straight back.
        turn.iter().for_each(|turn| self.record(turn, &finish));
        if has_begun {
            let (prompt, cached, written) =
                (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
            let (prefill, generation) = (usage.prefill_time, usage.generation_time);
            tracing::info!(target: "requests", "{prompt} prompt tokens ({cached} cached) in {prefill:.1?}, {written} generated in {generation:.1?}");
        }
        let broken_calls = usize::from(self.draft.has_unfinished_call());
        let (cache_miss, message) =
            (turn.as_ref().and_then(|turn| turn.explain_miss(usage.cached_tokens)), self.draft.message);
        let reply = Reply { message: message.clone(), finish, usage, thinking, cache_miss, broken_calls };
        self.events.send(Ok(Event::Done(Box::new(reply)))).ok()?;
        turn?.prewarm(message, self.context_length)
    }
}
