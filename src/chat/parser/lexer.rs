//! Cuts output into letters and tags. A marker that has a token of its own is a tag only as that token.

use super::syntax::{Piece, Tag};

#[derive(Default)]
pub struct Lexer {
    pub tags: Vec<(Tag, &'static str)>,
    /// The markers that have a token of their own.
    pub own_tokens: Vec<String>,
    /// What may yet become a marker.
    pending: String,
}

impl Lexer {
    pub fn push(&mut self, text: &str) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for letter in text.chars() {
            self.pending.push(letter);
            while !self.pending.is_empty() {
                match self.marker_ahead() {
                    Some((tag, marker)) if marker == self.pending => {
                        pieces.push(Piece::Tag(tag));
                        self.pending.clear();
                    }
                    Some(_) => break,
                    None => pieces.push(Piece::Letter(self.pending.remove(0))),
                }
            }
        }
        pieces
    }

    pub fn push_marker(&mut self, marker: &str) -> Vec<Piece> {
        let Some(&(tag, _)) = self.tags.iter().find(|(_, text)| *text == marker) else {
            return self.push(marker);
        };
        let mut pieces = self.flush();
        pieces.push(Piece::Tag(tag));
        pieces
    }

    pub fn flush(&mut self) -> Vec<Piece> {
        self.pending.drain(..).map(Piece::Letter).collect()
    }

    /// A marker that may be spelled, and that starts with the pending text.
    fn marker_ahead(&self) -> Option<(Tag, &'static str)> {
        let has_token = |marker: &str| self.own_tokens.iter().any(|own| own == marker);
        self.tags.iter().copied().find(|(_, marker)| marker.starts_with(&self.pending) && !has_token(marker))
    }
}
