//! What every kernel runs on: an instruction set, threads, and memory for weights.

use super::arena::Arena;
use super::pool::Pool;
use super::simd::Isa;
use super::topology::{Team, Topology};

/// The values in one task of an elementwise op: enough to be worth waking another thread.
pub const TASK_VALUES: usize = 8192;

pub struct Cpu {
    pub isa: Isa,
    pub pool: Pool,
    /// One for each of the pool's teams.
    pub arenas: Vec<Arena>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: Option<usize>) -> std::io::Result<Self> {
        let topology = Topology::detect();
        let threads = threads.unwrap_or_else(|| topology.default_threads()).max(1);
        Self::in_teams(isa, threads, topology.teams(threads))
    }

    pub fn in_teams(isa: Isa, threads: usize, teams: Vec<Team>) -> std::io::Result<Self> {
        let pool = Pool::new(threads, &teams)?;
        Ok(Self { isa, pool, arenas: teams.into_iter().map(Arena::new).collect() })
    }
}
