// Finds a row's highest values without sorting it, and lists them in the order of their indexes. A block does a row.

struct SelectCounts {
  Counter bins[THREADS];
  uint bins_in_warp[WARPS];
  uint above[WARPS];
  uint tied[WARPS];
  float highest[WARPS];
  float rests[WARPS];
  uint threshold;
  uint ties;
};

// The values to keep are those whose `ordered` keys are above `key`, and the first `ties` that equal it.
struct Threshold { uint key; uint ties; };

// A radix select: finds the threshold a byte at a time, from the top.
INLINE Threshold find_threshold(DEVICE const float* values, uint length, uint wanted, SHARED SelectCounts* counts, ThreadId tid) {
  const uint own_byte = THREADS - 1 - tid.index;
  Threshold threshold = {0, wanted};
  set_counter(counts->bins + own_byte, 0);
  barrier();
  KEEP_ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
    const uint known = 0xffffff00 << shift;
    for (uint i = tid.index; i < length; i += THREADS) {
      const uint key = ordered(values[i]);
      if ((key & known) == threshold.key) count_up(counts->bins + (key >> shift & 255));
    }
    barrier();
    const uint count = counter_value(counts->bins + own_byte);
    set_counter(counts->bins + own_byte, 0);
    uint through = running_sum(count, tid.lane);
    if (tid.lane == LANES - 1) counts->bins_in_warp[tid.warp] = through;
    barrier();
    for (uint warp = 0; warp < tid.warp; warp++) through += counts->bins_in_warp[warp];
    if (through - count < threshold.ties && threshold.ties <= through) {
      counts->threshold = threshold.key | own_byte << shift;
      counts->ties = threshold.ties - (through - count);
    }
    barrier();
    threshold.key = counts->threshold;
    threshold.ties = counts->ties;
  }
  return threshold;
}

INLINE void select_highest(CONSTANT Select& args, ThreadId tid) {
  SHARED SelectCounts* counts = shared_at<SelectCounts>(tid, 0);
  DEVICE const float* values = at<float>(args.values) + tid.block * args.stride;
  DEVICE uint* out = at<uint>(args.out) + tid.block * args.out_stride;
  const uint indexes = args.step ? keys_up_to(args.step, args.first_token + tid.block, 1).count : args.stride;
  const uint length = indexes / args.pool;
  const uint wanted = min_of(args.top_k, length);
  Threshold threshold = {0, 0};
  if (wanted > 0) threshold = find_threshold(values, length, wanted, counts, tid);

  // Each warp has a run of the row. It counts what it will keep, so that the later warps know where to write.
  const uint run = round_up(div_ceil(length, WARPS), LANES);
  const uint first = tid.warp * run + tid.lane;
  const uint end = (tid.warp + 1) * run;
  uint above = 0;
  uint tied = 0;
  float highest = LOWEST;
  for (uint i = first; i < min_of(end, length); i += LANES) {
    above += ordered(values[i]) > threshold.key;
    tied += ordered(values[i]) == threshold.key;
    highest = larger(highest, values[i]);
  }
  above = running_sum(above, tid.lane);
  tied = running_sum(tied, tid.lane);
  if (tid.lane == LANES - 1) {
    counts->above[tid.warp] = above;
    counts->tied[tid.warp] = tied;
  }
  highest = block_max(highest, counts->highest, tid);
  above = 0;
  tied = 0;
  for (uint warp = 0; warp < tid.warp; warp++) {
    above += counts->above[warp];
    tied += counts->tied[warp];
  }

  const float inverse_temperature = args.temperatures ? inverse(at<float>(args.temperatures)[tid.block]) : 1;
  const uint earlier_lanes = (1u << tid.lane) - 1;
  float rest = 0;
  for (uint i = first; i < end; i += LANES) {
    const float value = i < length ? values[i] : 0;
    const bool is_above = i < length && ordered(value) > threshold.key;
    const bool is_tied = i < length && ordered(value) == threshold.key;
    const uint lanes_above = lanes_where(is_above);
    const uint lanes_tied = lanes_where(is_tied);
    const uint tied_before = tied + popcount_of(lanes_tied & earlier_lanes);
    if (is_above || (is_tied && tied_before < threshold.ties)) {
      const uint rank = above + popcount_of(lanes_above & earlier_lanes) + min_of(tied_before, threshold.ties);
      for (uint member = 0; member < args.pool; member++) out[1 + rank * args.pool + member] = i * args.pool + member;
      if (args.temperatures) out[1 + wanted + rank] = bits_of(value);
    } else if (i < length && args.temperatures) {
      rest += exponential((value - highest) * inverse_temperature);
    }
    above += popcount_of(lanes_above);
    tied += popcount_of(lanes_tied);
  }
  const uint pooled = wanted * args.pool;
  const uint tail = indexes % args.pool;
  if (tid.index == 0) out[0] = pooled + tail;
  if (!args.temperatures) {
    for (uint i = tid.index; 1 + pooled + i < args.out_stride; i += THREADS) {
      out[1 + pooled + i] = i < tail ? indexes - tail + i : 0;
    }
    return;
  }
  rest = block_sum(rest, counts->rests, tid);
  if (tid.index == 0) out[1 + 2 * wanted] = bits_of(rest);
}
