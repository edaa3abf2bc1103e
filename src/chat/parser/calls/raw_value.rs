//! Finds the end of an argument's raw value.
//!
//! Values are not escaped, so one may hold any tag. A closing tag ends the value only if the call goes on
//! after it as a call does. Until that is clear, the tag and what follows are held back.

use super::emitter::{CallEmitter, MAX_NAME_BYTES};
use crate::chat::parser::syntax::{CallSyntax, Lexeme, Tag};

pub enum ValueStatus {
    More,
    /// The value is over, and these lexemes followed it.
    Ended {
        was_closed: bool,
        rest: Vec<Lexeme>,
    },
    /// The value has two readings.
    Broken,
}

/// Whether some lexemes are what they seem to be. `Maybe` waits for more.
#[derive(PartialEq)]
pub enum Recognition {
    Yes,
    Maybe,
    No,
}

pub struct RawValue {
    syntax: CallSyntax,
    /// Whether the model starts a new line after each value.
    is_spaced: bool,
    /// Whether a grammar holds the call, so that no tag can be missing.
    is_constrained: bool,
    text: String,
    /// How much of the text has gone out.
    written: usize,
    /// A tag, and what has followed it.
    held: Vec<Lexeme>,
    /// Whether the text spells any tag of a call.
    pub has_markup: bool,
    /// Whether the text has opened a value of its own, to which the next closing tag belongs.
    has_inner_value: bool,
}

impl RawValue {
    pub fn new(syntax: CallSyntax, is_spaced: bool, is_constrained: bool) -> Self {
        Self {
            syntax,
            is_spaced,
            is_constrained,
            text: String::new(),
            written: 0,
            held: Vec::new(),
            has_markup: false,
            has_inner_value: false,
        }
    }

    pub fn read(&mut self, lexeme: Lexeme, calls: &mut CallEmitter) -> ValueStatus {
        self.held.push(lexeme);
        while !self.held.is_empty() {
            match self.judge(calls) {
                Recognition::Yes => return self.end(calls),
                Recognition::Maybe => break,
                Recognition::No if self.is_doubled_end(calls) => drop(self.held.remove(0)),
                Recognition::No if self.is_ambiguous_end() => return ValueStatus::Broken,
                Recognition::No => self.take_as_text(calls),
            }
        }
        ValueStatus::More
    }

    /// Reads the end of the model's turn. The value is over if only closing tags are held.
    pub fn read_turn_end(&mut self, calls: &mut CallEmitter) -> ValueStatus {
        let mut non_space = self.held.iter().filter(|lexeme| !lexeme.is_space());
        match non_space.next_back() {
            Some(Lexeme::Tag(Tag::ValueEnd | Tag::Close)) => self.end(calls),
            _ => ValueStatus::Broken,
        }
    }

    fn judge(&self, calls: &CallEmitter) -> Recognition {
        let [Lexeme::Tag(first), after @ ..] = &self.held[..] else { return Recognition::No };
        if after.len() > 2 * MAX_NAME_BYTES {
            return Recognition::No;
        }
        let non_space: Vec<Lexeme> = after.iter().copied().filter(|lexeme| !lexeme.is_space()).collect();
        let has_elements = self.syntax.has_elements();
        // Where the text has tags of its own, a missing one leaves more than one reading.
        let may_repair = !self.has_markup && !self.is_constrained;
        match (first, &non_space[..]) {
            (Tag::ValueEnd, _) if self.has_inner_value => Recognition::No,
            (Tag::ValueEnd, []) => Recognition::Maybe,
            (Tag::ValueEnd, [Lexeme::Tag(Tag::Key | Tag::CallEnd)]) => Recognition::Yes,
            (Tag::ValueEnd, [Lexeme::Tag(Tag::Close)]) if !has_elements => Recognition::Yes,
            _ if !may_repair => Recognition::No,
            (Tag::ValueEnd, [Lexeme::Tag(Tag::Close | Tag::Call | Tag::Open)]) => Recognition::Yes,
            (Tag::ValueEnd, _) if !has_elements => judge_key(self.syntax, after, calls),
            (Tag::Key, _) => judge_key(self.syntax, after, calls),
            (Tag::Close, []) if !has_elements => Recognition::Maybe,
            (Tag::CallEnd, [] | [Lexeme::Tag(Tag::Close)]) => Recognition::Maybe,
            _ => Recognition::No,
        }
    }

