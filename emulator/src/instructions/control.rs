//! Branches, barriers and exits.

use super::Statement;
use crate::fault::Fault;
use crate::machine::action::scalar;
use crate::machine::{Flow, Outcome, Reduction};
use crate::ptx::Operand;

pub fn decode(s: &Statement) -> Option<Flow> {
    let words: Vec<_> =
        s.opcode.iter().copied().filter(|word| !matches!(*word, "uni" | "aligned" | "cta")).collect();
    // Only barrier 0 is supported, and only for the whole block.
    match (&words[..], s.operands) {
        (["ret" | "exit"], []) => Some(Flow::Exit),
        (["trap"], []) => {
            Some(Flow::Plain(scalar(|_, _, _| Err(Fault::new("trap: the kernel stopped itself")))))
        }
        (["bra"], [Operand::Label(site)]) => Some(Flow::Branch(*site)),
        (["brx", "idx"], [_, Operand::List(labels)]) => {
            let site = |label: &Operand| if let Operand::Label(site) = label { Some(*site) } else { None };
            Some(Flow::Switch {
                index: s.source(0)?,
                targets: labels.iter().map(site).collect::<Option<_>>()?,
            })
        }
        (["bar", "warp", "sync"], [_]) => Some(Flow::WarpBarrier { members: s.source(0)? }),
        (["bar" | "barrier", "sync"], [Operand::Literal(0)]) => Some(Flow::Barrier(None)),
        (["bar" | "barrier", "red", operation, _], [_, Operand::Literal(0), _]) => {
            let output = match *operation {
                "popc" => Outcome::Count(s.target(0)?),
                "and" => Outcome::All(s.target_predicate(0)?),
                "or" => Outcome::Any(s.target_predicate(0)?),
                _ => return None,
            };
            Some(Flow::Barrier(Some(Reduction { input: s.predicate(2)?, output })))
        }
        _ => None,
    }
}
