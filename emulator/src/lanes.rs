//! Values for the 32 lanes of a warp, and sets of lanes as bit masks.
//!
//! The helpers are plain loops that are always inlined, so the compiler vectorises them for whichever
//! instruction set their caller is built for.

use std::iter;

pub type PerLane<T = u32> = [T; 32];

pub const ALL: u32 = u32::MAX;

/// A value for each lane: `per_lane!(|lane| a[lane] + b[lane])`.
macro_rules! per_lane {
    (|$lane:ident| $value:expr) => {{
        let mut values = [Default::default(); 32];
        #[allow(clippy::needless_range_loop)]
        for $lane in 0..32 {
            values[$lane] = $value;
        }
        values
    }};
}
pub(crate) use per_lane;

/// `per_lane!` for one stage of several. The values pass through memory: otherwise the compiler splits a
/// long chain of stages into 32 scalar ones, and cannot put them back together.
macro_rules! staged {
    (|$lane:ident| $value:expr) => {{
        let mut values = $crate::lanes::per_lane!(|$lane| $value);
        std::hint::black_box(&mut values);
        values
    }};
}
pub(crate) use staged;

/// The set of lanes for which a condition holds: `ballot!(|lane| a[lane] < b[lane])`.
macro_rules! ballot {
    (|$lane:ident| $holds:expr) => {{
        use $crate::lanes::{opaque_bits, staged, union};
        let bits = opaque_bits();
        union(&staged!(|$lane| if $holds { bits[$lane] } else { 0 }))
    }};
}
pub(crate) use ballot;

/// The bits that are set in any lane.
#[inline(always)]
pub fn union(values: &PerLane) -> u32 {
    let mut bits = 0;
    for value in values {
        bits |= value;
    }
    bits
}

/// Each lane's bit in a mask.
const BITS: PerLane = {
    let mut bits = [0; 32];
    let mut lane = 0;
    while lane < 32 {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// Each lane's bit, hidden from the optimiser. A compiler that sees the values treats lanes 0 and 31
/// specially, which splits the vectors.
#[inline(always)]
pub fn opaque_bits() -> &'static PerLane {
    std::hint::black_box(&BITS)
}

#[inline(always)]
pub fn has_lane(mask: u32, lane: usize) -> bool {
    mask & BITS[lane] != 0
}

/// The lowest lane of a mask that is not empty.
#[inline(always)]
pub fn first(mask: u32) -> usize {
    mask.trailing_zeros() as usize % 32
}

#[inline(always)]
pub fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}
