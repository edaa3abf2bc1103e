//! A step's positions, slots, spans and page tables, in one upload.
//!
//! The words are a `Token` for each token, a `Span` for each span, a temperature for each output, and
//! the page tables (`source/args.h`). Only the tables' length depends on the depth of the contexts.
//!
//! Invariant: whatever an op asks about pages, slots or contexts narrows the step's limits, so that its launches are
//! replayed only for steps that would have given the same answers.

use std::cell::RefCell;
use std::ops::Range;

use candle_core::{Result, bail};

use crate::gpu::driver::{DeviceAddress, FastPath};
use crate::gpu::queue::{DeviceBuffer, Gpu, ReplayKey, StepLimits};
use crate::spec::{PAGE_TOKENS, Span, Step};

const TOKEN_WORDS: usize = 9;
const SPAN_WORDS: usize = 2;
/// Stands for no slot of recurrent state.
const NO_SLOT: u32 = 0x7fff_ffff;
/// Page tables have room for this many pages at least, so that a growing context keeps its buffer and graph.
const MIN_PAGES: usize = 1 << 14;
/// A span of at most this many tokens is a decode, perhaps with drafts.
const SHORT_SPAN: usize = 8;

pub struct DeviceStep {
    words: DeviceBuffer,
    tokens: usize,
    /// The rows and the context of each span, the shortest span first.
    spans: Vec<(Range<usize>, usize)>,
    /// Whether every token's logits are wanted, as when all spans decode.
    is_all_outputs: bool,
    temperatures: usize,
    /// One more than the highest page that the step uses.
    pages: usize,
    /// One more than the highest slot of recurrent state that the step uses.
    state_slots: usize,
    longest_context: usize,
    limits: RefCell<StepLimits>,
}

/// A span that is long enough to have its latents expanded.
pub struct LongSpan {
    pub address: DeviceAddress,
    pub rows: Range<usize>,
    /// The positions that its last token sees.
    pub context: usize,
}

impl DeviceStep {
    pub fn new(gpu: &Gpu, step: &Step, temperatures: &[f32]) -> Result<Self> {
        let tokens = step.tokens().len();
        let tables_start = tokens * TOKEN_WORDS + step.spans().len() * SPAN_WORDS + temperatures.len();
        let mut words = Vec::new();
        let mut tables = Vec::new();
        for span in step.spans() {
            push_tokens(&mut words, step, span, tables_start + tables.len());
            let page_starts = (0..span.context()).step_by(PAGE_TOKENS);
            tables.extend(page_starts.map(|position| span.slot(position) / PAGE_TOKENS));
        }
        let mut spans: Vec<&Span> = step.spans().iter().collect();
        spans.sort_by_key(|span| span.rows.len());
        words.extend(spans.iter().flat_map(|span| [span.rows.start, span.rows.len()]));
        words.extend(temperatures.iter().map(|temperature| temperature.to_bits() as usize));
        words.extend(&tables);

        let buffer = gpu.scratch::<u32>(tables_start + tables.len().max(MIN_PAGES))?;
        buffer.write(0, &words.into_iter().map(|word| word as u32).collect::<Vec<_>>())?;
        Ok(Self {
            words: buffer,
            tokens,
            spans: spans.iter().map(|span| (span.rows.clone(), span.context())).collect(),
            is_all_outputs: step.outputs().len() == tokens,
            temperatures: temperatures.len(),
            pages: tables.iter().max().map_or(0, |page| page + 1),
            state_slots: state_slots(step),
            longest_context: spans.iter().map(|span| span.context()).max().unwrap_or(0),
            limits: RefCell::new(StepLimits {
                pages: usize::MAX,
                state_slots: usize::MAX,
                longest_context: 0..=usize::MAX,
            }),
        })
    }

    pub fn gpu(&self) -> &Gpu {
        self.words.gpu()
    }

    pub fn has_temperatures(&self) -> bool {
        self.temperatures > 0
    }

    /// The address of the temperatures, if there is one for each of `outputs`.
    pub(in crate::gpu) fn temperatures(&self, outputs: usize) -> Result<DeviceAddress> {
        if outputs != self.temperatures {
            bail!("a step has {} temperatures for {outputs} outputs", self.temperatures);
        }
        Ok(self.span_address(self.spans.len()))
    }

    pub(in crate::gpu) fn buffer(&self) -> &DeviceBuffer {
        &self.words
    }

