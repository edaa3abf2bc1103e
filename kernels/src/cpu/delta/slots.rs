//! Lends each span of a step the slots that it names.

use std::collections::{BTreeMap, BTreeSet};

use crate::cpu::pool::DisjointSlice;
use crate::spec::{Span, Step};

pub struct SpanSlots<'a> {
    pub span: &'a Span,
    pub from: Option<&'a [f32]>,
    pub saves: Vec<SlotSave<'a>>,
}

pub struct SlotSave<'a> {
    pub tokens: usize,
    pub slot: DisjointSlice<'a, f32>,
}

/// The step must have passed `States::check`.
pub fn sequences<'a>(step: &'a Step, memory: &'a mut [f32], slot_len: usize) -> Vec<SpanSlots<'a>> {
    let read: BTreeSet<u32> = step.spans().iter().filter_map(|span| span.state.from).collect();
    let mut named = read.clone();
    named.extend(step.spans().iter().flat_map(|span| &span.state.saves).map(|save| save.slot));

    let mut sources: BTreeMap<u32, &[f32]> = BTreeMap::new();
    let mut targets = BTreeMap::new();
    let mut slots = memory.chunks_exact_mut(slot_len);
    let mut passed = 0;
    for number in named {
        let slot = slots.nth(number as usize - passed).expect("the slot exists");
        passed = number as usize + 1;
        if read.contains(&number) {
            sources.insert(number, slot);
        } else {
            targets.insert(number, DisjointSlice::new(slot));
        }
    }

    let mut sequences = Vec::new();
    for span in step.spans() {
        let saves = span.state.saves.iter().map(|save| SlotSave {
            tokens: save.tokens,
            slot: targets.remove(&save.slot).expect("a slot that is written has no other use"),
        });
        sequences.push(SpanSlots {
            span,
            from: span.state.from.map(|slot| sources[&slot]),
            saves: saves.collect(),
        });
    }
    sequences
}
