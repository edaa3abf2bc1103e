//! One forward pass: a flat, ragged batch of tokens. Prefill, decode and mixed batches are all this.

use std::ops::Range;

use crate::weights::Matrix;

/// Tokens in one page of the KV cache.
pub const PAGE_TOKENS: usize = 64;

/// The KV that one token stores in a layer: `heads` rows of `width` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowShape {
    pub heads: usize,
    pub width: usize,
}

/// Where RoPE puts a token: its time, its row and its column. Text has all three equal.
pub type Coordinates = [u32; 3];

#[derive(Default)]
pub struct Step {
    tokens: Vec<u32>,
    coordinates: Vec<Coordinates>,
    /// Rows that replace embeddings, each run with the row of the step where it starts.
    features: Vec<(usize, Matrix)>,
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
    /// For a span that is not causal, the positions that each of its tokens sees.
    unmasked_context: Option<usize>,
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
        self.coordinates.extend((start..start + tokens.len()).map(|position| [position as u32; 3]));
        let state = StateSlots::default();
        self.spans.push(Span { rows, start, pages: pages.to_vec(), unmasked_context: None, state });
    }

    /// Gives the tokens of the span that was pushed last these coordinates, in place of their positions.
    pub fn set_coordinates(&mut self, coordinates: &[Coordinates]) {
        let span = self.spans.last().expect("a span comes before its coordinates");
        self.coordinates[span.rows.clone()].copy_from_slice(coordinates);
    }

    /// Has these rows replace the embeddings of the span that was pushed last, from its token `first` on.
    pub fn set_features(&mut self, first: usize, features: Matrix) {
        let span = self.spans.last().expect("a span comes before its features");
        assert!(first + features.rows() <= span.rows.len(), "the features are in the span");
        self.features.push((span.rows.start + first, features));
    }

    /// Has each token of the span that was pushed last see the first `context` positions, later ones too.
    pub fn unmask(&mut self, context: usize) {
        let span = self.spans.last_mut().expect("a span comes before its context");
        assert!(
            (span.end()..=span.pages.len() * PAGE_TOKENS).contains(&context),
            "the pages hold the context"
        );
        span.unmasked_context = Some(context);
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

    pub(crate) fn features(&self) -> &[(usize, Matrix)] {
        &self.features
    }

    pub(crate) fn coordinates(&self) -> &[Coordinates] {
        &self.coordinates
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

    /// The last position that the token in this row attends to.
    pub(crate) fn last_visible(&self, row: usize) -> usize {
        self.unmasked_context.map_or(self.position(row), |context| context - 1)
    }

    /// The positions that any of the span's tokens sees.
    pub(crate) fn context(&self) -> usize {
        self.unmasked_context.unwrap_or(self.end())
    }

    /// The KV slot of the token at this position.
    pub(crate) fn slot(&self, position: usize) -> usize {
        self.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS
    }
}