    /// Whether the value's closing tag has come, and a tag error after that could be repaired.
    pub fn may_be_closed(&self) -> bool {
        let mut non_space = self.held.iter().filter(|lexeme| !lexeme.is_space());
        non_space.next() == Some(&Lexeme::Tag(Tag::ValueEnd))
            && non_space.next().is_none()
            && !self.has_markup
    }

    /// Whether two closing tags follow a value that cannot be a string.
    fn is_doubled_end(&self, calls: &CallEmitter) -> bool {
        self.held == [Lexeme::Tag(Tag::ValueEnd); 2] && !self.has_inner_value && !calls.value_may_be_string()
    }

    /// Whether a closing tag closes nothing in the text, and stands where a real one would: the value may as
    /// well have ended here, with a tag error after it.
    fn is_ambiguous_end(&self) -> bool {
        let opener = if self.syntax.has_elements() { "<parameter" } else { self.syntax.spelling(Tag::Value) };
        matches!(
            self.held[..],
            [Lexeme::Tag(Tag::ValueEnd), Lexeme::Tag(Tag::ValueEnd) | Lexeme::Char('\n'), ..]
        ) && !self.is_constrained
            && !self.text.contains(opener)
    }

    fn take_as_text(&mut self, calls: &mut CallEmitter) {
        let lexeme = self.held.remove(0);
        let opener = if self.syntax.has_elements() { Tag::Key } else { Tag::Value };
        if lexeme == Lexeme::Tag(opener) {
            self.has_inner_value = !self.is_constrained;
        } else if lexeme == Lexeme::Tag(Tag::ValueEnd) {
            self.has_inner_value = false;
        }
        lexeme.write(self.syntax, &mut self.text);
        self.has_markup |= self.syntax.tags().iter().any(|(_, marker)| self.text.ends_with(marker));
        // The last newlines may turn out to be layout.
        self.write_all_but(2, calls);
    }

    fn end(&mut self, calls: &mut CallEmitter) -> ValueStatus {
        let mut rest = std::mem::take(&mut self.held);
        let was_closed = rest[0] == Lexeme::Tag(Tag::ValueEnd);
        if was_closed {
            rest.remove(0);
        }
        let before_tag = usize::from(self.syntax == CallSyntax::Function);
        let after_missing_tag = usize::from(self.is_spaced && !was_closed);
        self.write_all_but(before_tag + after_missing_tag, calls);
        calls.end_value().map_or(ValueStatus::Broken, |()| ValueStatus::Ended { was_closed, rest })
    }

    fn write_all_but(&mut self, newlines: usize, calls: &mut CallEmitter) {
        let mut text = &self.text[self.written..];
        for _ in 0..newlines {
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        calls.write_value(text);
        self.written += text.len();
    }
}

/// Whether these lexemes are a key that the call has yet to give, with its end.
pub fn judge_key(syntax: CallSyntax, lexemes: &[Lexeme], calls: &CallEmitter) -> Recognition {
    match key_text(syntax, lexemes) {
        (key, true) if calls.expects(&key) => Recognition::Yes,
        (key, false) if calls.expects_key_starting(&key) => Recognition::Maybe,
        _ => Recognition::No,
    }
}

/// The key that these lexemes spell, and whether its end is among them.
pub fn key_text(syntax: CallSyntax, lexemes: &[Lexeme]) -> (String, bool) {
    let key_end = if syntax.has_elements() { Lexeme::Char('>') } else { Lexeme::Tag(Tag::KeyEnd) };
    let whole = lexemes.strip_suffix(&[key_end]);
    let mut key = String::new();
    for lexeme in whole.unwrap_or(lexemes) {
        lexeme.write(syntax, &mut key);
    }
    (unquote(&key).to_owned(), whole.is_some())
}

/// A name without the space and quotes around it.
pub fn unquote(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}
