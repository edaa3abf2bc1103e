// Joins the splits of attention's keys.
//
// A block has some columns of one row, and `merge_teams` teams that share the splits among them. A thread asks for
// its quad of all its team's splits before it uses any.

enum { TEAM_SPLITS = 16 };

struct MergeSpace {
  float4 sums[THREADS];
  float weights[THREADS];
  float highest[WARPS];
  float totals[WARPS];
};

INLINE void merge_row(CONSTANT Attend& args, ThreadId tid) {
  const uint team_threads = THREADS / args.merge_teams;
  const uint blocks_in_row = div_ceil(args.value_width, 4 * team_threads);
  const uint index = tid.block / blocks_in_row / args.block_rows;
  const uint row = tid.block / blocks_in_row % args.block_rows;
  const RowBlock block = find_rows(args, index, tid.lane);
  if (row >= block.rows) return;
  const uint keys = keys_of(args, block, block.rows - 1).count;
  const uint splits = div_ceil(keys, split_length(keys, args.splits));
  const uint team = tid.index / team_threads;
  const uint col = 4 * (tid.block % blocks_in_row * team_threads + tid.index % team_threads);

  Softmax own = {LOWEST, 0};
  if (tid.index < splits) {
    DEVICE const Softmax& partial = at<Softmax>(partial_row(args, index, row))[tid.index];
    own.max_score = partial.max_score;
    own.total = partial.total;
  }
  float4 values[TEAM_SPLITS];
  UNROLL for (uint i = 0; i < TEAM_SPLITS; i++) {
    const uint split = team + i * args.merge_teams;
    values[i] = all_four(0);
    if (split < splits) values[i] = load_quad(partial_values(args, index, row, split), col, args.value_width);
  }

  SHARED MergeSpace* space = shared_at<MergeSpace>(tid, 0);
  const float weight = own.total * exponential(own.max_score - block_max(own.max_score, space->highest, tid));
  space->weights[tid.index] = weight;
  const float factor = inverse(block_sum(weight, space->totals, tid));
  float4 sum = all_four(0);
  UNROLL for (uint i = 0; i < TEAM_SPLITS; i++) {
    sum = added(sum, times(values[i], all_four(space->weights[team + i * args.merge_teams])));
  }
  space->sums[tid.index] = sum;
  barrier();
  if (team > 0) return;
  for (uint other = 1; other < args.merge_teams; other++) sum = added(sum, space->sums[other * team_threads + tid.index]);
  store_quad(output_of(args, block, row), col, args.value_width, times(sum, all_four(factor)));
}

KERNEL(merge_splits, Attend, merge_row, 2)
