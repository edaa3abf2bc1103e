//! One statement, as the decoders see it.

use crate::machine::lanes::per_lane;
use crate::machine::registers::{Predicate, Register, Registers};
use crate::memory::{Addresses, Space};
use crate::number::{Rounding, Type};
use crate::ptx::{Operand, Slots};

pub struct Statement<'a> {
    /// Split at its dots.
    pub opcode: &'a [&'a str],
    pub operands: &'a [Operand],
    pub slots: &'a Slots,
    pub site: usize,
}

impl Statement<'_> {
    pub fn name(&self) -> &str {
        self.opcode[0]
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.opcode[1..].contains(&modifier)
    }

    /// `Some` if every modifier is a type, or is known.
    pub fn allow(&self, is_known: impl Fn(&str) -> bool) -> Option<()> {
        self.opcode[1..].iter().all(|word| Type::parse(word).is_some() || is_known(word)).then_some(())
    }

    pub fn types(&self) -> Vec<Type> {
        self.opcode[1..].iter().filter_map(|word| Type::parse(word)).collect()
    }

    /// The last type that the opcode names.
    pub fn ty(&self) -> Option<Type> {
        self.opcode[1..].iter().rev().find_map(|word| Type::parse(word))
    }

    /// Whether the opcode names a pair of halves.
    pub fn is_paired(&self) -> bool {
        self.has("f16x2") || self.has("bf16x2")
    }

    pub fn rounding(&self) -> Rounding {
        let named = [("rz", Rounding::Zero), ("rm", Rounding::Down), ("rp", Rounding::Up)];
        named.into_iter().find(|(word, _)| self.has(word)).map_or(Rounding::Nearest, |(_, rounding)| rounding)
    }

    pub fn source(&self, index: usize) -> Option<Register> {
        self.slots.source(self.operands.get(index)?)
    }

    pub fn target(&self, index: usize) -> Option<Register> {
        self.slots.target(self.operands.get(index)?)
    }

    pub fn predicate(&self, index: usize) -> Option<Predicate> {
        self.slots.predicate(self.operands.get(index)?)
    }

    pub fn target_predicate(&self, index: usize) -> Option<Predicate> {
        self.slots.target_predicate(self.operands.get(index)?)
    }

    pub fn literal(&self, index: usize) -> Option<u64> {
        match self.operands.get(index)? {
            Operand::Literal(value) => Some(*value),
            _ => None,
        }
    }

    /// The items of a list, or the operand alone.
    pub fn list(&self, index: usize) -> Option<&[Operand]> {
        match self.operands.get(index)? {
            Operand::List(items) => Some(items),
            single => Some(std::slice::from_ref(single)),
        }
    }

    pub fn sources(&self, index: usize) -> Option<Vec<Register>> {
        self.list(index)?.iter().map(|item| self.slots.source(item)).collect()
    }

    pub fn targets(&self, index: usize) -> Option<Vec<Register>> {
        self.list(index)?.iter().map(|item| self.slots.target(item)).collect()
    }

    /// The operands after the result, if there are exactly `N`.
    pub fn inputs<const N: usize>(&self) -> Option<[Register; N]> {
        let inputs: Option<Vec<_>> = (1..self.operands.len()).map(|index| self.source(index)).collect();
        inputs?.try_into().ok()
    }

    /// The first state space that the opcode names.
    pub fn space(&self) -> Space {
        self.opcode.iter().find_map(|word| parse_space(word)).unwrap_or(Space::Generic)
    }

    pub fn address(&self, index: usize, space: Space) -> Option<Address> {
        let Operand::Address(base, offset) = self.operands.get(index)? else { return None };
        Some(Address { space, base: self.slots.source(base)?, offset: *offset })
    }

    /// An address that is known without running anything.
    pub fn fixed_address(&self, index: usize) -> Option<u64> {
        match self.operands.get(index)? {
            Operand::Address(base, offset) => match **base {
                Operand::Literal(address) => Some(address.wrapping_add(*offset)),
                _ => None,
            },
            _ => None,
        }
    }
}

pub fn parse_space(word: &str) -> Option<Space> {
    match word {
        "global" => Some(Space::Global),
        "const" => Some(Space::Constant),
        "shared" | "shared::cta" => Some(Space::Shared),
        "param" | "param::entry" => Some(Space::Parameter),
        "local" => Some(Space::Local),
        _ => None,
    }
}

#[derive(Clone, Copy)]
pub struct Address {
    space: Space,
    base: Register,
    offset: u64,
}

impl Address {
    #[inline(always)]
    pub fn resolve(&self, registers: &Registers) -> Addresses {
        let base_low = registers.get(self.base);
        let base_high = registers.get(self.base.high_half());
        let offset_high = (self.offset >> 32) as u32;
        // A shared address has 32 bits, whatever its register has.
        let high_bits = if self.space == Space::Shared { 0 } else { u32::MAX };
        let low = per_lane!(|lane| base_low[lane].wrapping_add(self.offset as u32));
        let carry = per_lane!(|lane| u32::from(low[lane] < base_low[lane]));
        let high =
            per_lane!(|lane| base_high[lane].wrapping_add(offset_high).wrapping_add(carry[lane]) & high_bits);
        Addresses { space: self.space, low, high }
    }
}
