//! What every kernel runs on: an instruction set, threads, and memory for weights.

use super::arena::Arena;
use super::pool::Pool;
use super::simd::Isa;

pub struct Cpu {
    pub isa: Isa,
    pub pool: Pool,
    pub arena: Arena,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self { isa, pool: Pool::new(threads)?, arena: Arena::default() })
    }
}
