//! Slots for what a recurrent layer keeps per sequence: the delta rule's matrices, and its convolution's last inputs.
//!
//! Invariant: a step writes no slot that it reads, and none twice. `RecurrentStates::check` sees to that before
//! any implementation runs, so tasks share slots without a lock, and a failed step can run again.

use std::ops::Range;

use candle_core::{Result, bail};
use memmap2::{MmapMut, MmapOptions};

use crate::backend::{Backend, Implementation, Op};
use crate::gpu::DeviceStates;
use crate::spec::{StateShape, Step};

const _: () = assert!(cfg!(target_endian = "little"), "slots are exported as they lie in memory");

pub(crate) enum StateStore {
    Host(MmapMut),
    Device(DeviceStates),
}

/// One layer's slots. A slot holds nothing of use until a step saves to it, or it is imported.
pub struct RecurrentStates {
    pub(crate) shape: StateShape,
    pub(crate) store: StateStore,
    slots: usize,
}

impl RecurrentStates {
    /// On the host only addresses are reserved; a slot takes memory when it is first written.
    pub fn new(backend: &Backend, shape: StateShape, slots: usize) -> Result<Self> {
        shape.check()?;
        let Some(len) = slots.max(1).checked_mul(shape.slot_bytes()) else {
            bail!("{slots} slots of recurrent state do not fit in any memory");
        };
        let store = match backend.implementation(Op::Delta) {
            Implementation::Gpu(gpu) => StateStore::Device(DeviceStates::new(gpu, len)?),
            Implementation::Cpu | Implementation::Portable => StateStore::Host(reserve(len, shape)?),
        };
        Ok(Self { shape, store, slots })
    }

    /// One slot of each of `all` in turn, as little-endian f32.
    pub fn export(all: &[Self], slot: u32) -> Result<Vec<u8>> {
        let mut out = Vec::with_capacity(Self::joined_bytes(all));
        for states in all {
            let range = states.byte_range(slot)?;
            match &states.store {
                StateStore::Host(memory) => out.extend_from_slice(&memory[range]),
                StateStore::Device(device) => out.extend(device.read(range.start, range.len())?),
            }
        }
        Ok(out)
    }

    /// The reverse of [`Self::export`], from this backend or any other.
    pub fn import(all: &mut [Self], slot: u32, mut bytes: &[u8]) -> Result<()> {
        let expected = Self::joined_bytes(all);
        if bytes.len() != expected {
            bail!("a recurrent state of {expected} bytes was given {}", bytes.len());
        }
        for states in all {
            let range = states.byte_range(slot)?;
            let own;
            (own, bytes) = bytes.split_at(range.len());
            match &mut states.store {
                StateStore::Host(memory) => memory[range].copy_from_slice(own),
                StateStore::Device(device) => device.write(range.start, own)?,
            }
        }
        Ok(())
    }

    /// Refuses a step that names a slot which is not here, or that writes one which it also reads or writes.
    pub(crate) fn check(&self, step: &Step) -> Result<()> {
        let states = || step.spans().iter().map(|span| &span.state);
        let mut written: Vec<u32> = states().flat_map(|state| &state.saves).map(|save| save.slot).collect();
        written.sort_unstable();
        if let Some(pair) = written.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("a step saves two recurrent states to slot {}", pair[0]);
        }
        for slot in states().filter_map(|state| state.from) {
            self.byte_range(slot)?;
            if written.binary_search(&slot).is_ok() {
                bail!("a step saves a recurrent state to slot {slot}, which it also reads");
            }
        }
        written.last().map_or(Ok(()), |&slot| self.byte_range(slot).map(drop))
    }

    fn joined_bytes(all: &[Self]) -> usize {
        all.iter().map(|states| states.shape.slot_bytes()).sum()
    }

    fn byte_range(&self, slot: u32) -> Result<Range<usize>> {
        let slot = slot as usize;
        if slot >= self.slots {
            bail!("there are {} slots of recurrent state, and so no slot {slot}", self.slots);
        }
        let len = self.shape.slot_bytes();
        Ok(slot * len..(slot + 1) * len)
    }
}

fn reserve(len: usize, shape: StateShape) -> Result<MmapMut> {
    let memory = MmapOptions::new().len(len).no_reserve_swap().map_anon()?;
    // Decode goes through two whole slots a token. A small slot is not worth the huge page that it would take.
    if shape.slot_bytes() >= 1 << 20 {
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage); // only a hint
    }
    Ok(memory)
}
