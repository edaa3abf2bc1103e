// Every kernel, in the C++ that CUDA and Metal share. `gpu/driver/kernel.rs` names the entry points.
//
// Safety: a kernel reads and writes only what its arguments describe, and the code that launches it checks
// those against the buffers. The emulator checks bounds, races and unwritten memory in every test.

#include "args.h"
#include "common.h"
#include "formats.h"
#include "inputs.h"
#include "norm.h"
#include "routing.h"
#include "matvec.h"
#include "tiles.h"
#include "rope.h"
#include "rows.h"
#include "attention.h"
#include "merge.h"
#include "indexer.h"
#include "select.h"
#include "delta.h"
#include "streams.h"

// The job that this block works on. `tid.block` is then counted from that job's first block.
INLINE uint find_job(CONSTANT Jobs& launch, THREAD ThreadId& tid) {
  uint job = 0;
  while (tid.block >= launch.jobs[job].blocks) tid.block -= launch.jobs[job++].blocks;
  return job;
}

template <uint TOKENS, bool IS_GENERAL> INLINE void run_job(CONSTANT Jobs& launch, ThreadId tid) {
  CONSTANT PackedJob& job = launch.jobs[find_job(launch, tid)];
  switch (job.kind) {
    case MATMUL: return matvec<TOKENS, IS_GENERAL>(job.matmul, tid);
    case NORM: return normalize_rows(job.norm, tid);
    case ROTATE: return rotate_rows(job.rotation, tid);
    case ROUTE: return route_tokens(job.route, tid);
    case WEIGHTED_SUM: return weighted_sum(job.weighted_sum, tid);
    case GATHER: return gather_rows(job.gather, tid);
    case APPLY_GATE: return apply_gate(job.gate, tid);
#ifdef HAS_INTEGER_PRODUCTS
    case ROUND: return round_rows(job.rounding, tid);
#endif
  }
}

template <uint TOKENS> INLINE void run_tile(CONSTANT Jobs& launch, ThreadId tid) {
  CONSTANT PackedJob& job = launch.jobs[find_job(launch, tid)];
  multiply_tile<TOKENS>(job.matmul, tid);
}

KERNEL(jobs_of_one_token, Jobs, (run_job<1, false>), 4)
KERNEL(jobs_of_few_tokens, Jobs, (run_job<FEW_TOKENS, false>), 2)
KERNEL(general_jobs_of_one_token, Jobs, (run_job<1, true>), 2)
KERNEL(general_jobs_of_few_tokens, Jobs, (run_job<FEW_TOKENS, true>), 2)
KERNEL(small_tiles, Jobs, run_tile<32>, 2)
KERNEL(large_tiles, Jobs, run_tile<64>, 2)
KERNEL(group_by_expert, Grouping, group_pairs, 1)
KERNEL(attend_narrow, Attend, attend<Narrow>, 1)
KERNEL(attend_medium, Attend, attend<Medium>, 1)
KERNEL(attend_wide, Attend, attend<Wide>, 1)
KERNEL(attend_exact, Attend, attend<Exact>, 1)
KERNEL(merge_splits, Attend, merge_row, 2)
KERNEL(index_scores, Index, score_keys<Wide>, 2)
KERNEL(index_scores_exact, Index, score_keys<Exact>, 1)
KERNEL(select_best, Select, select_highest, 1)
KERNEL(pool_keys, Pools, pool_channel, 2)
KERNEL(delta_records, Delta, fill_records, 2)
KERNEL(delta_strips, Delta, advance_strip, 2)
KERNEL(stream_shares, Shares, find_shares, 2)
KERNEL(mix_streams, Mix, mix_rows, 2)

#ifdef HAS_EXPANSION
#include "expansion.cuh"
KERNEL(expand_keys, Expand, expand_latents, 1)
#endif
