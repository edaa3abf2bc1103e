//! Calls whose keys and raw values stand between tags: GLM's, MiniMax's and Qwen3.5's.
//!
//! A call is repaired only if it has one kind of tag error, and none of its later values holds a tag. Anything
//! more could be read in two ways.

use super::emitter::{BlockStatus, CallEmitter, MAX_NAME_BYTES, is_word};
use super::raw_value::{RawValue, Recognition, ValueStatus, judge_key, key_text, unquote};
use crate::chat::parser::syntax::{CallSyntax, Lexeme, Tag};

enum TaggedState {
    BetweenCalls,
    Name,
    BetweenValues,
    Key,
    AfterKey(String),
    /// A newline here is layout.
    BeforeValue,
    Value(RawValue),
}

#[derive(Clone, Copy, PartialEq)]
enum TagError {
    Missing(Tag),
    /// Another tag stands in this one's place.
    Replaced(Tag),
    Stray,
}

pub struct TaggedReader {
    syntax: CallSyntax,
    is_constrained: bool,
    state: TaggedState,
    /// The text since the last tag, outside values.
    text: String,
    /// Whether the model puts its tags on lines of their own.
    is_spaced: bool,
    error: Option<TagError>,
    has_called: bool,
}

impl TaggedReader {
    /// `is_constrained` says that a grammar holds the call.
    pub fn new(syntax: CallSyntax, is_constrained: bool) -> Self {
        Self {
            syntax,
            is_constrained,
            state: if syntax.has_elements() { TaggedState::BetweenCalls } else { TaggedState::Name },
            text: String::new(),
            is_spaced: syntax.has_elements(),
            error: None,
            has_called: false,
        }
    }

