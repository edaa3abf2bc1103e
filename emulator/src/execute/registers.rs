//! A warp's registers: physical registers of 32 bits for each lane, and predicates of one bit for each lane.
//!
//! Invariant: a write changes only the lanes in its mask. So each lane sees its own program order however
//! the warp diverges, and two variables that are never live together in one thread can share a register.

use crate::lanes::{ALL, PerLane, has_lane, per_lane};
use crate::ptx::SPECIAL_REGISTERS;

/// The physical register that always holds zero.
const ZERO: u32 = 0;
/// Zero, the sink and the carry flag come first, and then the special registers.
pub const RESERVED_REGISTERS: u32 = 3 + SPECIAL_REGISTERS.len() as u32;
pub const RESERVED_PREDICATES: u32 = 2;

/// The physical registers of a value's two halves. A value of 32 bits or fewer has zero for its high half.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Register {
    pub low: u32,
    pub high: u32,
}

impl Register {
    pub const ZERO: Self = Self::narrow(ZERO);
    /// Where the results that are written to `_` go.
    pub const SINK: Self = Self::narrow(1);
    pub const CARRY: Self = Self::narrow(2);

    pub const fn narrow(index: u32) -> Self {
        Self { low: index, high: ZERO }
    }

    /// The register of an entry in [`SPECIAL_REGISTERS`].
    pub fn special(index: usize) -> Self {
        Self::narrow(3 + index as u32)
    }

    #[inline(always)]
    pub fn is_wide(self) -> bool {
        self.high != ZERO
    }

    #[inline(always)]
    pub fn high_half(self) -> Self {
        Self::narrow(self.high)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Predicate {
    index: u32,
    /// All ones if the predicate is read negated.
    flip: u32,
}

impl Predicate {
    pub const TRUE: Self = Self::new(0);
    pub const SINK: Self = Self::new(1);

    pub const fn new(index: u32) -> Self {
        Self { index, flip: 0 }
    }

    pub fn negated(self) -> Self {
        Self { flip: !self.flip, ..self }
    }
}

/// A value for each lane, aligned so that no vector straddles two cache lines.
#[derive(Clone, Default)]
#[repr(align(64))]
struct PhysicalRegister(PerLane);

#[derive(Default)]
pub struct RegisterFile {
    physical: Vec<PhysicalRegister>,
    predicates: Vec<u32>,
}

impl RegisterFile {
    /// Makes room for a kernel. Its variables start with whatever was there, as on a GPU.
    pub fn reserve(&mut self, registers: usize, predicates: usize) {
        self.physical.resize(registers.max(self.physical.len()), PhysicalRegister::default());
        self.predicates.resize(predicates, ALL);
    }

    #[inline(always)]
    pub fn get(&self, register: Register) -> &PerLane {
        &self.physical[register.low as usize].0
    }

    #[inline(always)]
    pub fn get_wide(&self, register: Register) -> PerLane<u64> {
        let low = self.get(register);
        let high = self.get(register.high_half());
        per_lane!(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
    }

    /// Writes the low half only.
    #[inline(always)]
    pub fn set(&mut self, register: Register, mask: u32, values: PerLane) {
        let lanes = &mut self.physical[register.low as usize].0;
        if mask == ALL {
            *lanes = values;
        } else {
            let old = *lanes;
            *lanes = per_lane!(|lane| if has_lane(mask, lane) { values[lane] } else { old[lane] });
        }
    }

    /// Writes as many halves as the register has.
    #[inline(always)]
    pub fn set_halves(&mut self, register: Register, mask: u32, low: PerLane, high: PerLane) {
        self.set(register, mask, low);
        if register.is_wide() {
            self.set(register.high_half(), mask, high);
        }
    }

    #[inline(always)]
    pub fn set_wide(&mut self, register: Register, mask: u32, values: PerLane<u64>) {
        let low = per_lane!(|lane| values[lane] as u32);
        let high = per_lane!(|lane| (values[lane] >> 32) as u32);
        self.set_halves(register, mask, low, high);
    }

    /// The lanes in which the predicate is true.
    #[inline(always)]
    pub fn test(&self, predicate: Predicate) -> u32 {
        self.predicates[predicate.index as usize] ^ predicate.flip
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, predicate: Predicate, mask: u32, values: u32) {
        let bits = &mut self.predicates[predicate.index as usize];
        *bits = *bits & !mask | values & mask;
    }
}