    /// Whether no span's context is longer than this.
    pub fn fits_context(&self, tokens: usize) -> bool {
        let fits = self.longest_context <= tokens;
        let allowed = &mut self.limits.borrow_mut().longest_context;
        let (least, most) = allowed.clone().into_inner();
        *allowed = if fits { least..=most.min(tokens) } else { least.max(tokens + 1)..=most };
        fits
    }

    pub(in crate::gpu) fn address(&self) -> DeviceAddress {
        self.words.address()
    }

    pub(in crate::gpu) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(super) fn fits_pages(&self, pages: usize) -> bool {
        let limits = &mut self.limits.borrow_mut();
        limits.pages = limits.pages.min(pages);
        self.pages <= pages
    }

    pub(super) fn fits_state_slots(&self, slots: usize) -> bool {
        let limits = &mut self.limits.borrow_mut();
        limits.state_slots = limits.state_slots.min(slots);
        self.state_slots <= slots
    }

    pub(super) fn limits(&self) -> StepLimits {
        self.limits.borrow().clone()
    }

    pub(super) fn is_within(&self, limits: &StepLimits) -> bool {
        self.pages <= limits.pages
            && self.state_slots <= limits.state_slots
            && limits.longest_context.contains(&self.longest_context)
    }

    /// All that an op can learn of the step without narrowing its limits, or `None` if it is not a decode.
    pub(super) fn decode_shape(&self) -> Option<ReplayKey> {
        let header = [self.address(), self.temperatures as u64, self.spans.len() as u64];
        let lengths = self.spans.iter().map(|(rows, _)| rows.len() as u64);
        (self.is_all_outputs && self.long_spans().is_empty())
            .then(|| header.into_iter().chain(lengths).collect())
    }

    /// The address of the spans, and their number.
    pub(in crate::gpu) fn spans(&self) -> (DeviceAddress, usize) {
        (self.span_address(0), self.spans.len())
    }

    /// The spans that decode and those that prefill, each as its address and its spans' lengths, without the
    /// `skipped` longest. Attention splits the two apart, or a decode deep in its context would hold up the prefill
    /// beside it.
    pub(in crate::gpu) fn span_groups(&self, skipped: usize) -> Vec<(DeviceAddress, Vec<usize>)> {
        let lengths: Vec<usize> =
            self.spans[..self.spans.len() - skipped].iter().map(|(rows, _)| rows.len()).collect();
        let short = lengths.partition_point(|&len| len <= SHORT_SPAN);
        let groups = [0..short, short..lengths.len()].into_iter().filter(|spans| !spans.is_empty());
        groups.map(|spans| (self.span_address(spans.start), lengths[spans].to_vec())).collect()
    }

    pub(in crate::gpu) fn long_spans(&self) -> Vec<LongSpan> {
        let gpu = self.gpu();
        let least = if gpu.uses(FastPath::Expansion) { gpu.tuning().expansion_tokens } else { usize::MAX };
        let long = self.spans.iter().enumerate().filter(|(_, (rows, _))| rows.len() >= least);
        long.map(|(index, (rows, context))| LongSpan {
            address: self.span_address(index),
            rows: rows.clone(),
            context: *context,
        })
        .collect()
    }

    fn span_address(&self, span: usize) -> DeviceAddress {
        let word = self.tokens * TOKEN_WORDS + span * SPAN_WORDS;
        self.address() + (word * size_of::<u32>()) as u64
    }
}

/// Adds a `Token` for each token of a span, whose page table starts at word `table`.
fn push_tokens(words: &mut Vec<usize>, step: &Step, span: &Span, table: usize) {
    let mut saves = span.state.saves.iter().peekable();
    for (in_span, row) in span.rows.clone().enumerate() {
        let save = saves.next_if(|save| save.tokens == in_span + 1).map(|save| save.slot);
        words.extend([span.last_visible(row), span.slot(span.position(row)), table, in_span]);
        words.extend([span.state.from, save].map(|slot| slot.unwrap_or(NO_SLOT) as usize));
        words.extend(step.coordinates()[row].map(|coordinate| coordinate as usize));
    }
}

fn state_slots(step: &Step) -> usize {
    let states = step.spans().iter().map(|span| &span.state);
    let slots = states.flat_map(|state| state.saves.iter().map(|save| save.slot).chain(state.from));
    slots.max().map_or(0, |slot| slot as usize + 1)
}
