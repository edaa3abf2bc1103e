//! One statement, as the decoders see it.

use super::register_map::RegisterMap;
use crate::execute::registers::{Predicate, Register, RegisterFile};
use crate::lanes::per_lane;
use crate::memory::{LaneAddresses, StateSpace};
use crate::number::{Rounding, Type};
use crate::ptx::Operand;

pub struct Statement<'a> {
    /// The opcode and its modifiers, split at the dots.
    pub opcode: &'a [&'a str],
    pub operands: &'a [Operand],
    pub register_map: &'a RegisterMap,
    pub pc: usize,
}

impl Statement<'_> {
    pub fn name(&self) -> &str {
        self.opcode[0]
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.opcode[1..].contains(&modifier)
    }

    /// Gives `None` if a modifier is neither a type nor known, so that `?` refuses the statement.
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
        self.register_map.source(self.operands.get(index)?)
    }

    pub fn dest(&self, index: usize) -> Option<Register> {
        self.register_map.dest(self.operands.get(index)?)
    }

    pub fn predicate(&self, index: usize) -> Option<Predicate> {
        self.register_map.predicate(self.operands.get(index)?)
    }

    pub fn dest_predicate(&self, index: usize) -> Option<Predicate> {
        self.register_map.dest_predicate(self.operands.get(index)?)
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
        self.list(index)?.iter().map(|item| self.register_map.source(item)).collect()
    }

    pub fn dests(&self, index: usize) -> Option<Vec<Register>> {
        self.list(index)?.iter().map(|item| self.register_map.dest(item)).collect()
    }

    /// The operands after the result, if there are exactly `N`.
    pub fn inputs<const N: usize>(&self) -> Option<[Register; N]> {
        let inputs: Option<Vec<_>> = (1..self.operands.len()).map(|index| self.source(index)).collect();
        inputs?.try_into().ok()
    }

    /// The first state space that the opcode names.
    pub fn space(&self) -> StateSpace {
        self.opcode.iter().find_map(|word| parse_space(word)).unwrap_or(StateSpace::Generic)
    }

    pub fn address(&self, index: usize, space: StateSpace) -> Option<AddressOperand> {
        let Operand::Address(base, offset) = self.operands.get(index)? else { return None };
        Some(AddressOperand { space, base: self.register_map.source(base)?, offset: *offset })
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

pub fn parse_space(word: &str) -> Option<StateSpace> {
    match word {
        "global" => Some(StateSpace::Global),
        "const" => Some(StateSpace::Constant),
        "shared" | "shared::cta" => Some(StateSpace::Shared),
        "param" | "param::entry" => Some(StateSpace::Parameter),
        "local" => Some(StateSpace::Local),
        _ => None,
    }
}

#[derive(Clone, Copy)]
pub struct AddressOperand {
    space: StateSpace,
    base: Register,
    offset: u64,
}

impl AddressOperand {
    #[inline(always)]
    pub fn resolve(&self, registers: &RegisterFile) -> LaneAddresses {
        let base_low = registers.get(self.base);
        let base_high = registers.get(self.base.high_half());
        let offset_high = (self.offset >> 32) as u32;
        // A shared address has 32 bits, whatever its register has.
        let high_bits = if self.space == StateSpace::Shared { 0 } else { u32::MAX };
        let low = per_lane!(|lane| base_low[lane].wrapping_add(self.offset as u32));
        let carry = per_lane!(|lane| u32::from(low[lane] < base_low[lane]));
        let high =
            per_lane!(|lane| base_high[lane].wrapping_add(offset_high).wrapping_add(carry[lane]) & high_bits);
        LaneAddresses { space: self.space, low, high }
    }
}
