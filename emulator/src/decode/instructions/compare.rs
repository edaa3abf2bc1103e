//! Comparisons, selection, and logic on predicates.

use crate::decode::statement::Statement;
use crate::execute::action::{Action, action, scalar};
use crate::execute::registers::{Predicate, Register, RegisterFile};
use crate::lanes::{ALL, ballot, has_lane, per_lane};
use crate::number::Type;

pub fn decode(s: &Statement) -> Option<Action> {
    match s.opcode {
        ["selp", _] => select(s),
        ["testp", class, _] => classify(s, class),
        ["setp", ..] => set_predicate(s, LaneComparison::parse(s)?),
        ["set", ..] => set(s, LaneComparison::parse(s)?),
        _ => None,
    }
}

pub fn logic(s: &Statement) -> Option<Action> {
    let dest = s.dest_predicate(0)?;
    let (a, b, bool_op) = match s.opcode {
        ["mov", _] => (s.predicate(1)?, Predicate::TRUE, BoolOp::And),
        ["not", _] => (s.predicate(1)?.negated(), Predicate::TRUE, BoolOp::And),
        [name, _] => (s.predicate(1)?, s.predicate(2)?, BoolOp::parse(name)?),
        _ => return None,
    };
    Some(scalar(move |warp, _, mask| {
        let result = bool_op.apply(warp.registers.test(a), warp.registers.test(b));
        warp.registers.set_predicate(dest, mask, result);
        Ok(())
    }))
}

#[derive(Clone, Copy)]
enum BoolOp {
    And,
    Or,
    Xor,
}

impl BoolOp {
    fn parse(word: &str) -> Option<Self> {
        match word {
            "and" => Some(Self::And),
            "or" => Some(Self::Or),
            "xor" => Some(Self::Xor),
            _ => None,
        }
    }

    #[inline(always)]
    fn apply(self, a: u32, b: u32) -> u32 {
        match self {
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        }
    }
}

/// The outcomes for which a comparison operator holds, each as a mask of all lanes or of none.
#[derive(Clone, Copy)]
struct CmpOp {
    less: u32,
    equal: u32,
    greater: u32,
    unordered: u32,
}

impl CmpOp {
    fn parse(name: &str) -> Option<Self> {
        let outcomes = match name.strip_suffix('u').unwrap_or(name) {
            "eq" => "=",
            "ne" => "<>",
            "lt" | "lo" => "<",
            "le" | "ls" => "<=",
            "gt" | "hi" => ">",
            "ge" | "hs" => ">=",
            "num" => "<=>",
            "nan" => "",
            _ => return None,
        };
        let lanes = |holds: bool| if holds { ALL } else { 0 };
        Some(Self {
            less: lanes(outcomes.contains('<')),
            equal: lanes(outcomes.contains('=')),
            greater: lanes(outcomes.contains('>')),
            unordered: lanes(name.ends_with('u') || name == "nan"),
        })
    }

    #[inline(always)]
    fn apply<T: PartialOrd>(self, a: &[T; 32], b: &[T; 32]) -> u32 {
        let at_most = ballot!(|lane| a[lane] <= b[lane]);
        let at_least = ballot!(|lane| a[lane] >= b[lane]);
        self.less & at_most & !at_least
            | self.equal & at_most & at_least
            | self.greater & !at_most & at_least
            | self.unordered & !at_most & !at_least
    }
}

#[derive(Clone, Copy)]
struct LaneComparison {
    test: CmpOp,
    ty: Type,
    paired: bool,
    a: Register,
    b: Register,
    /// The predicate that the outcome is combined with.
    other: Predicate,
    bool_op: BoolOp,
}

impl LaneComparison {
    fn parse(s: &Statement) -> Option<Self> {
        let test = *s.opcode.get(1)?;
        s.allow(|word| word == test || word == "ftz" || BoolOp::parse(word).is_some())?;
        let bool_op = s.opcode.iter().find_map(|word| BoolOp::parse(word));
        Some(Self {
            test: CmpOp::parse(test)?,
            ty: s.ty()?,
            paired: s.is_paired(),
            a: s.source(1)?,
            b: s.source(2)?,
            other: if bool_op.is_some() { s.predicate(3)? } else { Predicate::TRUE },
            bool_op: bool_op.unwrap_or(BoolOp::And),
        })
    }

    /// The lanes in which the comparison holds for the values that start at bit `at`.
    fn of_any_type(&self, registers: &RegisterFile, at: u32) -> u32 {
        let [a, b] = [self.a, self.b].map(|source| registers.get_wide(source).map(|x| x >> at));
        if self.ty.is_float() {
            self.test.apply(&a.map(|x| self.ty.float(x)), &b.map(|x| self.ty.float(x)))
        } else {
            self.test.apply(&a.map(|x| self.ty.integer(x)), &b.map(|x| self.ty.integer(x)))
        }
    }

