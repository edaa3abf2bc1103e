//! Holds back calls that may only be rehearsed or quoted: those in the reasoning, in Markdown code, or among
//! the remains of a broken call. They are real only if the model ends its turn with them.

use super::block::CallBlock;
use super::emitter::{BlockStatus, CallEmitter};
use crate::chat::parser::syntax::{CallSyntax, Lexeme, Tag};

pub struct TentativeCalls {
    syntax: CallSyntax,
    pub held: Vec<Lexeme>,
    /// The emitter of a trial reading, whose events nobody sees.
    trial: CallEmitter,
    block: Option<CallBlock>,
    is_in_reasoning: bool,
    /// Whether the reasoning's closing tag is among the held lexemes.
    pub has_left_reasoning: bool,
    /// Whether the calls break a rule of the request, so that they must not run.
    pub is_refused: bool,
}

impl TentativeCalls {
    pub fn new(syntax: CallSyntax, opener: Tag, is_in_reasoning: bool, calls: &CallEmitter) -> Self {
        let mut trial = CallEmitter::new(calls.tools.clone());
        Self {
            syntax,
            held: vec![Lexeme::Tag(opener)],
            block: Some(CallBlock::new(syntax, opener, false, &mut trial)),
            trial,
            is_in_reasoning,
            has_left_reasoning: false,
            is_refused: false,
        }
    }

    /// Holds the lexeme, unless it shows that what is held was text.
    pub fn hold(&mut self, lexeme: Lexeme) -> bool {
        let ends_reasoning = self.is_in_reasoning && lexeme == Lexeme::Tag(Tag::ThinkEnd);
        match &mut self.block {
            Some(_) if ends_reasoning => return false,
            Some(block) => match block.read(lexeme, &mut self.trial) {
                BlockStatus::More => {}
                BlockStatus::Closed => self.block = None,
                BlockStatus::Reopened => self.open_block(),
                BlockStatus::Broken => return false,
            },
            None if lexeme.is_space() => {}
            None if self.has_left_reasoning => return false,
            None if ends_reasoning => self.has_left_reasoning = true,
            None if lexeme == Lexeme::Tag(Tag::Open) => self.open_block(),
            None => return false,
        }
        self.trial.events.clear();
        self.held.push(lexeme);
        true
    }

    pub fn is_in_block(&self) -> bool {
        self.block.is_some()
    }

    /// Whether as much as a name and the start of an argument is held.
    pub fn has_call(&self) -> bool {
        self.trial.started > 0
    }

    fn open_block(&mut self) {
        self.block = Some(CallBlock::new(self.syntax, Tag::Open, false, &mut self.trial));
    }
}
