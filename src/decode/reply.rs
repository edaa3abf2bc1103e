//! Decodes one reply: logits in, events out.
//!
//! All but `finish` runs on the engine's thread, and so neither blocks nor logs.

use std::sync::Arc;

use ruminate_kernels::ops::Logits;

use super::Vocabulary;
use super::guided::{Guide, SampleContext};
use super::output::{MessageBuilder, StopStrings, TokenParser, cut_before};
use super::sampling::{Sampler, logprobs, whole_row};
use crate::chat::Turn;
use crate::engine::{Prewarm, PrewarmRenderer, ReplyHandler, ReplyStats};
use crate::{
    Error, Event, Finish, Parser, Phase, Progress, ProgressWatch, Reply, ReplyStream, Result, Sampling,
    Thinking, ThinkingMode, TokenLogprob, Usage,
};

const NO_ANSWER: &str = "the model ended its turn after its reasoning, with no answer and no call";
const LOOPED: &str = "the reasoning was closed, as it only repeated itself";

/// What a reply follows.
pub enum ReplySource {
    Chat(Arc<Turn>, Box<Guide>),
    /// A raw prompt of this many tokens.
    Text(usize),
}

pub struct ReplyDecoder {
    vocabulary: Arc<Vocabulary>,
    sampler: Sampler,
    guide: Guide,
    turn: Option<Arc<Turn>>,
    continues_conversation: bool,
    context_length: usize,
    max_tokens: usize,
    ignore_eos: bool,
    logprobs: Option<usize>,
    events: flume::Sender<Result<Event>>,
    progress: ProgressWatch,

    token_parser: TokenParser,
    stops: StopStrings,
    /// The reply's tokens, without a stop token.
    tokens: Vec<u32>,
    sent: MessageBuilder,
    /// The events of an answer that waits to be checked against its schema.
    unchecked: Vec<Event>,
    /// Whether the tokens say more than was sent.
    has_dropped_events: bool,
    usage: Usage,
    finish: Option<Finish>,
}

impl ReplyDecoder {
    pub fn new(
        source: ReplySource,
        sampling: &Sampling,
        sampler: Sampler,
        vocabulary: Arc<Vocabulary>,
        context_length: usize,
    ) -> (Self, ReplyStream) {
        let (prompt_tokens, turn, guide) = match source {
            ReplySource::Chat(turn, guide) => (turn.prompt.tokens.len(), Some(turn), *guide),
            ReplySource::Text(length) => (length, None, Guide::default()),
        };
        let parser = match &turn {
            Some(turn) => guide.parser(turn).with_id_prefix(crate::random_id()),
            None => Parser::verbatim(),
        };
        let (events, stream) = flume::unbounded();
        let progress = ProgressWatch::new(prompt_tokens);
        let decoder = Self {
            token_parser: TokenParser::new(parser, &vocabulary),
            vocabulary,
            sampler,
            guide,
            continues_conversation: turn.as_ref().is_some_and(|turn| turn.continues_conversation()),
            turn,
            context_length,
            max_tokens: sampling.max_tokens.unwrap_or(usize::MAX).min(context_length - prompt_tokens),
            ignore_eos: sampling.ignore_eos,
            logprobs: sampling.logprobs,
            events,
            progress: progress.clone(),
            stops: StopStrings::new(&sampling.stop),
            tokens: Vec::new(),
            sent: MessageBuilder::new(),
            unchecked: Vec::new(),
            has_dropped_events: false,
            usage: Usage { prompt_tokens, ..Usage::default() },
            finish: None,
        };
        (decoder, ReplyStream::new(stream, progress))
    }

