//! Decides, lexeme by lexeme, what is reasoning, what is answer, and what is a call.

use super::{GrammarScope, LastBlock, Parser};
use crate::Event;
use crate::chat::parser::calls::{BlockStatus, CallBlock, Recognition, TentativeCalls, UntaggedCalls};
use crate::chat::parser::syntax::{CallSyntax, Lexeme, Phase, THINK_CLOSE, THINK_OPEN, Tag};

impl Parser {
    pub(super) fn read_all(&mut self, lexemes: Vec<Lexeme>) -> Vec<Event> {
        for lexeme in lexemes {
            self.read(lexeme);
        }
        std::mem::take(&mut self.calls.events)
    }

    pub(super) fn read(&mut self, lexeme: Lexeme) {
        self.lookahead.push(lexeme);
        let recognition = match &mut self.block {
            Some(block) => block.judge_mistagged_key(&self.lookahead, &mut self.calls),
            None => Recognition::No,
        };
        if recognition != Recognition::Maybe {
            self.release_lookahead(recognition == Recognition::Yes);
        }
    }

    pub(super) fn release_lookahead(&mut self, is_key: bool) {
        let mut lexemes = std::mem::take(&mut self.lookahead).into_iter();
        let Some(first) = lexemes.next() else { return };
        if !is_key {
            self.read_as_written(first);
        } else if !self.block.as_mut().is_some_and(|block| block.read_as_key_tag(first, &mut self.calls)) {
            self.break_block();
            self.show(first);
        }
        for lexeme in lexemes {
            self.read(lexeme);
        }
    }

    fn read_as_written(&mut self, lexeme: Lexeme) {
        if let Some(tag) = self.maybe_quoted_tag.take()
            && self.text.last_quote.map(Lexeme::Char) == Some(lexeme)
        {
            self.show(Lexeme::Tag(tag));
        }
        if self.may_quote_think_end {
            self.settle_think_end(lexeme == Lexeme::Char('`'));
        }
        if self.hold_untagged(lexeme) {
            return;
        }
        if let Some(mut tentative) = self.tentative.take() {
            if tentative.hold(lexeme) {
                self.blocks += usize::from(lexeme == Lexeme::Tag(Tag::Open));
                self.tentative = Some(tentative);
                return;
            }
            self.dismiss(tentative);
        }
        if self.block.is_none() || !self.read_in_block(lexeme) {
            self.read_in_text(lexeme);
        }
    }

    /// Returns whether the lexeme may be part of calls that lack their tags.
    fn hold_untagged(&mut self, lexeme: Lexeme) -> bool {
        let Some(untagged) = &mut self.untagged else { return false };
        // No grammar constrains an untagged call, so a request with a grammar needs a validator for it.
        let may_call =
            |name: &str| self.scope == GrammarScope::None || self.calls.validators.tools.contains_key(name);
        let is_held = untagged.hold(lexeme, &self.calls, may_call);
        if !is_held {
            self.dismiss_untagged();
        }
        is_held
    }

    pub(super) fn dismiss_untagged(&mut self) {
        for lexeme in self.untagged.take().unwrap_or_default().held {
            self.show(lexeme);
        }
    }

    fn may_start_untagged(&self) -> bool {
        let is_at_start = !self.text.has_begun && self.calls.started == 0;
        is_at_start && self.syntax == Some(CallSyntax::Json) && self.scope != GrammarScope::Answer
    }

    /// Returns whether the lexeme belonged to the block.
    pub(super) fn read_in_block(&mut self, lexeme: Lexeme) -> bool {
        let Some(block) = &mut self.block else { return false };
        let ended = self.calls.ended;
        let status = block.read(lexeme, &mut self.calls);
        if self.calls.ended > ended {
            self.text.drop_padding();
        }
        match status {
            BlockStatus::More => {}
            BlockStatus::Closed => {
                self.block = None;
                self.last_block = LastBlock::Whole;
            }
            BlockStatus::Reopened => self.start_block(Tag::Open),
            BlockStatus::Broken => self.break_block(),
        }
        status != BlockStatus::Broken
    }

