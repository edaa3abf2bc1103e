//! A step's positions, slots, spans and page tables, in one upload.
//!
//! The words are a `Token` for each token, a `Span` for each span, a temperature for each output, and
//! the page tables (`source/args.h`). Only the tables' length depends on the depth of the contexts.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::gpu::driver::DeviceAddress;
use crate::gpu::queue::{DeviceBuffer, Gpu};
use crate::spec::{PAGE_TOKENS, Span, Step};

const TOKEN_WORDS: usize = 6;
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
    /// The tokens of each span: the short spans first, and then the long ones.
    span_lengths: Vec<usize>,
    temperatures: usize,
    /// One more than the highest page that the step uses.
    pages: usize,
    /// One more than the highest slot of recurrent state that the step uses.
    state_slots: usize,
    longest_context: usize,
}

impl DeviceStep {
    pub fn new(gpu: &Gpu, step: &Step, temperatures: &[f32]) -> Result<Self> {
        let tokens = step.tokens().len();
        let tables_start = tokens * TOKEN_WORDS + step.spans().len() * SPAN_WORDS + temperatures.len();
        let mut words = Vec::new();
        let mut tables = Vec::new();
        for span in step.spans() {
            push_tokens(&mut words, span, tables_start + tables.len());
            let page_starts = (0..span.end()).step_by(PAGE_TOKENS);
            tables.extend(page_starts.map(|position| span.slot(position) / PAGE_TOKENS));
        }
        let mut spans: Vec<&Span> = step.spans().iter().collect();
        spans.sort_by_key(|span| span.rows.len() > SHORT_SPAN);
        words.extend(spans.iter().flat_map(|span| [span.rows.start, span.rows.len()]));
        words.extend(temperatures.iter().map(|temperature| temperature.to_bits() as usize));
        words.extend(&tables);

        let buffer = gpu.scratch::<u32>(tables_start + tables.len().max(MIN_PAGES))?;
        buffer.write(0, &words.into_iter().map(|word| word as u32).collect::<Vec<_>>())?;
        Ok(Self {
            words: buffer,
            tokens,
            span_lengths: spans.iter().map(|span| span.rows.len()).collect(),
            temperatures: temperatures.len(),
            pages: tables.iter().max().map_or(0, |page| page + 1),
            state_slots: state_slots(step),
            longest_context: spans.iter().map(|span| span.end()).max().unwrap_or(0),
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
        Ok(self.span_address(self.span_lengths.len()))
    }

    pub(in crate::gpu) fn buffer(&self) -> &DeviceBuffer {
        &self.words
    }

    pub(in crate::gpu) fn longest_context(&self) -> usize {
        self.longest_context
    }

    pub(in crate::gpu) fn address(&self) -> DeviceAddress {
        self.words.address()
    }

    pub(in crate::gpu) fn tokens(&self) -> usize {
        self.tokens
    }

    pub(in crate::gpu) fn pages(&self) -> usize {
        self.pages
    }

    pub(in crate::gpu) fn state_slots(&self) -> usize {
        self.state_slots
    }

    /// The address of the spans, and their number.
    pub(in crate::gpu) fn spans(&self) -> (DeviceAddress, usize) {
        (self.span_address(0), self.span_lengths.len())
    }

    /// The short spans and the long ones, each as its address and its spans' lengths. Attention splits the two
    /// apart, or a decode deep in its context would hold up the prefill beside it.
    pub(in crate::gpu) fn span_groups(&self) -> impl Iterator<Item = (DeviceAddress, &[usize])> {
        let short = self.span_lengths.partition_point(|&len| len <= SHORT_SPAN);
        let groups: [Range<usize>; 2] = [0..short, short..self.span_lengths.len()];
        let groups = groups.into_iter().filter(|spans| !spans.is_empty());
        groups.map(|spans| (self.span_address(spans.start), &self.span_lengths[spans]))
    }

    fn span_address(&self, span: usize) -> DeviceAddress {
        let word = self.tokens * TOKEN_WORDS + span * SPAN_WORDS;
        self.address() + (word * size_of::<u32>()) as u64
    }
}

/// Adds a `Token` for each token of a span, whose page table starts at word `table`.
fn push_tokens(words: &mut Vec<usize>, span: &Span, table: usize) {
    let mut saves = span.state.saves.iter().peekable();
    for (in_span, position) in (span.start..span.end()).enumerate() {
        let save = saves.next_if(|save| save.tokens == in_span + 1).map(|save| save.slot);
        words.extend([position, span.slot(position), table, in_span]);
        words.extend([span.state.from, save].map(|slot| slot.unwrap_or(NO_SLOT) as usize));
    }
}

fn state_slots(step: &Step) -> usize {
    let states = step.spans().iter().map(|span| &span.state);
    let slots = states.flat_map(|state| state.saves.iter().map(|save| save.slot).chain(state.from));
    slots.max().map_or(0, |slot| slot as usize + 1)
}