    fn accept(&mut self, token: u32) {
        self.usage.completion_tokens += 1;
        if self.vocabulary.stop_tokens.contains(&token) && !self.ignore_eos {
            self.finish = Some(Finish::Stop);
            return;
        }
        self.sampler.observe(token);
        self.tokens.push(token);
        let events = self.token_parser.read(token, &self.vocabulary);
        self.pass_on(events);
        self.usage.reasoning_tokens += usize::from(self.token_parser.parser.phase() == Phase::Reasoning);
        if self.usage.completion_tokens >= self.max_tokens {
            self.finish.get_or_insert(Finish::Length);
        }
    }

    /// Whether a stop string, or the one call that was asked for, has ended the reply.
    fn is_cut_by_request(&self) -> bool {
        matches!(self.finish, Some(Finish::StopString(_) | Finish::ToolCalls))
    }

    fn pass_on(&mut self, events: Vec<Event>) {
        let wants_one_call = self.turn.as_ref().is_some_and(|turn| turn.request().single_tool_call);
        for event in events {
            if self.is_cut_by_request() {
                self.has_dropped_events = true;
                return;
            }
            if let Event::Content(text) = event {
                let text = self.stops.push(&text);
                self.send_content(text);
                if let Some(stop) = &self.stops.reached {
                    self.finish = Some(Finish::StopString(stop.clone()));
                }
                continue;
            }
            let held = self.stops.release();
            self.send_content(held);
            if wants_one_call && event == Event::CallEnd {
                self.finish = Some(Finish::ToolCalls);
            }
            self.send(event);
        }
    }

    fn send_content(&mut self, text: String) {
        if !text.is_empty() {
            self.send(Event::Content(text));
        }
    }

    fn send(&mut self, event: Event) {
        self.sent.add(&event);
        let starts_answer = matches!(event, Event::Content(_)) && self.guide.withholds_answer();
        if starts_answer || !self.unchecked.is_empty() {
            self.unchecked.push(event);
            return;
        }
        // A client that has hung up is noticed before the next step.
        drop(self.events.send(Ok(event)));
    }

    /// Lets out what was held back, and settles why the reply ended.
    fn close(&mut self) -> Finish {
        let events = self.token_parser.finish(self.finish.as_ref().unwrap_or(&Finish::Length));
        self.pass_on(events);
        let held = self.stops.release();
        self.send_content(held);
        let has_calls = !self.sent.message.tool_calls.is_empty();
        match self.finish.take().unwrap_or(Finish::Length) {
            Finish::Stop | Finish::ToolCalls if has_calls => Finish::ToolCalls,
            Finish::ToolCalls => Finish::Stop,
            finish => finish,
        }
    }

    /// Fails a reply that has come to its end without what a schema demands of it.
    fn check_schemas(&self, turn: &Turn, finish: &Finish) -> Result<()> {
        let message = &self.sent.message;
        if *finish == Finish::Length || !message.tool_calls.is_empty() {
            return Ok(());
        }
        let request = turn.request();
        let refusal = |param, violation| {
            let fix = "send the request again, or say in the prompt what the schema demands";
            Err(Error::invalid(param, format_args!("was not met: {violation}; {fix}")))
        };
        if let Some(violation) = self.token_parser.parser.violations().first()
            && (request.tool_choice.requires_call() || request.response_schema.is_some())
        {
            return refusal("tools", violation.clone());
        }
        let begun = request.messages.last().filter(|_| request.continue_final_message);
        let answer = [begun.map_or("", |last| &last.content), &message.content].concat();
        match finish {
            Finish::StopString(_) if self.guide.answer_violation(&answer).is_some() => {
                Err(Error::invalid("stop", "cut the answer short of its schema; leave it out"))
            }
            _ if !self.guide.withholds_answer() => Ok(()),
            _ => match self.guide.answer_violation(&answer) {
                Some(violation) => refusal("response_format", format!("the answer {violation}")),
                None => Ok(()),
            },
        }
    }

