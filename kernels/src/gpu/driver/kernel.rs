//! The kernels, and the size of their blocks.

use crate::format::Format;

/// Threads in a block, for every kernel.
pub const THREADS: usize = 256;
/// Threads in a warp, which Metal calls a SIMD-group.
pub const LANES: usize = 32;
pub const WARPS: usize = THREADS / LANES;

/// The entry points that `KERNEL` declares in `source/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Any job but a product. A device that joins jobs has one of the four below do it.
    SmallJob(JobKind),
    JobsOfOneToken,
    JobsOfFewTokens,
    GeneralJobsOfOneToken,
    GeneralJobsOfFewTokens,
    SmallTiles,
    LargeTiles,
    /// Metal's product for a gate's format and the main weights', or for every format.
    Product(ProductKernel, Option<[Format; 2]>),
    GroupByExpert,
    AttendNarrow,
    AttendMedium,
    AttendWide,
    AttendExact,
    AttendPages {
        key_width: u32,
        value_width: u32,
    },
    MergeSplits,
    ExpandKeys,
    IndexScores,
    IndexScoresExact,
    SelectBest,
    PoolKeys,
    DeltaRecords,
    DeltaStrips,
    StreamShares,
    MixStreams,
}

/// In the order of `JobKind` in `source/jobs.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum JobKind {
    Matmul,
    Norm,
    Rotate,
    Route,
    WeightedSum,
    Gather,
    Gate,
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProductKernel {
    MatvecOfOneToken,
    MatvecOfFewTokens,
    HalfTiles,
    FloatTiles,
}

impl Kernel {
    /// The kernel's name in the source.
    pub fn name(self) -> &'static str {
        match self {
            Self::SmallJob(JobKind::Norm) => "norm_job",
            Self::SmallJob(JobKind::Rotate) => "rotate_job",
            Self::SmallJob(JobKind::Route) => "route_job",
            Self::SmallJob(JobKind::WeightedSum) => "weighted_sum_job",
            Self::SmallJob(JobKind::Gather) => "gather_job",
            Self::SmallJob(JobKind::Gate) => "gate_job",
            Self::SmallJob(JobKind::Matmul | JobKind::Round) => unreachable!("no device has this kernel"),
            Self::JobsOfOneToken => "jobs_of_one_token",
            Self::JobsOfFewTokens => "jobs_of_few_tokens",
            Self::GeneralJobsOfOneToken => "general_jobs_of_one_token",
            Self::GeneralJobsOfFewTokens => "general_jobs_of_few_tokens",
            Self::SmallTiles => "small_tiles",
            Self::LargeTiles => "large_tiles",
            Self::Product(ProductKernel::MatvecOfOneToken, _) => "matvec_of_one_token",
            Self::Product(ProductKernel::MatvecOfFewTokens, _) => "matvec_of_few_tokens",
            Self::Product(ProductKernel::HalfTiles, _) => "half_tiles",
            Self::Product(ProductKernel::FloatTiles, _) => "float_tiles",
            Self::GroupByExpert => "group_by_expert",
            Self::AttendNarrow => "attend_narrow",
            Self::AttendMedium => "attend_medium",
            Self::AttendWide => "attend_wide",
            Self::AttendExact => "attend_exact",
            Self::AttendPages { .. } => "attend_pages",
            Self::MergeSplits => "merge_splits",
            Self::ExpandKeys => "expand_keys",
            Self::IndexScores => "index_scores",
            Self::IndexScoresExact => "index_scores_exact",
            Self::SelectBest => "select_best",
            Self::PoolKeys => "pool_keys",
            Self::DeltaRecords => "delta_records",
            Self::DeltaStrips => "delta_strips",
            Self::StreamShares => "stream_shares",
            Self::MixStreams => "mix_streams",
        }
    }

    /// The kernel for jobs. A general one takes every weight format.
    pub fn for_jobs(has_few_tokens: bool, is_general: bool) -> Self {
        match (has_few_tokens, is_general) {
            (false, false) => Self::JobsOfOneToken,
            (true, false) => Self::JobsOfFewTokens,
            (false, true) => Self::GeneralJobsOfOneToken,
            (true, true) => Self::GeneralJobsOfFewTokens,
        }
    }

    /// The leanest kernel that can do the work of both, if any can.
    pub fn joined_with(self, other: Self) -> Option<Self> {
        match (self.job_needs(), other.job_needs()) {
            (Some(own), Some(other)) => Some(Self::for_jobs(own.0 || other.0, own.1 || other.1)),
            _ => (self == other).then_some(self),
        }
    }

    /// The reverse of [`Self::for_jobs`].
    fn job_needs(self) -> Option<(bool, bool)> {
        if let Self::SmallJob(_) = self {
            return Some((false, false));
        }
        let all = [(false, false), (true, false), (false, true), (true, true)];
        all.into_iter()
            .find(|&(has_few_tokens, is_general)| Self::for_jobs(has_few_tokens, is_general) == self)
    }
}
