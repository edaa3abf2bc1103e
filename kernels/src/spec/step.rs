//! One forward pass: a flat, ragged batch of tokens. Prefill, decode and mixed batches are all this.

use std::ops::Range;

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// The KV that one token stores in a layer: `heads` rows of `width` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowShape {
    pub heads: usize,
    pub width: usize,
}

#[derive(Default)]
pub struct Step {
    tokens: Vec<u32>,
    spans: Vec<Span>,
    outputs: Vec<u32>,
}

/// One sequence's part of a step.
pub struct Span {
    /// The rows of the step that hold the span's tokens.
    pub(crate) rows: Range<usize>,
    /// The position of the span's first token; all earlier ones are cached.
    pub(crate) start: usize,
    pages: Vec<u32>,
    pub(crate) state: StateSlots,
}

/// Where a span's recurrent state comes from, and where it goes.
///
/// A step never writes a slot that it reads. So a failed step can run again, and sequences can share a slot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateSlots {
    /// The slot with the state before the span's first token. Without one, that state is zero.
    pub from: Option<u32>,
    /// The states to save, in rising order of `tokens`.
    pub saves: Vec<StateSave>,
}

/// The state after a span's first `tokens` tokens is written to `slot`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSave {
    pub tokens: usize,
    pub slot: u32,
}

impl Step {
    /// Adds a sequence's next tokens, and asks for the logits of the last `outputs` of them.
    pub fn push(&mut self, tokens: &[u32], start: usize, pages: &[u32], outputs: usize) {
        assert!(!tokens.is_empty() && outputs <= tokens.len(), "a span has tokens, and outputs among them");
        assert!(start + tokens.len() <= pages.len() * PAGE_TOKENS, "the pages cover the span");
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend(tokens);
        self.outputs.extend((rows.end - outputs..rows.end).map(|row| row as u32));
        self.spans.push(Span { rows, start, pages: pages.to_vec(), state: StateSlots::default() });
    }

    /// Gives the span that was pushed last its recurrent state.
    pub fn carry_state(&mut self, state: StateSlots) {
        let span = self.spans.last_mut().expect("a span comes before its state");
        let saves = &state.saves;
        assert!(saves.is_sorted_by(|one, next| one.tokens < next.tokens), "saves are in order");
        assert!(
            saves.iter().all(|save| (1..=span.rows.len()).contains(&save.tokens)),
            "saves are in the span"
        );
        assert!(saves.iter().all(|save| Some(save.slot) != state.from), "the slot read is not written");
        span.state = state;
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The rows whose logits are wanted.
    pub fn outputs(&self) -> &[u32] {
        &self.outputs
    }

    /// The start of a span that follows cached tokens, yet names no slot to take its recurrent state from.
    pub fn start_without_state(&self) -> Option<usize> {
        self.spans.iter().find(|span| span.start > 0 && span.state.from.is_none()).map(|span| span.start)
    }

    pub(crate) fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        self.spans.iter().flat_map(|span| span.start..span.end())
    }
}

impl Span {
    pub(crate) fn end(&self) -> usize {
        self.start + self.rows.len()
    }

    pub(crate) fn position(&self, row: usize) -> usize {
        self.start + row - self.rows.start
    }

    /// The KV slot of the token at this position.
    pub(crate) fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }
}
