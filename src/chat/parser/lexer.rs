//! Cuts output into characters and tags. A marker that has a token of its own is a tag only as that token.

use super::syntax::{Lexeme, Tag};

#[derive(Default)]
pub struct Lexer {
    pub tags: Vec<(Tag, &'static str)>,
    /// The markers that have a token of their own.
    pub own_tokens: Vec<String>,
    /// The text that may yet become a marker.
    pending: String,
}

impl Lexer {
    pub fn push(&mut self, text: &str) -> Vec<Lexeme> {
        let mut lexemes = Vec::new();
        for ch in text.chars() {
            self.pending.push(ch);
            while !self.pending.is_empty() {
                match self.marker_ahead() {
                    Some((tag, marker)) if marker == self.pending => {
                        lexemes.push(Lexeme::Tag(tag));
                        self.pending.clear();
                    }
                    Some(_) => break,
                    None => lexemes.push(Lexeme::Char(self.pending.remove(0))),
                }
            }
        }
        lexemes
    }

    pub fn push_marker(&mut self, marker: &str) -> Vec<Lexeme> {
        let Some(&(tag, _)) = self.tags.iter().find(|(_, text)| *text == marker) else {
            return self.push(marker);
        };
        let mut lexemes = self.flush();
        lexemes.push(Lexeme::Tag(tag));
        lexemes
    }

    pub fn flush(&mut self) -> Vec<Lexeme> {
        self.pending.drain(..).map(Lexeme::Char).collect()
    }

    /// A marker that may be spelled, and that starts with the pending text.
    fn marker_ahead(&self) -> Option<(Tag, &'static str)> {
        let has_token = |marker: &str| self.own_tokens.iter().any(|own| own == marker);
        self.tags.iter().copied().find(|(_, marker)| marker.starts_with(&self.pending) && !has_token(marker))
    }
}
