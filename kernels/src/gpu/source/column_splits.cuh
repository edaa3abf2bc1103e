// Joins the blocks that share a tile's columns.
//
// Each leaves its sums in `partial`, which is [tiles, splits, TOKENS, TILE_ROWS], and counts its arrival. The last to
// arrive adds them up in the order of the splits, so no block waits, and the result is the same in every run.
// `arrivals` has a counter for each tile, which is zero again when all have arrived.

// Gives whether this block is the last, whose `results` then are those of all columns.
template <uint TOKENS> INLINE bool join_splits(const Matmul& p, uint slots, float* results, ThreadId tid) {
  enum { SPLIT_QUADS = TOKENS * TILE_ROWS / 4, SPLITS_AT_ONCE = 8 };
  const uint tile = tid.block / p.splits;
  float4* partial = at<float4>(p.partial) + tile * p.splits * SPLIT_QUADS + tid.lane;
  for (uint slot = tid.warp; slot < slots; slot += WARPS) {
    const float4 sums = reinterpret_cast<float4*>(results + slot * RESULT_STRIDE)[tid.lane];
    partial[tid.block % p.splits * SPLIT_QUADS + slot * LANES] = sums;
  }
  __threadfence();
  barrier();
  // The answer goes in the padding of the first slot's results.
  if (tid.index == 0) {
    const uint earlier = atomicInc(at<uint>(p.arrivals) + tile, p.splits - 1);
    results[TILE_ROWS] = earlier == p.splits - 1;
  }
  barrier();
  if (results[TILE_ROWS] == 0) return false;
  __threadfence();

  for (uint slot = tid.warp; slot < slots; slot += WARPS) {
    float4 total = all_four(0);
    KEEP_ROLLED for (uint first = 0; first < p.splits; first += SPLITS_AT_ONCE) {
      float4 sums[SPLITS_AT_ONCE];
      UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) {
        sums[i] = all_four(0);
        if (first + i < p.splits) sums[i] = partial[(first + i) * SPLIT_QUADS + slot * LANES];
      }
      UNROLL for (uint i = 0; i < SPLITS_AT_ONCE; i++) total = added(total, sums[i]);
    }
    reinterpret_cast<float4*>(results + slot * RESULT_STRIDE)[tid.lane] = total;
  }
  warp_barrier();
  return true;
}
