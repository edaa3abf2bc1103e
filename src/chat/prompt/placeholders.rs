//! What the renderer passes through a template in place of text, and resolves in its output.

use std::sync::Arc;

use crate::chat::ledger::SampledReply;
use crate::chat::template::escape::{placeholder, split_placeholders};
use crate::images::Image;

pub enum Placeholder {
    /// The start of the message with this index.
    Offset(usize),
    /// A reply of ours, as it was sampled.
    Replay(Arc<SampledReply>),
    Image(Image),
    /// Text that the template would not have shown.
    Paste(String),
    /// The prompt ends here.
    End,
}

/// What the placeholders in a template's output stand for, by number.
#[derive(Default)]
pub struct Placeholders(Vec<Placeholder>);

impl Placeholders {
    /// The text of a new placeholder with this meaning.
    pub fn add(&mut self, meaning: Placeholder) -> String {
        self.0.push(meaning);
        placeholder(self.0.len() - 1)
    }

    pub fn get(&self, number: usize) -> Option<&Placeholder> {
        self.0.get(number)
    }

    /// The text without the placeholders that only mark where messages start.
    pub fn without_offsets(&self, text: &str) -> String {
        let (first, rest) = split_placeholders(text);
        let mut plain = first.to_owned();
        for (number, after) in rest {
            if !matches!(self.get(number), Some(Placeholder::Offset(_))) {
                plain += &placeholder(number);
            }
            plain += after;
        }
        plain
    }
}
