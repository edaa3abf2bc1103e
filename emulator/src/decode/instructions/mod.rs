//! A decoder for each family of instructions, which turns a statement into what it does.
//!
//! Invariant: a decoder returns `None` for a modifier or an operand that it does not know, so an instruction
//! is never run as a simpler one. An action reads all its operands before it writes any.

mod atomic;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod load_store;
mod matrix;
mod moves;
mod packed;

use super::statement::Statement;
use crate::execute::Flow;

pub fn decode(s: &Statement) -> Option<Flow> {
    let is_float = s.ty().is_some_and(|ty| ty.is_float());
    let action = match s.name() {
        "bra" | "brx" | "ret" | "exit" | "trap" | "bar" | "barrier" => return control::decode(s),
        "shfl" | "vote" | "redux" | "match" | "activemask" => return collective::decode(s),
        "mma" | "ldmatrix" | "movmatrix" => return matrix::decode(s),
        "atom" | "red" | "membar" | "fence" => atomic::decode(s),
        "ld" | "st" if s.has("relaxed") || s.has("acquire") || s.has("release") => atomic::decode(s),
        "ld" | "ldu" | "st" | "cp" | "prefetch" => load_store::decode(s),
        _ if s.opcode.last() == Some(&"pred") => compare::logic(s),
        "setp" | "set" | "selp" | "testp" => compare::decode(s),
        "mov" | "cvta" | "isspacep" => moves::decode(s),
        "cvt" => convert::decode(s),
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" => bits::decode(s),
        "prmt" | "bfe" | "bfi" | "bfind" | "popc" | "clz" | "brev" => bits::decode(s),
        name if name.starts_with('v') || name.starts_with("dp") => packed::decode(s),
        _ if is_float => float::decode(s),
        _ => integer::decode(s),
    };
    action.map(Flow::Plain)
}
