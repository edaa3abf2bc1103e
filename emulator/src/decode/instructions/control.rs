//! Branches, barriers and exits.

use crate::decode::statement::Statement;
use crate::execute::action::scalar;
use crate::execute::{BarrierReduction, Flow, ReductionOutput};
use crate::fault::KernelFault;
use crate::ptx::Operand;

pub fn decode(s: &Statement) -> Option<Flow> {
    let words: Vec<_> =
        s.opcode.iter().copied().filter(|word| !matches!(*word, "uni" | "aligned" | "cta")).collect();
    // Only barrier 0 is supported, and only for the whole block.
    match (&words[..], s.operands) {
        (["ret" | "exit"], []) => Some(Flow::Exit),
        (["trap"], []) => {
            Some(Flow::Plain(scalar(|_, _, _| Err(KernelFault::new("trap: the kernel stopped itself")))))
        }
        (["bra"], [Operand::Label(pc)]) => Some(Flow::Branch(*pc)),
        (["brx", "idx"], [_, Operand::List(labels)]) => {
            let pc = |label: &Operand| if let Operand::Label(pc) = label { Some(*pc) } else { None };
            Some(Flow::Switch { index: s.source(0)?, targets: labels.iter().map(pc).collect::<Option<_>>()? })
        }
        (["bar", "warp", "sync"], [_]) => Some(Flow::WarpBarrier { member_mask: s.source(0)? }),
        (["bar" | "barrier", "sync"], [Operand::Literal(0)]) => Some(Flow::Barrier(None)),
        (["bar" | "barrier", "red", operation, _], [_, Operand::Literal(0), _]) => {
            let output = match *operation {
                "popc" => ReductionOutput::Count(s.dest(0)?),
                "and" => ReductionOutput::All(s.dest_predicate(0)?),
                "or" => ReductionOutput::Any(s.dest_predicate(0)?),
                _ => return None,
            };
            Some(Flow::Barrier(Some(BarrierReduction { input: s.predicate(2)?, output })))
        }
        _ => None,
    }
}
