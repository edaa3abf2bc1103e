// Finds a row's highest values without sorting it, and lists them in the order of their indexes. A block does a row.

struct Tallies {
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

// A byte of the key at a time, from the top.
INLINE Threshold find_threshold(DEVICE const float* values, uint length, uint wanted, SHARED Tallies* tallies, Place place) {
  const uint own_byte = THREADS - 1 - place.index;
  Threshold threshold = {0, wanted};
  set_counter(tallies->bins + own_byte, 0);
  barrier();
  KEEP_ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
    const uint known = 0xffffff00 << shift;
    for (uint i = place.index; i < length; i += THREADS) {
      const uint key = ordered(values[i]);
      if ((key & known) == threshold.key) count_up(tallies->bins + (key >> shift & 255));
    }
    barrier();
    const uint count = counter_value(tallies->bins + own_byte);
    set_counter(tallies->bins + own_byte, 0);
    uint through = running_sum(count, place.lane);
    if (place.lane == LANES - 1) tallies->bins_in_warp[place.warp] = through;
    barrier();
    for (uint warp = 0; warp < place.warp; warp++) through += tallies->bins_in_warp[warp];
    if (through - count < threshold.ties && threshold.ties <= through) {
      tallies->threshold = threshold.key | own_byte << shift;
      tallies->ties = threshold.ties - (through - count);
    }
    barrier();
    threshold.key = tallies->threshold;
    threshold.ties = tallies->ties;
  }
  return threshold;
}

INLINE void select_highest(CONSTANT Select& args, Place place) {
  SHARED Tallies* tallies = shared_at<Tallies>(place, 0);
  DEVICE const float* values = at<float>(args.values) + place.block * args.stride;
  DEVICE uint* out = at<uint>(args.out) + place.block * args.out_stride;
  const uint indexes = args.step ? keys_up_to(args.step, args.first_token + place.block, 1).count : args.stride;
  const uint length = indexes / args.pool;
  const uint wanted = least(args.top_k, length);
  Threshold threshold = {0, 0};
  if (wanted > 0) threshold = find_threshold(values, length, wanted, tallies, place);

  // Each warp has a run of the row. It counts what it will keep, so that the later warps know where to write.
  const uint run = round_up(div_ceil(length, WARPS), LANES);
  const uint first = place.warp * run + place.lane;
  const uint end = (place.warp + 1) * run;
  uint above = 0;
  uint tied = 0;
  float highest = LOWEST;
  for (uint i = first; i < least(end, length); i += LANES) {
    above += ordered(values[i]) > threshold.key;
    tied += ordered(values[i]) == threshold.key;
    highest = larger(highest, values[i]);
  }
  above = running_sum(above, place.lane);
  tied = running_sum(tied, place.lane);
  if (place.lane == LANES - 1) {
    tallies->above[place.warp] = above;
    tallies->tied[place.warp] = tied;
  }
  highest = block_max(highest, tallies->highest, place);
  above = 0;
  tied = 0;
  for (uint warp = 0; warp < place.warp; warp++) {
    above += tallies->above[warp];
    tied += tallies->tied[warp];
  }

  const float coldness = args.temperatures ? inverse(at<float>(args.temperatures)[place.block]) : 1;
  const uint earlier_lanes = (1u << place.lane) - 1;
  float rest = 0;
  for (uint i = first; i < end; i += LANES) {
    const float value = i < length ? values[i] : 0;
    const bool is_above = i < length && ordered(value) > threshold.key;
    const bool is_tied = i < length && ordered(value) == threshold.key;
    const uint lanes_above = lanes_where(is_above);
    const uint lanes_tied = lanes_where(is_tied);
    const uint tied_before = tied + ones(lanes_tied & earlier_lanes);
    if (is_above || (is_tied && tied_before < threshold.ties)) {
      const uint rank = above + ones(lanes_above & earlier_lanes) + least(tied_before, threshold.ties);
      for (uint member = 0; member < args.pool; member++) out[1 + rank * args.pool + member] = i * args.pool + member;
      if (args.temperatures) out[1 + wanted + rank] = bits_of(value);
    } else if (i < length && args.temperatures) {
      rest += exponential((value - highest) * coldness);
    }
    above += ones(lanes_above);
    tied += ones(lanes_tied);
  }
  const uint pooled = wanted * args.pool;
  const uint tail = indexes % args.pool;
  if (place.index == 0) out[0] = pooled + tail;
  if (!args.temperatures) {
    for (uint i = place.index; 1 + pooled + i < args.out_stride; i += THREADS) {
      out[1 + pooled + i] = i < tail ? indexes - tail + i : 0;
    }
    return;
  }
  rest = block_sum(rest, tallies->rests, place);
  if (place.index == 0) out[1 + 2 * wanted] = bits_of(rest);
}
