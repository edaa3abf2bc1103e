//! The kernels that every driver loads, and the size of their blocks.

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
    /// Every kernel with its name in the source, in the order of the variants.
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
