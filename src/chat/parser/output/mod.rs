//! The parser's state and its interface. `read` decides what each lexeme is, and `finish` ends the output.

mod finish;
mod read;

use std::collections::HashSet;
use std::sync::Arc;

use super::calls::{CallBlock, CallEmitter, TentativeCalls, UntaggedCalls};
use super::lexer::Lexer;
use super::syntax::{CallSyntax, Lexeme, Phase, THINK_CLOSE, THINK_TAGS, Tag};
use super::text::TextEmitter;
use crate::chat::schema::Validators;
use crate::{Event, Finish, Tool};

/// The block of calls that the model is writing.
#[derive(Clone, Copy)]
pub struct OpenBlock {
    /// The block's number, which no other block of the reply has.
    pub number: usize,
    /// Whether the block may yet turn out to be rehearsed or quoted.
    pub is_tentative: bool,
}

/// How much of a reply a grammar constrains.
#[derive(Clone, Copy, PartialEq)]
pub enum GrammarScope {
    None,
    /// Each call, from its opening marker on.
    Calls,
    /// All that follows the reasoning's closing tag.
    Answer,
}

#[derive(Clone, Copy, PartialEq)]
enum OutputEnd {
    TurnOver,
    CutOff,
    Unknown,
}

/// How the answer's last block of calls ended, while that still matters.
#[derive(Clone, Copy, PartialEq)]
enum LastBlock {
    None,
    Whole,
    /// A block broke, and its closing tag has not come yet.
    Broken,
}

/// The incremental parser behind every reply, streamed or whole.
///
/// Run a call only at its [`Event::CallEnd`]. A syntax error with one reading is repaired. A call that is cut
/// off or broken comes back as content, after an [`Event::CallBroken`] if its name had gone out.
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
    lexer: Lexer,
    text: TextEmitter,
    syntax: Option<CallSyntax>,
    scope: GrammarScope,
    calls: CallEmitter,
    block: Option<CallBlock>,
    tentative: Option<TentativeCalls>,
    untagged: Option<UntaggedCalls>,
    /// An opening tag in a call and what has followed it, while that may be a key under the wrong tag.
    lookahead: Vec<Lexeme>,
    blocks: usize,
    broken_calls: usize,
    last_block: LastBlock,
    /// Whether the answer has shown parts of a call as text. An opening tag may then be inside a value.
    has_leaked_call_text: bool,
    /// Whether the reasoning's closing tag came right after a backtick, so that the next lexeme decides.
    may_quote_think_end: bool,
    /// Whether a think tag in the answer is text like any other.
    shows_think_tags: bool,
    /// A think tag in the answer that came right after a quotation mark, so that the next lexeme decides.
    maybe_quoted_tag: Option<Tag>,
    /// Whether the output ended before the closing tag of a block whose calls are whole.
    lacks_close_tag: bool,
}

impl Parser {
    /// A parser of reasoning and answer only: call markers stay text.
    pub fn new(phase: Phase) -> Self {
        let mut lexer = Lexer::default();
        lexer.tags.extend(THINK_TAGS);
        Self {
            lexer,
            text: TextEmitter::new(phase),
            syntax: None,
            scope: GrammarScope::None,
            calls: CallEmitter::new(Arc::new([])),
            block: None,
            tentative: None,
            untagged: None,
            lookahead: Vec::new(),
            blocks: 0,
            broken_calls: 0,
            last_block: LastBlock::None,
            has_leaked_call_text: false,
            may_quote_think_end: false,
            shows_think_tags: false,
            maybe_quoted_tag: None,
            lacks_close_tag: false,
        }
    }

    /// The parser for a raw prompt: all output is content, as it was written.
    pub(crate) fn verbatim() -> Self {
        Self { lexer: Lexer::default(), ..Self::new(Phase::Answer).continuing(true) }
    }

    /// Parses calls too. The tools' schemas give arguments their types, and decide what can be repaired.
    pub fn with_calls(mut self, syntax: CallSyntax, tools: &[Tool]) -> Self {
        self.syntax = Some(syntax);
        self.lexer.tags.retain(|tag| THINK_TAGS.contains(tag));
        self.lexer.tags.extend(syntax.tags());
        self.text.holds_padding = true;
        self.calls.tools = tools.into();
        self
    }

