//! Splits a model's output into reasoning, answer and tool calls.
//!
//! Invariant: however the text is cut into chunks, the events join up to the same. Text is held back only
//! while it could be the start of a marker, or of a call whose name has not gone out. The property tests
//! and the fuzzer check this.

mod calls;
mod invoke;
mod json;
mod tagged;

use crate::{Event, Tool};
use calls::Calls;
pub(crate) use calls::value_types;

pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";
/// Anything longer is prose that happens to follow a marker.
const MAX_NAME_BYTES: usize = 256;

/// How a model writes its tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallSyntax {
    /// GLM's `<tool_call>name<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>`.
    Glm,
    /// Qwen3's `<tool_call>{"name": "name", "arguments": {}}</tool_call>`.
    Json,
    /// MiniMax's `<invoke name="name">` inside `<minimax:tool_call>`.
    Invoke,
    /// Qwen3.5's `<function=name><parameter=k>v</parameter></function>` inside `<tool_call>`.
    Function,
}

impl CallSyntax {
    /// The opening marker, the closing one, and any others.
    pub(crate) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Glm => &tagged::MARKERS,
            Self::Json | Self::Function => &tagged::MARKERS[..2],
            Self::Invoke => &[invoke::OPEN, invoke::CLOSE],
        }
    }

    fn reader(self) -> Box<dyn CallReader> {
        match self {
            Self::Glm => Box::<tagged::Reader>::default(),
            Self::Json => Box::<json::Reader>::default(),
            Self::Invoke | Self::Function => Box::<invoke::Reader>::default(),
        }
    }
}

/// Which part of its reply a model is writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// It has written nothing yet, and may open with `<think>`.
    Undecided,
    /// It is between the think tags.
    Reasoning,
    /// It is past them.
    Answer,
}

impl Phase {
    /// Where a model starts after this rendered prompt.
    pub fn after(prompt: &str) -> Self {
        match prompt.trim_end() {
            end if end.ends_with(THINK_OPEN) => Self::Reasoning,
            end if end.ends_with(THINK_CLOSE) => Self::Answer,
            _ => Self::Undecided,
        }
    }
}

/// Reads what follows a syntax's opening marker.
trait CallReader: Send + Sync {
    fn read(&mut self, input: &mut Input, calls: &mut Calls) -> Progress;
}

enum Progress {
    NeedsMore,
    Closed,
    /// Only before a name has gone out.
    NotACall,
}

struct Input<'a> {
    rest: &'a str,
    is_last: bool,
}

impl<'a> Input<'a> {
    /// Takes the text up to the first marker, and that marker. Leaves what may yet become one.
    fn until(&mut self, markers: &[&'static str]) -> (&'a str, Option<&'static str>) {
        let all = self.rest;
        for (at, byte) in all.bytes().enumerate() {
            for &marker in markers.iter().filter(|marker| marker.as_bytes()[0] == byte) {
                if let Some(rest) = all[at..].strip_prefix(marker) {
                    self.rest = rest;
                    return (&all[..at], Some(marker));
                }
                if !self.is_last && marker.starts_with(&all[at..]) {
                    self.rest = &all[at..];
                    return (&all[..at], None);
                }
            }
        }
        (std::mem::take(&mut self.rest), None)
    }
}

struct OpenCall {
    reader: Box<dyn CallReader>,
    /// Until a name has gone out, how much of the buffer the reader has seen. That text may come back.
    tentative: Option<usize>,
}

/// The incremental parser behind every reply, streamed or whole.
///
/// A call that is cut off or broken after its name went out never gets its [`Event::CallEnd`], and its
/// JSON stays unclosed: do not run it.
///
/// ```
/// use ruminate::{CallSyntax, Event, Parser, Phase};
///
/// let mut parser = Parser::new(Phase::after("<|assistant|><think>")).with_calls(CallSyntax::Glm, &[]);
/// assert_eq!(parser.push("hm</th"), [Event::Reasoning("hm".into())]);
/// assert_eq!(parser.push("ink>Hi"), [Event::Content("Hi".into())]);
/// assert_eq!(parser.finish(), []);
/// ```
pub struct Parser {
    phase: Phase,
    syntax: Option<CallSyntax>,
    calls: Calls,
    call: Option<OpenCall>,
    buffer: String,
    /// Whether the current part has shown anything but whitespace.
    has_begun: bool,
    /// Whitespace in the answer, which is only padding if a call follows.
    padding: String,
    /// A call ended the reasoning, so a closing tag may still come.
    owes_think_close: bool,
    calls_may_end_reasoning: bool,
}

impl Parser {
    /// A parser of reasoning and answer only: call markers stay text.
    pub fn new(phase: Phase) -> Self {
        Self {
            phase,
            syntax: None,
            calls: Calls::default(),
            call: None,
            buffer: String::new(),
            has_begun: false,
            padding: String::new(),
            owes_think_close: false,
            calls_may_end_reasoning: true,
        }
    }

    /// Parses calls too. The tools' schemas give arguments their types.
    pub fn with_calls(mut self, syntax: CallSyntax, tools: &[Tool]) -> Self {
        self.syntax = Some(syntax);
        self.calls.tools = tools.to_vec();
        self
    }

