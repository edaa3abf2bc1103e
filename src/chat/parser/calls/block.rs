//! One block of calls, from its opening marker to its closing one, in any syntax.

use super::emitter::{BlockStatus, CallEmitter};
use super::json::JsonReader;
use super::raw_value::Recognition;
use super::tagged::TaggedReader;
use crate::chat::parser::syntax::{CallSyntax, Lexeme, Tag};

enum SyntaxReader {
    Json(JsonReader),
    Tagged(TaggedReader),
}

pub struct CallBlock {
    syntax: CallSyntax,
    reader: SyntaxReader,
    /// The model's text since the last whole call. It comes back as content if the block breaks.
    pub pending_text: String,
}

impl CallBlock {
    /// `opener` is the block's tag or, where the model left that out, its first call's.
    pub fn new(syntax: CallSyntax, opener: Tag, is_constrained: bool, calls: &mut CallEmitter) -> Self {
        let reader = match syntax {
            CallSyntax::Json => SyntaxReader::Json(JsonReader::default()),
            _ => SyntaxReader::Tagged(TaggedReader::new(syntax, is_constrained)),
        };
        let mut block = Self { syntax, reader, pending_text: String::new() };
        // Readers pass over an opening tag at their start, as it may be doubled.
        block.read(Lexeme::Tag(opener), calls);
        block
    }

    /// Reads the next lexeme. One that breaks the block is not part of it.
    pub fn read(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> BlockStatus {
        let ended = calls.ended;
        let status = match &mut self.reader {
            SyntaxReader::Json(reader) => reader.read(lexeme, calls),
            SyntaxReader::Tagged(reader) => reader.read(lexeme, calls),
        };
        let has_ended = calls.ended > ended;
        if has_ended {
            self.pending_text.clear();
        }
        if status == BlockStatus::More && (!has_ended || lexeme == Lexeme::Tag(Tag::Call)) {
            lexeme.write(self.syntax, &mut self.pending_text);
        }
        status
    }

    /// Whether `held`, another opening tag and what has followed it, stands for a key's tag and the key.
    pub fn judge_mistagged_key(&mut self, held: &[Lexeme], calls: &mut CallEmitter) -> Recognition {
        match &mut self.reader {
            SyntaxReader::Json(_) => Recognition::No,
            SyntaxReader::Tagged(reader) => reader.judge_mistagged_key(held, calls),
        }
    }

    /// Reads the tag that was judged to stand for a key's. Returns whether the block goes on.
    pub fn read_as_key_tag(&mut self, written: Lexeme, calls: &mut CallEmitter) -> bool {
        let SyntaxReader::Tagged(reader) = &mut self.reader else { return false };
        let goes_on = reader.read_as_key_tag(calls) == BlockStatus::More;
        if goes_on {
            written.write(self.syntax, &mut self.pending_text);
        }
        goes_on
    }

    /// Reads the end of the model's turn inside the block. Returns whether the block has one reading.
    pub fn read_turn_end(&mut self, calls: &mut CallEmitter) -> bool {
        match &mut self.reader {
            SyntaxReader::Json(reader) => reader.read_turn_end(calls),
            SyntaxReader::Tagged(reader) => reader.read_turn_end(calls),
        }
    }
}
