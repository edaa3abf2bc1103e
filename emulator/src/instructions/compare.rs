//! Comparisons, selection, and logic on predicates.

use super::Statement;
use crate::machine::action::{Action, action, scalar};
use crate::machine::lanes::{ALL, ballot, holds, per_lane};
use crate::machine::registers::{Predicate, Register, Registers};
use crate::number::Type;

pub fn decode(s: &Statement) -> Option<Action> {
    match s.opcode {
        ["selp", _] => select(s),
        ["testp", class, _] => classify(s, class),
        ["setp", ..] => set_predicate(s, Comparison::parse(s)?),
        ["set", ..] => set(s, Comparison::parse(s)?),
        _ => None,
    }
}

pub fn logic(s: &Statement) -> Option<Action> {
    let target = s.target_predicate(0)?;
    let (a, b, join) = match s.opcode {
        ["mov", _] => (s.predicate(1)?, Predicate::TRUE, Join::And),
        ["not", _] => (s.predicate(1)?.negated(), Predicate::TRUE, Join::And),
        [name, _] => (s.predicate(1)?, s.predicate(2)?, Join::parse(name)?),
        _ => return None,
    };
    Some(scalar(move |warp, _, mask| {
        let result = join.apply(warp.registers.test(a), warp.registers.test(b));
        warp.registers.set_predicate(target, mask, result);
        Ok(())
    }))
}

#[derive(Clone, Copy)]
enum Join {
    And,
    Or,
    Xor,
}

impl Join {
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

/// The outcomes for which a test holds, each as a mask of all lanes or of none.
#[derive(Clone, Copy)]
struct Test {
    less: u32,
    equal: u32,
    greater: u32,
    unordered: u32,
}

impl Test {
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
struct Comparison {
    test: Test,
    ty: Type,
    paired: bool,
    a: Register,
    b: Register,
    /// The predicate that the outcome is joined with.
    other: Predicate,
    join: Join,
}

impl Comparison {
    fn parse(s: &Statement) -> Option<Self> {
        let test = *s.opcode.get(1)?;
        s.allow(|word| word == test || word == "ftz" || Join::parse(word).is_some())?;
        let join = s.opcode.iter().find_map(|word| Join::parse(word));
        Some(Self {
            test: Test::parse(test)?,
            ty: s.ty()?,
            paired: s.is_paired(),
            a: s.source(1)?,
            b: s.source(2)?,
            other: if join.is_some() { s.predicate(3)? } else { Predicate::TRUE },
            join: join.unwrap_or(Join::And),
        })
    }

    /// The lanes in which the test holds for the values that start at bit `at`.
    fn of_any_type(&self, registers: &Registers, at: u32) -> u32 {
        let [a, b] = [self.a, self.b].map(|source| registers.get_wide(source).map(|x| x >> at));
        if self.ty.is_float() {
            self.test.apply(&a.map(|x| self.ty.float(x)), &b.map(|x| self.ty.float(x)))
        } else {
            self.test.apply(&a.map(|x| self.ty.integer(x)), &b.map(|x| self.ty.integer(x)))
        }
    }

    #[inline(always)]
    fn joined(&self, registers: &Registers, outcome: u32) -> u32 {
        self.join.apply(outcome, registers.test(self.other))
    }
}

fn set_predicate(s: &Statement, comparison: Comparison) -> Option<Action> {
    let targets: Option<Vec<_>> = s.list(0)?.iter().map(|item| s.slots.target_predicate(item)).collect();
    let targets = targets?;
    let Comparison { test, ty, a, b, .. } = comparison;
    let width = ty.width();
    let target = targets[0];
    macro_rules! on_keys {
        (|$registers:ident, $source:ident| $keys:expr) => {
            action!(|warp, _, mask| {
                let $registers = &mut warp.registers;
                let $source = a;
                let a = $keys;
                let $source = b;
                let outcome = comparison.joined($registers, test.apply(&a, &$keys));
                $registers.set_predicate(target, mask, outcome);
                Ok(())
            })
        };
    }
    Some(match (ty, &targets[..]) {
        (Type::F32, [_]) => on_keys!(|registers, source| {
            let values = registers.get(source);
            per_lane!(|lane| f32::from_bits(values[lane]))
        }),
        (Type::Signed(64) | Type::Unsigned(64), [_]) => on_keys!(|registers, source| {
            let values = registers.get_wide(source);
            per_lane!(|lane| width.rank_wide(values[lane]))
        }),
        (Type::Signed(_) | Type::Unsigned(_), [_]) => on_keys!(|registers, source| {
            let values = registers.get(source);
            per_lane!(|lane| width.rank(values[lane]))
        }),
        // A second predicate gets the outcome for the upper halves, or else the opposite outcome.
        _ => scalar(move |warp, _, mask| {
            let registers = &mut warp.registers;
            let first = comparison.of_any_type(registers, 0);
            let second = if comparison.paired { comparison.of_any_type(registers, 16) } else { !first };
            let outcomes = [first, second].map(|outcome| comparison.joined(registers, outcome));
            for (target, outcome) in targets.iter().zip(outcomes) {
                registers.set_predicate(*target, mask, outcome);
            }
            Ok(())
        }),
    })
}

fn set(s: &Statement, comparison: Comparison) -> Option<Action> {
    let target = s.target(0)?;
    let result = *s.types().first()?;
    let truth = if result.is_float() { result.nearest(1.0) as u32 } else { u32::MAX };
    Some(scalar(move |warp, _, mask| {
        let registers = &mut warp.registers;
        let low = comparison.joined(registers, comparison.of_any_type(registers, 0));
        let high = comparison.joined(registers, comparison.of_any_type(registers, 16));
        let value = |outcome: u32, lane: usize| if holds(outcome, lane) { truth } else { 0 };
        let results = match comparison.paired {
            true => per_lane!(|lane| value(low, lane) & 0xffff | value(high, lane) << 16),
            false => per_lane!(|lane| value(low, lane)),
        };
        registers.set(target, mask, results);
        Ok(())
    }))
}

fn select(s: &Statement) -> Option<Action> {
    let target = s.target(0)?;
    let a = s.source(1)?;
    let b = s.source(2)?;
    let condition = s.predicate(3)?;
    Some(action!(|warp, _, mask| {
        let registers = &mut warp.registers;
        let chosen = registers.test(condition);
        let [a_low, b_low] = [*registers.get(a), *registers.get(b)];
        registers.set(
            target,
            mask,
            per_lane!(|lane| if holds(chosen, lane) { a_low[lane] } else { b_low[lane] }),
        );
        if target.is_wide() {
            let [a, b] = [*registers.get(a.high_half()), *registers.get(b.high_half())];
            registers.set(
                target.high_half(),
                mask,
                per_lane!(|lane| if holds(chosen, lane) { a[lane] } else { b[lane] }),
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
    let target = s.target_predicate(0)?;
    let source = s.source(1)?;
    let ty = s.ty()?;
    Some(scalar(move |warp, _, mask| {
        let values = warp.registers.get_wide(source);
        warp.registers.set_predicate(target, mask, ballot!(|lane| is_in_class(ty.float(values[lane]))));
        Ok(())
    }))
}
