//! The cards, and each thread's current context.

use std::cell::Cell;

use super::{Code, Driver, Error, Handle, Result, misuse};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const SHARED_BY_DEFAULT: usize = 48 << 10;
/// The least that any card since Ampere allows.
pub const SHARED_ON_REQUEST: usize = 99 << 10;

/// The handle of the first card's primary context.
const FIRST_CONTEXT: Handle = 1 << 8;

thread_local! {
    static CURRENT_CONTEXT: Cell<Handle> = const { Cell::new(0) };
}

/// A number that no other running thread has.
pub fn this_thread() -> usize {
    CURRENT_CONTEXT.with(|context| context.as_ptr().addr())
}

#[derive(Clone, Default)]
pub struct Card {
    /// In bytes.
    pub used: usize,
    retains: usize,
}

impl Driver {
    pub fn card_count(&self) -> usize {
        self.cards.len()
    }

    pub fn card(&self, ordinal: i32) -> Result<usize> {
        let card = usize::try_from(ordinal).ok().filter(|card| *card < self.cards.len());
        card.ok_or(Error::Refused(Code::InvalidDevice))
    }

    pub fn total_memory(&self) -> usize {
        self.settings.memory
    }

    /// `which` is a `CUdevice_attribute`.
    pub fn attribute(&self, ordinal: i32, which: i32) -> Result<i32> {
        self.card(ordinal)?;
        Ok(match which {
            1 => MAX_THREADS as i32,
            2..=4 => MAX_BLOCK[which as usize - 2] as i32,
            5..=7 => MAX_GRID[which as usize - 5] as i32,
            8 => SHARED_BY_DEFAULT as i32,
            9 => 64 << 10,    // constant memory
            10 => 32,         // warp size
            12 | 82 => 65536, // registers of a block, and of a multiprocessor
            16 => self.settings.multiprocessors as i32,
            18 => 0,         // shares the host's memory
            39 => 1536,      // threads of a multiprocessor
            41 => 1,         // unified addressing
            75 => 8,         // compute capability, major
            76 => 0,         // and minor
            81 => 100 << 10, // shared memory of a multiprocessor
            97 => SHARED_ON_REQUEST as i32,
            115 => 0, // memory pools
            _ => return misuse(Code::InvalidValue, format!("the emulator lacks device attribute {which}")),
        })
    }

    pub fn retain_context(&mut self, ordinal: i32) -> Result<Handle> {
        let card = self.card(ordinal)?;
        self.cards[card].retains += 1;
        Ok(FIRST_CONTEXT + card)
    }

    pub fn release_context(&mut self, ordinal: i32) -> Result {
        let card = self.card(ordinal)?;
        let Some(retains) = self.cards[card].retains.checked_sub(1) else {
            return misuse(
                Code::InvalidContext,
                format!("card {card}'s context is released more often than retained"),
            );
        };
        self.cards[card].retains = retains;
        Ok(())
    }

    pub fn current_context(&self) -> Handle {
        CURRENT_CONTEXT.get()
    }

    /// Zero leaves the thread without a context.
    pub fn set_current_context(&mut self, context: Handle) -> Result {
        if context != 0 && self.card_of(context).is_none() {
            return misuse(Code::InvalidContext, format!("{context:#x} is not a live context"));
        }
        CURRENT_CONTEXT.set(context);
        Ok(())
    }

    pub fn current_card(&self) -> Result<usize> {
        match self.card_of(CURRENT_CONTEXT.get()) {
            Some(card) => Ok(card),
            None => {
                misuse(Code::InvalidContext, "this thread has no live context; call cuCtxSetCurrent first")
            }
        }
    }

    fn card_of(&self, context: Handle) -> Option<usize> {
        let card = context.checked_sub(FIRST_CONTEXT)?;
        (self.cards.get(card)?.retains > 0).then_some(card)
    }
}
