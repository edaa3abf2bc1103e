//! Holds back calls that may only be drafts or quotes: those in the reasoning, in Markdown code, or among
//! the remains of a broken call. They are real only if the model ends its turn with them.

use super::block::Block;
use super::calls::{Calls, Step};
use super::syntax::{CallSyntax, Piece, Tag};

pub struct Doubt {
    syntax: CallSyntax,
    pub held: Vec<Piece>,
    /// A trial reading, whose events nobody sees.
    trial: Calls,
    block: Option<Block>,
    is_in_reasoning: bool,
    /// Whether the reasoning's closing tag is among the held pieces.
    pub has_left_reasoning: bool,
    /// Whether the calls break a rule of the request, so that they must not run.
    pub is_refused: bool,
}

impl Doubt {
    pub fn new(syntax: CallSyntax, opener: Tag, is_in_reasoning: bool, calls: &Calls) -> Self {
        let mut trial = Calls::new(calls.tools.clone());
        Self {
            syntax,
            held: vec![Piece::Tag(opener)],
            block: Some(Block::new(syntax, opener, false, &mut trial)),
            trial,
            is_in_reasoning,
            has_left_reasoning: false,
            is_refused: false,
        }
    }

    /// Holds the piece, unless it shows that what is held was text.
    pub fn hold(&mut self, piece: Piece) -> bool {
        let ends_reasoning = self.is_in_reasoning && piece == Piece::Tag(Tag::ThinkEnd);
        match &mut self.block {
            Some(_) if ends_reasoning => return false,
            Some(block) => match block.read(piece, &mut self.trial) {
                Step::More => {}
                Step::Closed => self.block = None,
                Step::Reopened => self.open_block(),
                Step::Broken => return false,
            },
            None if piece.is_space() => {}
            None if self.has_left_reasoning => return false,
            None if ends_reasoning => self.has_left_reasoning = true,
            None if piece == Piece::Tag(Tag::Open) => self.open_block(),
            None => return false,
        }
        self.trial.events.clear();
        self.held.push(piece);
        true
    }

    pub fn is_in_block(&self) -> bool {
        self.block.is_some()
    }

    /// Whether it holds as much as a name and the start of an argument.
    pub fn has_call(&self) -> bool {
        self.trial.started > 0
    }

    fn open_block(&mut self) {
        self.block = Some(Block::new(self.syntax, Tag::Open, false, &mut self.trial));
    }
}
