//! All that is asked of CUDA or Metal.

use candle_core::Result;

use crate::blob::Blob;

/// In the GPU's address space. Zero stands for an argument that is absent.
pub type Address = u64;

/// Threads in a block, for every kernel.
pub const THREADS: usize = 256;
/// Threads in a warp, which Metal calls a SIMD-group.
pub const LANES: usize = 32;
pub const WARPS: usize = THREADS / LANES;

/// The entry points of `source/kernels.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    JobsOfOneToken,
    JobsOfFewTokens,
    SmallTiles,
    LargeTiles,
    GroupByExpert,
    AttendNarrow,
    AttendWide,
    AttendExact,
    MergeSplits,
    IndexScores,
    IndexScoresExact,
    SelectBest,
    PoolKeys,
    DeltaRecords,
    DeltaStrips,
    StreamShares,
    MixStreams,
}

impl Kernel {
    /// With their names in the source, in the order of the variants.
    pub const ALL: [(Self, &str); 17] = [
        (Self::JobsOfOneToken, "jobs_of_one_token"),
        (Self::JobsOfFewTokens, "jobs_of_few_tokens"),
        (Self::SmallTiles, "small_tiles"),
        (Self::LargeTiles, "large_tiles"),
        (Self::GroupByExpert, "group_by_expert"),
        (Self::AttendNarrow, "attend_narrow"),
        (Self::AttendWide, "attend_wide"),
        (Self::AttendExact, "attend_exact"),
        (Self::MergeSplits, "merge_splits"),
        (Self::IndexScores, "index_scores"),
        (Self::IndexScoresExact, "index_scores_exact"),
        (Self::SelectBest, "select_best"),
        (Self::PoolKeys, "pool_keys"),
        (Self::DeltaRecords, "delta_records"),
        (Self::DeltaStrips, "delta_strips"),
        (Self::StreamShares, "stream_shares"),
        (Self::MixStreams, "mix_streams"),
    ];
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Launch {
    pub kernel: Kernel,
    /// The grid has one dimension.
    pub blocks: usize,
    pub shared_bytes: usize,
    /// The kernel's one parameter, a struct of `args.rs`.
    pub args: Vec<u8>,
}

/// Which compiler made the kernels. It decides their tile sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "a build has one of the two")]
pub enum Dialect {
    Cuda,
    Metal,
}

#[derive(Clone, Debug)]
pub struct Card {
    /// As `--device` spells it.
    pub id: String,
    pub name: String,
    pub dialect: Dialect,
    pub multiprocessors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
}

/// One GPU, with one queue: work is done in the order of the calls.
///
/// # Safety
///
/// The unsafe methods take addresses. Each range that they, or the kernels that they launch, read or write
/// must lie within one allocation of this driver that has not been freed.
pub trait Driver: Send {
    fn allocate(&mut self, bytes: usize) -> Result<Address>;

    /// Lets the GPU read these bytes where they lie, if it can. They are then freed like an allocation.
    fn map(&mut self, _bytes: &Blob) -> Option<Address> {
        None
    }

    /// Waits for the queue first.
    unsafe fn free(&mut self, address: Address) -> Result<()>;

    /// `bytes` may be reused when this returns.
    unsafe fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Waits for the queue first.
    unsafe fn download(&mut self, from: Address, out: &mut [u8]) -> Result<()>;

    unsafe fn run(&mut self, launches: Vec<Launch>) -> Result<()>;

    fn wait(&mut self) -> Result<()>;

    fn available_memory(&mut self) -> Result<usize>;
}
