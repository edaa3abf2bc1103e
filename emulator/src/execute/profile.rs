//! Counts what a warp waits for: its loads from global memory, and the rounds in which they come.
//!
//! A warp runs its instructions in order, and stalls at the first that needs a load's result. All loads that it has
//! issued by then are taken to arrive together, as one *round*. The order is the PTX's, which `ptxas` may improve on.

/// The source files that a kernel's rounds can be counted for.
pub const MAX_FILES: usize = u64::BITS as usize;

/// The variables that an instruction reads and writes.
pub struct Dataflow {
    pub role: Role,
    pub reads: Box<[usize]>,
    pub writes: Box<[usize]>,
}

#[derive(Clone, Copy)]
pub enum Role {
    /// A load from global memory, with a bit for each source file that it is in, or was inlined through.
    Load {
        files: u64,
    },
    /// A copy between variables, which `ptxas` removes. It passes a load on without waiting for it.
    Move,
    MatrixProduct,
    Other,
}

/// The load that a variable waits for, if `round` is the warp's open one.
#[derive(Clone, Copy, Default)]
struct AwaitedLoad {
    round: u64,
    files: u64,
}

/// One warp's counts in one block.
pub struct WarpCounts {
    pub loads: u64,
    pub matrix_products: u64,
    /// For each source file, the rounds in which the warp waited for a load of that file.
    pub rounds: [u64; MAX_FILES],
}

impl Default for WarpCounts {
    fn default() -> Self {
        Self { loads: 0, matrix_products: 0, rounds: [0; MAX_FILES] }
    }
}

#[derive(Default)]
pub struct WarpProfile {
    pub counts: WarpCounts,
    variables: Vec<AwaitedLoad>,
    /// Rounds are numbered across blocks, so that nothing has to be cleared between them.
    open_round: u64,
}

impl WarpProfile {
    pub fn begin_block(&mut self, variables: usize) {
        self.variables.resize(variables.max(self.variables.len()), AwaitedLoad::default());
        self.counts = WarpCounts::default();
        self.open_round += 1;
    }

    pub fn run(&mut self, instruction: &Dataflow) {
        let mut inputs = instruction.reads.iter().map(|&variable| self.variables[variable]);
        let awaited = inputs.find(|load| load.round == self.open_round);
        if let Some(load) = awaited
            && !matches!(instruction.role, Role::Move)
        {
            self.end_round(load.files);
        }
        let result = match instruction.role {
            Role::Load { files } => {
                self.counts.loads += 1;
                AwaitedLoad { round: self.open_round, files }
            }
            // Where lanes have diverged, a move for some must not hide the load of the others.
            Role::Move if let Some(load) = awaited => load,
            Role::MatrixProduct => return self.counts.matrix_products += 1,
            Role::Move | Role::Other => return,
        };
        for &variable in &instruction.writes {
            self.variables[variable] = result;
        }
    }

    fn end_round(&mut self, files: u64) {
        for (file, rounds) in self.counts.rounds.iter_mut().enumerate() {
            *rounds += files >> file & 1;
        }
        self.open_round += 1;
    }
}
