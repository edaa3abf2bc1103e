//! The layout of the address space.
//!
//! Invariant: each allocation and each shared array has a window of addresses to itself, and an allocation's
//! window is never reused. So an overrun or a stale pointer cannot land in something else.
//!
//! The state spaces do not overlap, so a generic address is the same number as the specific one.

use crate::lanes::{self, PerLane, ballot, staged};

const GLOBAL_BITS: u32 = 36;
/// The size of the windows below 2^32: those of shared arrays, parameters and local memory.
const SMALL_BITS: u32 = 20;

pub const MAX_ALLOCATION: usize = 1 << GLOBAL_BITS;
pub const PARAMETERS: u64 = 1 << 30;
pub const LOCAL: u64 = 1 << 31;

/// The address of a shared array. Array 0 is the launch's dynamic shared memory.
pub fn shared_address(array: usize) -> u64 {
    (array as u64 + 1) << SMALL_BITS
}

pub fn global_address(allocation: usize) -> u64 {
    (allocation as u64 + 1) << GLOBAL_BITS
}

#[derive(Clone, Copy, PartialEq)]
pub enum Window {
    Global(usize),
    Shared(usize),
    Parameters,
    Local,
    Nothing,
}

impl Window {
    /// The window of an address, and the offset in it.
    #[inline(always)]
    pub fn of(address: u64) -> (Self, usize) {
        if address >> GLOBAL_BITS != 0 {
            return (Self::Global((address >> GLOBAL_BITS) as usize - 1), address as usize % MAX_ALLOCATION);
        }
        let offset = address % (1 << SMALL_BITS);
        let window = match address - offset {
            PARAMETERS => Self::Parameters,
            LOCAL => Self::Local,
            1..PARAMETERS => Self::Shared((address >> SMALL_BITS) as usize - 1),
            _ => Self::Nothing,
        };
        (window, offset as usize)
    }

    #[inline(always)]
    pub fn is_in(self, space: StateSpace) -> bool {
        match self {
            _ if space == StateSpace::Generic => true,
            Self::Global(_) => matches!(space, StateSpace::Global | StateSpace::Constant),
            Self::Shared(_) => space == StateSpace::Shared,
            Self::Parameters => space == StateSpace::Parameter,
            Self::Local => space == StateSpace::Local,
            Self::Nothing => false,
        }
    }
}

/// The state space that an instruction names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StateSpace {
    Generic,
    Global,
    Constant,
    Shared,
    Parameter,
    Local,
}

/// An address for each lane.
pub struct LaneAddresses {
    pub space: StateSpace,
    pub low: PerLane,
    pub high: PerLane,
}

impl LaneAddresses {
    pub fn of(&self, lane: usize) -> u64 {
        u64::from(self.high[lane]) << 32 | u64::from(self.low[lane])
    }

    /// The first lane of `mask`, with the others that are in its window and its 4 GiB of that window.
    #[inline(always)]
    pub fn first_window_access(&self, mask: u32) -> WindowAccess {
        let first = lanes::first(mask);
        let low = self.low[first];
        let high = self.high[first];
        let window_bits = if high == 0 { u32::MAX << SMALL_BITS } else { 0 };
        let outsiders = staged!(|lane| (self.high[lane] ^ high) | (self.low[lane] ^ low) & window_bits);
        let mask =
            if lanes::union(&outsiders) == 0 { mask } else { mask & ballot!(|lane| outsiders[lane] == 0) };
        let (window, base) = Window::of(u64::from(high) << 32 | u64::from(low & window_bits));
        let bits = lanes::opaque_bits();
        let offsets =
            staged!(|lane| (if mask & bits[lane] != 0 { self.low[lane] } else { low }) & !window_bits);
        WindowAccess { window, base, offsets, mask }
    }
}

/// The lanes of an access that are in one window. Nearly always that is all of a warp's lanes.
#[derive(Clone)]
#[repr(C, align(64))]
pub struct WindowAccess {
    /// Each lane's offset from `base`. A lane outside the mask repeats one inside it, so a loop may take all
    /// 32.
    pub offsets: PerLane,
    pub window: Window,
    pub base: usize,
    pub mask: u32,
}

impl WindowAccess {
    #[inline(always)]
    pub fn at(&self, lane: usize) -> usize {
        self.base + self.offsets[lane] as usize
    }
}