    /// The settings that were in effect, and a note if the reasoning looped or led to nothing.
    fn thinking(&self, finish: &Finish) -> Thinking {
        let Some(turn) = &self.turn else {
            return Thinking { enabled: false, mode: ThinkingMode::Preserved, note: None };
        };
        let mut thinking = turn.thinking.clone();
        let message = &self.sent.message;
        let mut warn = |problem: &str| {
            tracing::warn!(target: "requests", "{problem}");
            thinking.note = Some(match &thinking.note {
                Some(note) => format!("{problem}; {note}"),
                None => problem.to_owned(),
            });
        };
        if *finish == Finish::Stop && message.reasoning.is_some() && message.content.is_empty() {
            warn(NO_ANSWER);
        }
        if self.guide.has_looped() {
            warn(LOOPED);
        }
        thinking
    }

    /// Records the tokens that stand for the message, if some start of the reply does.
    fn record(&self, turn: &Turn, finish: &Finish) {
        let message = &self.sent.message;
        let with_kv = self.usage.completion_tokens.saturating_sub(1);
        let computed = &self.tokens[..self.tokens.len().min(with_kv)];
        if let Finish::StopString(stop) = finish {
            let start = self.start_before(stop, turn);
            let exact =
                start.as_ref().map(|(count, text, marker)| (&self.tokens[..*count], &text[..], *marker));
            return turn.record(message, computed, exact);
        }
        let marker = self.token_parser.parser.closing_marker();
        let exact = (!self.has_dropped_events).then_some((&self.tokens[..], "", marker));
        if !self.sent.broken.is_empty() {
            turn.record(&self.sent.as_streamed(), computed, exact);
        }
        turn.record(message, computed, exact);
    }

    /// The count of tokens before a stop string, the text after them and a closing marker, if they read
    /// as the message does.
    fn start_before(&self, stop: &str, turn: &Turn) -> Option<(usize, String, &'static str)> {
        let (count, text) = cut_before(stop, &self.tokens, &self.vocabulary)?;
        let mut token_parser = TokenParser::new(self.guide.parser(turn), &self.vocabulary);
        let mut again = MessageBuilder::new();
        let mut fold = |events: Vec<Event>| {
            for event in &events {
                again.add(event);
            }
        };
        for &token in &self.tokens[..count] {
            fold(token_parser.read(token, &self.vocabulary));
        }
        fold(token_parser.parser.push(&text));
        fold(token_parser.finish(&Finish::Length));
        let is_same = again.message.content.trim() == self.sent.message.content.trim()
            && again.message.tool_calls.len() == self.sent.message.tool_calls.len();
        is_same.then(|| (count, text, token_parser.parser.closing_marker()))
    }

    fn usage(&self, cost: &ReplyStats) -> Usage {
        let decode_speed = cost.decoded_tokens as f64 / cost.decode_time.as_secs_f64();
        Usage {
            cached_tokens: self.usage.prompt_tokens - cost.prefilled,
            queue_time: cost.queue_time,
            prefill_time: cost.prefill_time,
            generation_time: cost.generation_time,
            decode_speed: (cost.decoded_tokens > 0).then_some(decode_speed),
            draft_tokens: cost.draft_tokens,
            accepted_draft_tokens: cost.accepted_draft_tokens,
            ..self.usage
        }
    }
}

impl ReplyHandler for ReplyDecoder {
    fn has_hung_up(&self) -> bool {
        self.events.is_disconnected()
    }