    fn read_in_text(&mut self, lexeme: Lexeme) {
        match (self.text.phase, lexeme) {
            (Phase::Undecided, _) if lexeme.is_space() => {}
            (Phase::Undecided, Lexeme::Tag(Tag::Think)) => self.text.phase = Phase::Reasoning,
            (Phase::Undecided, _) => {
                self.text.start_answer();
                self.read_in_text(lexeme);
            }
            (Phase::Reasoning, Lexeme::Tag(Tag::ThinkEnd)) => {
                self.may_quote_think_end =
                    self.text.has_just_opened_code() && self.scope != GrammarScope::Answer;
                if !self.may_quote_think_end {
                    self.text.start_answer();
                }
            }
            // The prompt has opened the reasoning already.
            (Phase::Reasoning, Lexeme::Tag(Tag::Think)) if !self.text.has_begun => {}
            (Phase::Answer, Lexeme::Tag(tag @ (Tag::Think | Tag::ThinkEnd))) => {
                self.read_think_tag_in_answer(tag)
            }
            (Phase::Reasoning, Lexeme::Tag(Tag::Open)) if self.scope != GrammarScope::Answer => {
                self.start_tentative(Tag::Open);
            }
            (Phase::Answer, Lexeme::Tag(Tag::Open))
                if self.has_leaked_call_text || self.text.is_in_code() =>
            {
                self.start_tentative(Tag::Open);
            }
            (Phase::Answer, Lexeme::Tag(Tag::Open)) => self.start_block(Tag::Open),
            // The block's own tag is missing.
            (Phase::Answer, Lexeme::Tag(Tag::Call))
                if self.scope == GrammarScope::None && !self.has_leaked_call_text =>
            {
                self.start_tentative(Tag::Call);
            }
            (Phase::Answer, Lexeme::Char('{')) if self.may_start_untagged() => {
                self.untagged = Some(UntaggedCalls::default());
                if !self.hold_untagged(lexeme) {
                    self.show(lexeme);
                }
            }
            // The closing tag is doubled.
            (Phase::Answer, Lexeme::Tag(Tag::Close)) if self.last_block == LastBlock::Whole => {}
            _ => self.show(lexeme),
        }
    }

    /// A think tag in the answer is text only where it is quoted, or where a grammar has put it.
    fn read_think_tag_in_answer(&mut self, tag: Tag) {
        let is_at_start = !self.text.has_begun && self.calls.started == 0;
        if self.shows_think_tags || self.scope == GrammarScope::Answer || self.text.is_in_code() {
            self.show(Lexeme::Tag(tag));
        } else if tag == Tag::Think && is_at_start {
            self.text.phase = Phase::Reasoning;
        } else if self.text.last_quote.is_some() {
            self.maybe_quoted_tag = Some(tag);
        }
    }

    pub(super) fn settle_think_end(&mut self, is_quoted: bool) {
        self.may_quote_think_end = false;
        if is_quoted {
            self.show(Lexeme::Tag(Tag::ThinkEnd));
        } else {
            self.text.start_answer();
        }
    }

    pub(super) fn show(&mut self, lexeme: Lexeme) {
        let mut buffer = [0; 4];
        let text = match lexeme {
            Lexeme::Char(ch) => ch.encode_utf8(&mut buffer),
            Lexeme::Tag(Tag::Think) => THINK_OPEN,
            Lexeme::Tag(Tag::ThinkEnd) => THINK_CLOSE,
            Lexeme::Tag(tag) => {
                self.note_stray(tag);
                self.syntax.map_or("", |syntax| syntax.spelling(tag))
            }
        };
        if self.last_block == LastBlock::Whole && !lexeme.is_space() {
            self.last_block = LastBlock::None;
        }
        self.text.show(text, &mut self.calls.events);
    }

    /// Notes a call's tag that is shown as text.
    fn note_stray(&mut self, tag: Tag) {
        if self.text.phase != Phase::Answer || self.text.is_in_code() {
            return;
        }
        if tag == Tag::Close {
            self.broken_calls += usize::from(self.last_block != LastBlock::Broken);
            self.last_block = LastBlock::None;
        } else if tag != Tag::Open {
            self.has_leaked_call_text = true;
        }
    }

    pub(super) fn start_block(&mut self, opener: Tag) {
        let is_constrained = self.scope != GrammarScope::None;
        self.block =
            self.syntax.map(|syntax| CallBlock::new(syntax, opener, is_constrained, &mut self.calls));
        self.blocks += 1;
    }

    pub(super) fn break_block(&mut self) {
        let Some(block) = self.block.take() else { return };
        self.has_leaked_call_text |= self.calls.abandon();
        self.text.show_call(&block.pending_text, &mut self.calls.events);
        self.broken_calls += 1;
        self.last_block = LastBlock::Broken;
    }

    fn start_tentative(&mut self, opener: Tag) {
        let is_in_reasoning = self.text.phase == Phase::Reasoning;
        self.tentative =
            self.syntax.map(|syntax| TentativeCalls::new(syntax, opener, is_in_reasoning, &self.calls));
        self.blocks += 1;
    }

    /// Shows what was held as the text that it was.
    pub(super) fn dismiss(&mut self, tentative: TentativeCalls) {
        for lexeme in tentative.held {
            if lexeme == Lexeme::Tag(Tag::ThinkEnd) && self.text.phase == Phase::Reasoning {
                self.text.start_answer();
            } else {
                self.show(lexeme);
            }
        }
    }
}