    /// Makes the ids of calls unique across replies. Without it they are `call_0`, `call_1` and so on.
    pub fn with_id_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.calls.id_prefix = prefix.into();
        self
    }

    /// For a reply whose start is in the prompt, where leading whitespace is data.
    pub(crate) fn continuing(self, has_begun: bool) -> Self {
        Self { has_begun, ..self }
    }

    /// For a reply under a grammar, which binds only what follows the closing tag.
    pub(crate) fn keep_calls_out_of_reasoning(&mut self) {
        self.calls_may_end_reasoning = false;
    }

    /// Where the text so far has got to.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The marker that would close what is open.
    pub(crate) fn closing_marker(&self) -> &'static str {
        match self.syntax {
            _ if self.phase == Phase::Reasoning => THINK_CLOSE,
            Some(syntax) if self.call.is_some() => syntax.markers()[1],
            _ => "",
        }
    }

    /// Takes the next chunk of output.
    pub fn push(&mut self, text: &str) -> Vec<Event> {
        self.buffer.push_str(text);
        self.drain(false)
    }

    /// Gives what was held back, now that no more comes.
    pub fn finish(&mut self) -> Vec<Event> {
        let mut events = self.drain(true);
        if self.has_begun && !self.padding.is_empty() {
            events.push(Event::Content(std::mem::take(&mut self.padding)));
        }
        events
    }

    fn drain(&mut self, is_last: bool) -> Vec<Event> {
        let buffer = std::mem::take(&mut self.buffer);
        let mut input = Input { rest: &buffer, is_last };
        loop {
            let goes_on = match (&self.call, self.phase) {
                (Some(_), _) => self.read_call(&mut input),
                (None, Phase::Undecided) => self.read_opening(&mut input),
                (None, _) => self.read_text(&mut input),
            };
            if !goes_on {
                break;
            }
        }
        let read = buffer.len() - input.rest.len();
        self.buffer = buffer;
        self.buffer.drain(..read);
        std::mem::take(&mut self.calls.events)
    }

    fn read_opening(&mut self, input: &mut Input) -> bool {
        input.rest = input.rest.trim_start();
        if let Some(rest) = input.rest.strip_prefix(THINK_OPEN) {
            (input.rest, self.phase) = (rest, Phase::Reasoning);
        } else if input.is_last || !THINK_OPEN.starts_with(input.rest) {
            self.phase = Phase::Answer;
        }
        self.phase != Phase::Undecided
    }

    fn read_text(&mut self, input: &mut Input) -> bool {
        let is_reasoning = self.phase == Phase::Reasoning;
        let syntax = self.syntax.filter(|_| !is_reasoning || self.calls_may_end_reasoning);
        let close = (is_reasoning || self.owes_think_close).then_some(THINK_CLOSE);
        let markers: Vec<_> = close.into_iter().chain(syntax.map(|syntax| syntax.markers()[0])).collect();
        let (text, marker) = input.until(&markers);
        self.show(text);
        match (marker, syntax) {
            (Some(THINK_CLOSE), _) => {
                self.has_begun &= !is_reasoning;
                (self.phase, self.owes_think_close) = (Phase::Answer, false);
            }
            (Some(_), Some(syntax)) => {
                self.call = Some(OpenCall { reader: syntax.reader(), tentative: Some(0) })
            }
            _ => return false,
        }
        true
    }

    fn read_call(&mut self, input: &mut Input) -> bool {
        let (Some(call), Some(syntax)) = (&mut self.call, self.syntax) else { return false };
        let (from_marker, started) = (input.rest, self.calls.started);
        input.rest = &input.rest[call.tentative.unwrap_or(0)..];
        let progress = call.reader.read(input, &mut self.calls);
        if self.calls.started > started {
            call.tentative = None;
            self.padding.clear();
            if self.phase == Phase::Reasoning {
                (self.phase, self.has_begun, self.owes_think_close) = (Phase::Answer, false, true);
            }
        }
        match (progress, &mut call.tentative) {
            (Progress::NeedsMore, None) => return false,
            (Progress::NeedsMore, Some(seen)) if !input.is_last => {
                *seen = from_marker.len() - input.rest.len();
                input.rest = from_marker;
                return false;
            }
            (_, Some(_)) => {
                input.rest = from_marker;
                self.show(syntax.markers()[0]);
            }
            (_, None) => {}
        }
        self.call = None;
        true
    }

    fn show(&mut self, text: &str) {
        let text = if self.has_begun { text } else { text.trim_start() };
        self.has_begun |= !text.is_empty();
        if self.phase == Phase::Reasoning {
            self.calls.events.extend((!text.is_empty()).then(|| Event::Reasoning(text.to_owned())));
            return;
        }
        let solid = if self.syntax.is_some() { text.trim_end() } else { text };
        if !solid.is_empty() {
            self.calls.events.push(Event::Content(std::mem::take(&mut self.padding) + solid));
        }
        self.padding.push_str(&text[solid.len()..]);
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty()
        && text.len() <= MAX_NAME_BYTES
        && !text.contains(|letter: char| letter.is_whitespace() || "<>{}\"`".contains(letter))
}
