//! What every layer needs to know about a step, worked out and uploaded once.
//!
//! Invariant: the cache's writes and attention copy nothing to a GPU but what is in here.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::backend::{Backend, Implementation, Op};
use crate::gpu::DeviceStep;
use crate::spec::{PAGE_TOKENS, Span, Step};

/// Portable attention holds the scores of this many tokens against this many keys, for every head.
const QUERY_TILE: usize = 128;
const KEY_TILE: usize = 4096;
const MASKED: f64 = -1e30;

/// A [`Step`] with the slots, masks and device tables that its layers share.
pub struct StepMetadata<'a> {
    pub(crate) step: &'a Step,
    /// Where the step's tokens are stored, in their order.
    pub(crate) runs: Vec<SlotRun>,
    /// A context for each span, for portable attention. The tuned kernels read the page tables themselves.
    pub(crate) contexts: Vec<SpanContext<'a>>,
    pub(crate) device: Option<DeviceStep>,
}

/// Neighbouring tokens of a step that go to neighbouring slots.
pub(crate) struct SlotRun {
    pub rows: Range<usize>,
    pub first_slot: usize,
}

/// What one span attends to.
pub(crate) struct SpanContext<'a> {
    pub span: &'a Span,
    /// The KV slot of every position that the span sees.
    pub slots: Tensor,
    pub tiles: Vec<QueryTile>,
}

pub(crate) struct QueryTile {
    pub rows: Range<usize>,
    pub keys: Vec<KeyTile>,
}

pub(crate) struct KeyTile {
    pub positions: Range<usize>,
    /// The mask to add to the scores, or `None` if every token sees every key.
    pub causal_mask: Option<Tensor>,
}

impl<'a> StepMetadata<'a> {
    pub fn new(backend: &Backend, step: &'a Step) -> Result<Self> {
        Self::with_temperatures(backend, step, &[])
    }

    /// As [`Self::new`], with the temperature of each output, which a GPU needs to find the top logits.
    pub fn with_temperatures(backend: &Backend, step: &'a Step, temperatures: &[f32]) -> Result<Self> {
        let mut runs = Vec::new();
        let mut contexts = Vec::new();
        for span in step.spans() {
            let mut row = span.rows.start;
            while row < span.rows.end {
                let position = span.position(row);
                let end = span.rows.end.min(row + PAGE_TOKENS - position % PAGE_TOKENS);
                runs.push(SlotRun { rows: row..end, first_slot: span.slot(position) });
                row = end;
            }
            if backend.implementation(Op::Attention) == Implementation::Portable {
                contexts.push(SpanContext::new(span)?);
            }
        }
        let temperatures =
            if let Implementation::Gpu(_) = backend.implementation(Op::Logits) { temperatures } else { &[] };
        let device = backend.gpu.as_ref().map(|gpu| DeviceStep::new(gpu, step, temperatures)).transpose()?;
        Ok(Self { step, runs, contexts, device })
    }

    pub(crate) fn on_device(&self) -> Result<&DeviceStep> {
        let Some(step) = &self.device else { bail!("a step that was prepared for the CPU came to a GPU") };
        Ok(step)
    }

    /// Whether no span's context is longer than this.
    pub(crate) fn fits_context(&self, tokens: usize) -> bool {
        match &self.device {
            Some(step) => step.fits_context(tokens),
            None => self.step.spans().iter().all(|span| span.context() <= tokens),
        }
    }

    /// Each token's slot.
    pub(crate) fn slots(&self) -> impl Iterator<Item = usize> + '_ {
        self.runs.iter().flat_map(|run| run.first_slot..run.first_slot + run.rows.len())
    }
}

impl<'a> SpanContext<'a> {
    fn new(span: &'a Span) -> Result<Self> {
        let slots =
            Tensor::from_iter((0..span.context()).map(|position| span.slot(position) as u32), &Device::Cpu)?;
        let mut tiles = Vec::new();
        for rows in split_range(span.rows.clone(), QUERY_TILE) {
            let mut keys = Vec::new();
            for positions in split_range(0..span.last_visible(rows.end - 1) + 1, KEY_TILE) {
                let hides_some = positions.end > span.last_visible(rows.start) + 1;
                let is_hidden = |row, key| key > span.last_visible(row);
                let causal_mask = hides_some.then(|| mask(&rows, &positions, is_hidden)).transpose()?;
                keys.push(KeyTile { positions, causal_mask });
            }
            tiles.push(QueryTile { rows, keys });
        }
        Ok(Self { span, slots, tiles })
    }
}

/// An attention mask of `[rows, keys]`, to add to the scores.
pub(crate) fn mask(
    rows: &Range<usize>,
    keys: &Range<usize>,
    is_hidden: impl Fn(usize, usize) -> bool,
) -> Result<Tensor> {
    let mut hidden = Vec::with_capacity(rows.len() * keys.len());
    for row in rows.clone() {
        hidden.extend(keys.clone().map(|key| u8::from(is_hidden(row, key))));
    }
    Tensor::from_vec(hidden, (rows.len(), keys.len()), &Device::Cpu)?.to_dtype(DType::F32)? * MASKED
}

fn split_range(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}