    pub fn read(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> BlockStatus {
        self.advance(lexeme, calls).unwrap_or(BlockStatus::Broken)
    }

    /// Reads the end of the model's turn inside the block. Returns whether the block has one reading.
    pub fn read_turn_end(&mut self, calls: &mut CallEmitter) -> bool {
        self.close_at_turn_end(calls).is_some()
    }

    /// Whether `held`, another opening tag and what has followed it, stands for a key's tag and the key.
    pub fn judge_mistagged_key(&mut self, held: &[Lexeme], calls: &mut CallEmitter) -> Recognition {
        let [Lexeme::Tag(Tag::Open | Tag::Call | Tag::Value), after @ ..] = held else {
            return Recognition::No;
        };
        if self.is_constrained || after.len() > 2 * MAX_NAME_BYTES {
            return Recognition::No;
        }
        let ends_glm_name = matches!(self.state, TaggedState::Name) && !self.syntax.has_elements();
        if ends_glm_name && calls.is_declared(self.text.trim()) {
            self.is_spaced = self.text.trim_start().contains('\n');
            self.take_name(calls);
        }
        let is_key_due = match &self.state {
            TaggedState::BetweenValues => self.text.trim().is_empty(),
            TaggedState::Value(value) => value.may_be_closed(),
            _ => false,
        };
        match judge_key(self.syntax, after, calls) {
            _ if !is_key_due => Recognition::No,
            // A key that is also a tool's name may as well start the next call.
            Recognition::Yes if calls.is_declared(&key_text(self.syntax, after).0) => Recognition::No,
            recognition => recognition,
        }
    }

    /// Reads the tag that was judged to stand for a key's.
    pub fn read_as_key_tag(&mut self, calls: &mut CallEmitter) -> BlockStatus {
        match self.repair(TagError::Replaced(Tag::Key)) {
            Some(()) => self.read(Lexeme::Tag(Tag::Key), calls),
            None => BlockStatus::Broken,
        }
    }

    fn close_at_turn_end(&mut self, calls: &mut CallEmitter) -> Option<()> {
        if let TaggedState::Value(value) = &mut self.state {
            let has_markup = value.has_markup;
            let status = value.read_turn_end(calls);
            require(!has_markup)?;
            if self.follow_value(status, has_markup, calls)? == BlockStatus::Closed {
                return Some(());
            }
        }
        if matches!(self.state, TaggedState::Name) && !self.syntax.has_elements() {
            self.take_name(calls)?;
        }
        match self.state {
            TaggedState::BetweenCalls => require(self.has_called),
            TaggedState::BetweenValues => self.end_unclosed_call(calls),
            _ => None,
        }
    }

    /// Reads a lexeme. `None` if the call is broken.
    fn advance(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> Option<BlockStatus> {
        match (&mut self.state, lexeme) {
            (TaggedState::Value(value), _) => {
                let status = value.read(lexeme, calls);
                let has_markup = value.has_markup;
                self.follow_value(status, has_markup, calls)
            }
            (TaggedState::BeforeValue, _) => {
                self.state =
                    TaggedState::Value(RawValue::new(self.syntax, self.is_spaced, self.is_constrained));
                if lexeme == Lexeme::Char('\n') {
                    Some(BlockStatus::More)
                } else {
                    self.advance(lexeme, calls)
                }
            }
            _ if self.syntax.has_elements() => self.read_element(lexeme, calls),
            _ => self.read_glm(lexeme, calls),
        }
    }

    fn follow_value(
        &mut self,
        status: ValueStatus,
        has_markup: bool,
        calls: &mut CallEmitter,
    ) -> Option<BlockStatus> {
        let (was_closed, rest) = match status {
            ValueStatus::More => return Some(BlockStatus::More),
            ValueStatus::Broken => return None,
            ValueStatus::Ended { was_closed, rest } => (was_closed, rest),
        };
        if !was_closed {
            self.repair(TagError::Missing(Tag::ValueEnd))?;
        }
        require(self.error.is_none() || !has_markup)?;
        self.state = TaggedState::BetweenValues;
        self.replay(rest, calls)
    }

    fn replay(
        &mut self,
        lexemes: impl IntoIterator<Item = Lexeme>,
        calls: &mut CallEmitter,
    ) -> Option<BlockStatus> {
        let mut status = BlockStatus::More;
        for lexeme in lexemes {
            if status == BlockStatus::More {
                status = self.advance(lexeme, calls)?;
            }
        }
        Some(status)
    }

    fn read_glm(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> Option<BlockStatus> {
        if let TaggedState::AfterKey(key) = &self.state {
            let key = key.clone();
            return self.read_after_key(&key, lexeme, calls);
        }
        let tag = match lexeme {
            Lexeme::Char(ch) => return self.collect(ch),
            Lexeme::Tag(tag) => tag,
        };
        if matches!(self.state, TaggedState::Name) {
            if tag == Tag::Open && self.text.trim().is_empty() {
                return Some(BlockStatus::More);
            }
            self.is_spaced = self.text.trim_start().contains('\n');
            if tag == Tag::KeyEnd && !calls.is_declared(self.text.trim()) {
                self.take_name_before_key(calls)?;
            } else {
                self.take_name(calls)?;
            }
        }
        let text = std::mem::take(&mut self.text);
        let text = text.trim();
        match (&self.state, tag, text.is_empty()) {
            (TaggedState::BetweenValues | TaggedState::Key, Tag::Key, true) => self.state = TaggedState::Key,
            (TaggedState::BetweenValues, Tag::Close, true) => {
                calls.end()?;
                return Some(BlockStatus::Closed);
            }
            (TaggedState::BetweenValues, Tag::Open, true) => {
                self.end_unclosed_call(calls)?;
                return Some(BlockStatus::Reopened);
            }
            (TaggedState::BetweenValues, Tag::KeyEnd, false) => {
                self.repair(TagError::Missing(Tag::Key))?;
                self.state = TaggedState::AfterKey(text.to_owned());
            }
            (TaggedState::BetweenValues, Tag::KeyEnd | Tag::ValueEnd, true) => {
                self.repair(TagError::Stray)?
            }
            (TaggedState::Key, Tag::KeyEnd, false) => self.state = TaggedState::AfterKey(text.to_owned()),
            (TaggedState::Key, Tag::Key | Tag::ValueEnd, false) if calls.expects(text) => {
                self.repair(TagError::Replaced(Tag::KeyEnd))?;
                self.state = TaggedState::AfterKey(text.to_owned());
            }
            (TaggedState::Key, Tag::Value, false) => {
                self.repair(TagError::Missing(Tag::KeyEnd))?;
                self.start_value(text, calls)?;
            }
            _ => return None,
        }
        Some(BlockStatus::More)
    }

    fn read_after_key(&mut self, key: &str, lexeme: Lexeme, calls: &mut CallEmitter) -> Option<BlockStatus> {
        match lexeme {
            Lexeme::Char(ch) if ch.is_whitespace() => return self.collect(ch),
            Lexeme::Tag(Tag::KeyEnd) => self.repair(TagError::Stray)?,
            Lexeme::Tag(Tag::Value) => {
                self.text.clear();
                self.start_value(key, calls)?;
            }
            Lexeme::Tag(Tag::Key) => {
                self.repair(TagError::Replaced(Tag::Value))?;
                self.text.clear();
                self.start_value(key, calls)?;
            }
            Lexeme::Char(_) | Lexeme::Tag(Tag::ValueEnd) => {
                self.repair(TagError::Missing(Tag::Value))?;
                self.start_value(key, calls)?;
                let space = std::mem::take(&mut self.text);
                let layout = usize::from(self.is_spaced && space.starts_with('\n'));
                return self.replay(space[layout..].chars().map(Lexeme::Char).chain([lexeme]), calls);
            }
            Lexeme::Tag(_) => return None,
        }
        Some(BlockStatus::More)
    }

    fn read_element(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> Option<BlockStatus> {
        match (&self.state, lexeme) {
            (TaggedState::Name, Lexeme::Char('>')) => {
                // Under a key's tag, any other name may be an argument whose call is missing.
                require(
                    self.error != Some(TagError::Replaced(Tag::Call))
                        || calls.is_declared(unquote(&self.text)),
                )?;
                self.take_name(calls)?;
            }
            (TaggedState::Name, Lexeme::Tag(Tag::Key | Tag::CallEnd))
                if calls.is_declared(unquote(&self.text)) =>
            {
                self.take_name(calls)?;
                self.repair(TagError::Missing(Tag::Call))?;
                return self.read_element(lexeme, calls);
            }
            (TaggedState::Key, Lexeme::Char('>')) => {
                let key = std::mem::take(&mut self.text);
                self.start_value(unquote(&key), calls)?;
            }
            (TaggedState::Name | TaggedState::Key, Lexeme::Char(ch)) => return self.collect(ch),
            _ if lexeme.is_space() => {}
            (TaggedState::BetweenCalls, Lexeme::Tag(Tag::Call)) => self.state = TaggedState::Name,
            (TaggedState::BetweenCalls, Lexeme::Tag(Tag::Key)) if !self.has_called => {
                self.repair(TagError::Replaced(Tag::Call))?;
                self.state = TaggedState::Name;
            }
            (TaggedState::BetweenCalls, Lexeme::Tag(Tag::Close)) if self.has_called => {
                return Some(BlockStatus::Closed);
            }
            (TaggedState::BetweenCalls, Lexeme::Tag(Tag::Open)) if self.has_called => {
                return Some(BlockStatus::Reopened);
            }
            (TaggedState::BetweenCalls, Lexeme::Tag(Tag::Open)) => {}
            (TaggedState::BetweenCalls, Lexeme::Tag(Tag::CallEnd)) if self.has_called => {}
            (TaggedState::BetweenValues, Lexeme::Tag(Tag::Key)) => self.state = TaggedState::Key,
            (TaggedState::BetweenValues, Lexeme::Tag(Tag::CallEnd)) => {
                // After an error, the tag may be the last call's, and this call's arguments may be yet to come.
                require(self.error.is_none() || calls.has_arguments() || calls.takes_no_arguments())?;
                self.end_call(calls)?;
                self.error = None;
            }
            (TaggedState::BetweenValues, Lexeme::Tag(Tag::ValueEnd)) if calls.takes_no_arguments() => {
                self.repair(TagError::Stray)?;
            }
            // Without arguments, a second opening tag may be the first one said twice.
            (TaggedState::BetweenValues, Lexeme::Tag(Tag::Call)) if !calls.has_arguments() => return None,
            (TaggedState::BetweenValues, Lexeme::Tag(Tag::Call | Tag::Close | Tag::Open)) => {
                self.end_unclosed_call(calls)?;
                return self.read_element(lexeme, calls);
            }
            _ => return None,
        }
        Some(BlockStatus::More)
    }

    fn collect(&mut self, ch: char) -> Option<BlockStatus> {
        self.text.push(ch);
        let is_prose = matches!(self.state, TaggedState::Name) && self.text.split_whitespace().count() > 2;
        require(!is_prose && self.text.len() <= 2 * MAX_NAME_BYTES)?;
        Some(BlockStatus::More)
    }

    fn take_name(&mut self, calls: &mut CallEmitter) -> Option<()> {
        let text = std::mem::take(&mut self.text);
        let name = if self.syntax.has_elements() { unquote(&text) } else { text.trim() };
        require(calls.is_name(name))?;
        calls.set_name(name)?;
        self.state = TaggedState::BetweenValues;
        Some(())
    }

    /// Splits `cat path` or `catpath` into name and key, and leaves the key as the current text.
    fn take_name_before_key(&mut self, calls: &mut CallEmitter) -> Option<()> {
        let text = std::mem::take(&mut self.text);
        let text = text.trim();
        let (name, key) = text.split_once(char::is_whitespace).or_else(|| calls.split_name_and_key(text))?;
        require(is_word(key.trim()))?;
        self.text = name.to_owned();
        self.take_name(calls)?;
        self.text = key.to_owned();
        Some(())
    }

    fn start_value(&mut self, key: &str, calls: &mut CallEmitter) -> Option<()> {
        require(calls.is_key(key))?;
        calls.start_value(key);
        self.state = match self.syntax {
            CallSyntax::Function => TaggedState::BeforeValue,
            _ => TaggedState::Value(RawValue::new(self.syntax, self.is_spaced, self.is_constrained)),
        };
        Some(())
    }

    fn end_call(&mut self, calls: &mut CallEmitter) -> Option<()> {
        calls.end()?;
        self.state = TaggedState::BetweenCalls;
        self.has_called = true;
        Some(())
    }

    fn end_unclosed_call(&mut self, calls: &mut CallEmitter) -> Option<()> {
        require(self.text.trim().is_empty() && calls.could_end())?;
        self.repair(TagError::Missing(Tag::CallEnd))?;
        self.end_call(calls)
    }

    fn repair(&mut self, error: TagError) -> Option<()> {
        require(*self.error.get_or_insert(error) == error)
    }
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
