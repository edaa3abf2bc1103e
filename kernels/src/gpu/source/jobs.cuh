// The CUDA kernels that take several independent jobs in one launch.

enum JobKind { MATMUL, NORM, ROTATE, ROUTE, WEIGHTED_SUM, GATHER, APPLY_GATE, ROUND };
struct PackedJob {
  uint kind, blocks;
  union {
    Matmul matmul; Norm norm; Rotate rotation; Route route; WeightedSum weighted_sum; Gather gather; Gate gate;
    Round rounding;
  };
};
struct Jobs { PackedJob jobs[4]; };

// The job that this block works on. `tid.block` is then counted from that job's first block.
INLINE uint find_job(const Jobs& launch, ThreadId& tid) {
  uint job = 0;
  while (tid.block >= launch.jobs[job].blocks) tid.block -= launch.jobs[job++].blocks;
  return job;
}

template <uint TOKENS, bool IS_GENERAL> INLINE void run_job(const Jobs& launch, ThreadId tid) {
  const PackedJob& job = launch.jobs[find_job(launch, tid)];
  switch (job.kind) {
    case MATMUL: return matvec<TOKENS, IS_GENERAL>(job.matmul, tid);
    case NORM: return normalize_rows(job.norm, tid);
    case ROTATE: return rotate_rows(job.rotation, tid);
    case ROUTE: return route_tokens(job.route, tid);
    case WEIGHTED_SUM: return weighted_sum(job.weighted_sum, tid);
    case GATHER: return gather_rows(job.gather, tid);
    case APPLY_GATE: return apply_gate(job.gate, tid);
    case ROUND: return round_rows(job.rounding, tid);
  }
}

template <uint TOKENS> INLINE void run_tile(const Jobs& launch, ThreadId tid) {
  const PackedJob& job = launch.jobs[find_job(launch, tid)];
  multiply_tile<TOKENS>(job.matmul, tid);
}

KERNEL(jobs_of_one_token, Jobs, (run_job<1, false>), 4)
KERNEL(jobs_of_few_tokens, Jobs, (run_job<FEW_TOKENS, false>), 2)
KERNEL(general_jobs_of_one_token, Jobs, (run_job<1, true>), 2)
KERNEL(general_jobs_of_few_tokens, Jobs, (run_job<FEW_TOKENS, true>), 2)
KERNEL(small_tiles, Jobs, run_tile<32>, 2)
KERNEL(large_tiles, Jobs, run_tile<64>, 2)