    #[inline(always)]
    fn combined(&self, registers: &RegisterFile, outcome: u32) -> u32 {
        self.bool_op.apply(outcome, registers.test(self.other))
    }
}

fn set_predicate(s: &Statement, comparison: LaneComparison) -> Option<Action> {
    let dests: Option<Vec<_>> = s.list(0)?.iter().map(|item| s.register_map.dest_predicate(item)).collect();
    let dests = dests?;
    let LaneComparison { test, ty, a, b, .. } = comparison;
    let width = ty.width();
    let dest = dests[0];
    macro_rules! on_keys {
        (|$registers:ident, $source:ident| $keys:expr) => {
            action!(|warp, _, mask| {
                let $registers = &mut warp.registers;
                let $source = a;
                let a = $keys;
                let $source = b;
                let outcome = comparison.combined($registers, test.apply(&a, &$keys));
                $registers.set_predicate(dest, mask, outcome);
                Ok(())
            })
        };
    }
    Some(match (ty, &dests[..]) {
        (Type::F32, [_]) => on_keys!(|registers, source| {
            let values = registers.get(source);
            per_lane!(|lane| f32::from_bits(values[lane]))
        }),
        (Type::Signed(64) | Type::Unsigned(64), [_]) => on_keys!(|registers, source| {
            let values = registers.get_wide(source);
            per_lane!(|lane| width.sort_key_wide(values[lane]))
        }),
        (Type::Signed(_) | Type::Unsigned(_), [_]) => on_keys!(|registers, source| {
            let values = registers.get(source);
            per_lane!(|lane| width.sort_key(values[lane]))
        }),
        // A second predicate gets the outcome for the upper halves, or else the opposite outcome.
        _ => scalar(move |warp, _, mask| {
            let registers = &mut warp.registers;
            let first = comparison.of_any_type(registers, 0);
            let second = if comparison.paired { comparison.of_any_type(registers, 16) } else { !first };
            let outcomes = [first, second].map(|outcome| comparison.combined(registers, outcome));
            for (dest, outcome) in dests.iter().zip(outcomes) {
                registers.set_predicate(*dest, mask, outcome);
            }
            Ok(())
        }),
    })
}

fn set(s: &Statement, comparison: LaneComparison) -> Option<Action> {
    let dest = s.dest(0)?;
    let result = *s.types().first()?;
    let truth = if result.is_float() { result.nearest(1.0) as u32 } else { u32::MAX };
    Some(scalar(move |warp, _, mask| {
        let registers = &mut warp.registers;
        let low = comparison.combined(registers, comparison.of_any_type(registers, 0));
        let high = comparison.combined(registers, comparison.of_any_type(registers, 16));
        let value = |outcome: u32, lane: usize| if has_lane(outcome, lane) { truth } else { 0 };
        let results = match comparison.paired {
            true => per_lane!(|lane| value(low, lane) & 0xffff | value(high, lane) << 16),
            false => per_lane!(|lane| value(low, lane)),
        };
        registers.set(dest, mask, results);
        Ok(())
    }))
}

fn select(s: &Statement) -> Option<Action> {
    let dest = s.dest(0)?;
    let a = s.source(1)?;
    let b = s.source(2)?;
    let condition = s.predicate(3)?;
    Some(action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        let chosen = registers.test(condition);
        let [a_low, b_low] = [*registers.get(a), *registers.get(b)];
        registers.set(
            dest,
            mask,
            per_lane!(|lane| if has_lane(chosen, lane) { a_low[lane] } else { b_low[lane] }),
        );
        if dest.is_wide() {
            let [a, b] = [*registers.get(a.high_half()), *registers.get(b.high_half())];
            registers.set(
                dest.high_half(),
                mask,
                per_lane!(|lane| if has_lane(chosen, lane) { a[lane] } else { b[lane] }),
            );
        }
        Ok(())
    }))
}

fn classify(s: &Statement, class: &str) -> Option<Action> {
    let is_in_class: fn(f64) -> bool = match class {
        "finite" => f64::is_finite,
        "infinite" => f64::is_infinite,
        "number" => |x| !x.is_nan(),
        "notanumber" => f64::is_nan,
        _ => return None,
    };
    let dest = s.dest_predicate(0)?;
    let source = s.source(1)?;
    let ty = s.ty()?;
    Some(scalar(move |warp, _, mask| {
        let values = warp.registers.get_wide(source);
        warp.registers.set_predicate(dest, mask, ballot!(|lane| is_in_class(ty.float(values[lane]))));
        Ok(())
    }))
}
