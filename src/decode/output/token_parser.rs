//! Turns a reply's tokens into events, so that the parser knows which markers were tokens of their own.

use super::utf8::Utf8Stream;
use crate::decode::Vocabulary;
use crate::{Event, Finish, Parser};

pub struct TokenParser {
    pub parser: Parser,
    utf8: Utf8Stream,
}

impl TokenParser {
    pub fn new(parser: Parser, vocabulary: &Vocabulary) -> Self {
        let parser = parser.with_marker_tokens(vocabulary.markers.values().copied());
        Self { parser, utf8: Utf8Stream::default() }
    }

    pub fn read(&mut self, token: u32, vocabulary: &Vocabulary) -> Vec<Event> {
        let Some(marker) = vocabulary.markers.get(&token) else {
            return self.parser.push(&self.utf8.push(vocabulary.shown_bytes(token)));
        };
        let mut events = self.parser.push(&self.utf8.finish());
        events.extend(self.parser.push_marker(marker));
        events
    }

    pub fn finish(&mut self, reason: &Finish) -> Vec<Event> {
        let mut events = self.parser.push(&self.utf8.finish());
        events.extend(self.parser.finish_for(reason));
        events
    }
}

/// The part of a reply before the last `stop` in it: how many whole tokens, and the text after them.
pub fn cut_before(stop: &str, tokens: &[u32], vocabulary: &Vocabulary) -> Option<(usize, String)> {
    let mut utf8 = Utf8Stream::default();
    let mut text = String::new();
    // The lengths of tokens and text, wherever the text ends in a whole character.
    let mut boundaries = vec![(0, 0)];
    for (count, &token) in (1..).zip(tokens) {
        text += &utf8.push(vocabulary.shown_bytes(token));
        if utf8.is_empty() {
            boundaries.push((count, text.len()));
        }
    }
    let cut = text.rfind(stop)?;
    let &(count, start) = boundaries.iter().rfind(|&&(_, length)| length <= cut)?;
    Some((count, text[start..cut].to_owned()))
}
