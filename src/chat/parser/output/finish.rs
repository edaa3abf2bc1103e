//! Settles what is still held back when the output ends.

use super::{GrammarScope, OutputEnd, Parser};
use crate::Event;
use crate::chat::parser::calls::TentativeCalls;
use crate::chat::parser::syntax::{Lexeme, Tag};

impl Parser {
    /// Emits the held calls, as the turn has ended with them.
    fn confirm(&mut self, mut tentative: TentativeCalls) {
        self.text.start_answer();
        if tentative.has_left_reasoning {
            let tag = tentative.held.iter().rposition(|lexeme| *lexeme == Lexeme::Tag(Tag::ThinkEnd));
            tentative.held.truncate(tag.unwrap_or(usize::MAX));
        }
        if tentative.is_refused || tentative.is_in_block() {
            let broken_calls = self.broken_calls;
            self.dismiss(tentative);
            self.broken_calls = self.broken_calls.max(broken_calls + 1);
            return;
        }
        // The calls must be read as in the trial, which no grammar constrained.
        self.scope = GrammarScope::None;
        for lexeme in tentative.held {
            match lexeme {
                _ if self.read_in_block(lexeme) => {}
                Lexeme::Tag(opener) => self.start_block(opener),
                Lexeme::Char(_) => self.show(lexeme),
            }
        }
    }

    pub(super) fn end(&mut self, reason: OutputEnd) -> Vec<Event> {
        for lexeme in self.lexer.flush() {
            self.read(lexeme);
        }
        while !self.lookahead.is_empty() {
            self.release_lookahead(false);
        }
        if self.may_quote_think_end {
            self.settle_think_end(false);
        }
        if reason == OutputEnd::TurnOver
            && let Some(untagged) = &self.untagged
            && untagged.confirm(&mut self.calls)
        {
            self.untagged = None;
        }
        self.dismiss_untagged();
        match self.tentative.take() {
            Some(tentative) if reason != OutputEnd::CutOff && tentative.has_call() => self.confirm(tentative),
            Some(tentative) => self.dismiss(tentative),
            None => {}
        }
        if let Some(block) = &mut self.block {
            let is_between_calls = block.pending_text.trim().is_empty();
            if is_between_calls || reason == OutputEnd::TurnOver && block.read_turn_end(&mut self.calls) {
                let close = self.syntax.map_or("", |syntax| syntax.spelling(Tag::Close));
                self.lacks_close_tag = !block.pending_text.trim_end().ends_with(close);
                self.block = None;
                self.text.drop_padding();
            }
        }
        self.break_block();
        self.text.flush(&mut self.calls.events);
        std::mem::take(&mut self.calls.events)
    }
}