    /// Makes the ids of calls unique across replies. Without it they are `call_0`, `call_1` and so on.
    pub fn with_id_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.calls.id_prefix = prefix.into();
        self
    }

    /// Names the markers that have a token of their own. They then count only when they come through
    /// [`Self::push_marker`], and are text when they are spelled in other tokens.
    pub fn with_marker_tokens(mut self, markers: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.lexer.own_tokens = markers.into_iter().map(Into::into).collect();
        self
    }

    /// Gives calls to these tools back as text.
    pub(crate) fn refusing(mut self, removed_tools: Arc<HashSet<String>>) -> Self {
        self.calls.removed_tools = removed_tools;
        self
    }

    /// Keeps leading whitespace, for a reply whose start is in the prompt.
    pub(crate) fn continuing(mut self, has_begun: bool) -> Self {
        self.text.has_begun = has_begun;
        self
    }

    /// Reads `True`, `False` and `None` as constants, for a model that writes them so.
    pub(crate) fn with_python_words(mut self, writes_them: bool) -> Self {
        self.calls.python_words = writes_them;
        self
    }

    /// Keeps think tags as text, for a model that does not think and so can only be quoting them.
    pub(crate) fn showing_think_tags(self, shows_think_tags: bool) -> Self {
        Self { shows_think_tags, ..self }
    }

    /// Says what a grammar constrains. A call that its tool's validator refuses comes back as text.
    pub(crate) fn with_grammar(mut self, scope: GrammarScope, validators: Arc<Validators>) -> Self {
        self.scope = scope;
        self.calls.validators = validators;
        self
    }

    /// Where the text so far has got to.
    pub fn phase(&self) -> Phase {
        let has_left = self.tentative.as_ref().is_some_and(|tentative| tentative.has_left_reasoning);
        if has_left || self.may_quote_think_end { Phase::Answer } else { self.text.phase }
    }

    /// How many calls have come back as text, cut off or broken beyond repair.
    pub fn broken_calls(&self) -> usize {
        self.broken_calls
    }

    /// The reasons for which calls were refused.
    pub(crate) fn violations(&self) -> &[String] {
        &self.calls.violations
    }

    /// Whether the end of the turn would confirm a call that is being held.
    pub(crate) fn has_tentative_call(&self) -> bool {
        self.tentative.as_ref().is_some_and(TentativeCalls::has_call)
    }

    pub(crate) fn open_block(&self) -> Option<OpenBlock> {
        let is_tentative = self.tentative.as_ref().is_some_and(TentativeCalls::is_in_block);
        (is_tentative || self.block.is_some()).then_some(OpenBlock { number: self.blocks, is_tentative })
    }

    /// Keeps the tentative calls that are held from ever being run.
    pub(crate) fn refuse_tentative_calls(&mut self) {
        if let Some(tentative) = &mut self.tentative {
            tentative.is_refused = true;
        }
    }

    /// The marker that the finished output lacks to be well formed.
    pub(crate) fn closing_marker(&self) -> &'static str {
        match self.syntax {
            _ if self.text.phase == Phase::Reasoning => THINK_CLOSE,
            Some(CallSyntax::Function) if self.lacks_close_tag => "\n</tool_call>",
            Some(syntax) if self.lacks_close_tag => syntax.spelling(Tag::Close),
            _ => "",
        }
    }

    /// Takes the next chunk of output.
    pub fn push(&mut self, text: &str) -> Vec<Event> {
        let lexemes = self.lexer.push(text);
        self.read_all(lexemes)
    }

    /// Takes a marker that the model wrote as its own token.
    pub fn push_marker(&mut self, marker: &str) -> Vec<Event> {
        let lexemes = self.lexer.push_marker(marker);
        self.read_all(lexemes)
    }

    /// Gives what was held back, now that no more comes. If you know why, [`Self::finish_for`] does better.
    pub fn finish(&mut self) -> Vec<Event> {
        self.end(OutputEnd::Unknown)
    }

    /// Gives what was held back. Where the model ended its turn, a call that lacks only its last tag is
    /// completed. Where it was cut off, a call at the end of the reasoning stays reasoning.
    pub fn finish_for(&mut self, reason: &Finish) -> Vec<Event> {
        self.end(match reason {
            Finish::Stop | Finish::ToolCalls => OutputEnd::TurnOver,
            Finish::Length | Finish::StopString(_) => OutputEnd::CutOff,
        })
    }
}