    fn report(&mut self, cached_tokens: usize, computed_tokens: usize) {
        self.progress.set(Progress {
            has_started: true,
            prompt_tokens: self.usage.prompt_tokens,
            cached_tokens,
            computed_tokens,
            generated_tokens: self.usage.completion_tokens,
        });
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

    fn temperature(&self) -> f32 {
        self.sampler.temperature()
    }

    fn advance(&mut self, logits: &mut Logits, tokens: &mut Vec<u32>) -> Result<bool> {
        if self.usage.completion_tokens >= self.max_tokens {
            return Ok(false);
        }
        let unchanged = self.logprobs.map(|_| whole_row(logits).map(|row| row.to_vec())).transpose()?;
        let context = SampleContext { logits, sampler: &mut self.sampler, vocabulary: &self.vocabulary };
        let token = self.guide.choose(context, &mut self.token_parser.parser, self.usage.reasoning_tokens)?;
        if let Some(logits) = &unchanged {
            self.score(logits, token);
        }
        self.accept(token);
        tokens.push(token);
        Ok(self.finish.is_none())
    }

    fn tokens_left(&self) -> usize {
        self.max_tokens.saturating_sub(self.usage.completion_tokens)
    }

    fn forced_tokens(&mut self) -> Vec<u32> {
        self.guide.forced_tokens(&self.token_parser.parser, &self.vocabulary)
    }

    fn will_be_continued(&self) -> bool {
        self.continues_conversation || !self.sent.message.tool_calls.is_empty()
    }

    fn finish(mut self: Box<Self>, outcome: Result<ReplyStats>) -> Option<PrewarmRenderer> {
        let cost = match outcome {
            Ok(cost) => cost,
            Err(error) => {
                drop(self.events.send(Err(error)));
                return None;
            }
        };
        // What follows the end that a request asked for is no broken call.
        let broken_before = self.is_cut_by_request().then(|| self.token_parser.parser.broken_calls());
        let finish = self.close();
        let broken_calls = broken_before.unwrap_or(self.token_parser.parser.broken_calls());
        let usage = self.usage(&cost);
        if let Some(Err(error)) = self.turn.as_ref().map(|turn| self.check_schemas(turn, &finish)) {
            drop(self.events.send(Err(error)));
            return None;
        }
        for event in std::mem::take(&mut self.unchecked) {
            drop(self.events.send(Ok(event)));
        }
        let thinking = self.thinking(&finish);
        let appended_changes = self.turn.as_ref().and_then(|turn| turn.appended_changes());
        let has_begun = usage.completion_tokens > 0;
        let turn = self.turn.take().filter(|_| has_begun && !cost.is_forgotten);
        // The reply is recorded before the client hears of its end, as the client may send it straight back.
        if let Some(turn) = &turn {
            self.record(turn, &finish);
        }
        // A reply that was cut short may be asked for again, and one with calls is yet to get their results.
        let replaces_reply = finish != Finish::Length && self.sent.message.tool_calls.is_empty();
        let reply = Reply {
            message: self.sent.message.clone(),
            finish,
            usage,
            thinking,
            cache_miss: turn.as_ref().and_then(|turn| turn.explain_miss(usage.cached_tokens, cost.matched)),
            appended_changes,
            broken_calls,
            violations: self.token_parser.parser.violations().to_vec(),
            passed_over: self.guide.passed_over(),
        };
        let is_heard = self.events.send(Ok(Event::Done(Box::new(reply)))).is_ok();
        if has_begun {
            log(broken_calls, &self.guide.passed_over());
        }
        let turn = turn.filter(|turn| is_heard && turn.needs_prewarm(&self.sent.message))?;
        let message = self.sent.message;
        let context_length = self.context_length;
        Some(Box::new(move || {
            let (prompt, lineage) = turn.render_prewarm(message)?;
            let tokens = prompt.keys();
            (tokens.len() < context_length).then_some(Prewarm {
                tokens,
                images: prompt.images,
                lineage,
                replaces_reply,
            })
        }))
    }
}

fn log(broken_calls: usize, passed_over: &[String]) {
    if broken_calls > 0 {
        tracing::warn!(target: "requests", "tool calls that were cut off or broken, and came back as text: {broken_calls}");
    }
    if !passed_over.is_empty() {
        // The list is quoted, as the names in it are the caller's.
        let list = format!("{passed_over:?}");
        tracing::info!(target: "requests", "schema keywords that cannot be checked: {list:.500}");
    }
}
