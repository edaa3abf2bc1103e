// Finds a row's highest values without sorting it, and lists them in the order of their indexes.
//
// A block holds one *part* of a row in its registers, and keeps the part's `top_k` best. What the parts keep is the
// row of the next round, until one part is left.

enum { THREAD_VALUES = 32, PART_VALUES = THREADS * THREAD_VALUES };

// The start of the workspace. The places of the kept values follow it.
struct SelectCounts {
  Counter bins[THREADS];
  uint in_warp[WARPS];
  uint kept_in_warp[WARPS];
  float highest[WARPS];
  float rests[WARPS];
  uint threshold;
  uint ties;
};

// The softmax mass of the logits that a part did not keep, relative to its highest.
struct Mass { float highest; float rest; };

// A thread's values, which are neighbours, as `ordered` keys.
struct OwnKeys { uint keys[THREAD_VALUES]; uint count; };

// The values to keep are those whose keys are above `key`, and the first `ties` that equal it.
struct Threshold { uint key; uint ties; };

// The sum over this thread and those before it. The whole block must call this, with `WARPS` words that no thread is
// still reading.
INLINE uint block_running_sum(uint x, SHARED uint* by_warp, ThreadId tid) {
  uint through = running_sum(x, tid.lane);
  if (tid.lane == LANES - 1) by_warp[tid.warp] = through;
  barrier();
  for (uint warp = 0; warp < tid.warp; warp++) through += by_warp[warp];
  return through;
}

// A radix select: finds the threshold a byte at a time, from the top.
INLINE Threshold find_threshold(THREAD const OwnKeys& own, uint wanted, SHARED SelectCounts* counts, ThreadId tid) {
  const uint own_byte = THREADS - 1 - tid.index;
  Threshold threshold = {0, wanted};
  set_counter(counts->bins + own_byte, 0);
  barrier();
  KEEP_ROLLED for (int shift = 24; shift >= 0; shift -= 8) {
    const uint known = 0xffffff00 << shift;
    UNROLL for (uint i = 0; i < THREAD_VALUES; i++) {
      if (i < own.count && (own.keys[i] & known) == threshold.key) count_up(counts->bins + (own.keys[i] >> shift & 255));
    }
    barrier();
    const uint count = counter_value(counts->bins + own_byte);
    set_counter(counts->bins + own_byte, 0);
    const uint through = block_running_sum(count, counts->in_warp, tid);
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

INLINE OwnKeys load_keys(Address values, uint length, ThreadId tid) {
  const uint first = tid.index * THREAD_VALUES;
  float4 quads[THREAD_VALUES / 4];
  UNROLL for (uint i = 0; i < THREAD_VALUES / 4; i++) quads[i] = load_quad(values, first + 4 * i, length);
  OwnKeys own;
  UNROLL for (uint i = 0; i < THREAD_VALUES; i++) own.keys[i] = ordered(value_of(quads[i / 4], i % 4));
  own.count = min_of(THREAD_VALUES, max_of(length, first) - first);
  return own;
}

// Lists the places of the part's `wanted` best values, and gives a bit for each of the thread's own among them.
INLINE uint keep_best(THREAD const OwnKeys& own, uint wanted, SHARED uint* places, ThreadId tid) {
  SHARED SelectCounts* counts = shared_at<SelectCounts>(tid, 0);
  Threshold threshold = {0, 0};
  if (wanted > 0) threshold = find_threshold(own, wanted, counts, tid);
  // Those above the threshold are counted in the high half, and the tied ones in the low.
  uint both = 0;
  UNROLL for (uint i = 0; i < THREAD_VALUES; i++) {
    if (i < own.count) both += own.keys[i] > threshold.key ? 0x10000 : own.keys[i] == threshold.key ? 1 : 0;
  }
  const uint before = block_running_sum(both, counts->kept_in_warp, tid) - both;
  uint tied = before & 0xffff;
  uint rank = (before >> 16) + min_of(tied, threshold.ties);
  uint kept = 0;
  UNROLL for (uint i = 0; i < THREAD_VALUES; i++) {
    if (i >= own.count || own.keys[i] < threshold.key) continue;
    if (own.keys[i] == threshold.key && tied++ >= threshold.ties) continue;
    places[rank++] = tid.index * THREAD_VALUES + i;
    kept |= 1u << i;
  }
  barrier();
  return kept;
}

// The mass of the part's logits that are not kept, and of one `earlier` part for each thread.
INLINE Mass mass_of_rest(THREAD const OwnKeys& own, uint kept, Mass earlier, float temperature, ThreadId tid) {
  SHARED SelectCounts* counts = shared_at<SelectCounts>(tid, 0);
  float highest = LOWEST;
  UNROLL for (uint i = 0; i < THREAD_VALUES; i++) {
    if (i < own.count) highest = larger(highest, unordered(own.keys[i]));
  }
  highest = block_max(highest, counts->highest, tid);
  const float sharpness = inverse(temperature);
  float rest = earlier.rest * exponential((earlier.highest - highest) * sharpness);
  UNROLL for (uint i = 0; i < THREAD_VALUES; i++) {
    if (i < own.count && (kept >> i & 1) == 0) rest += exponential((unordered(own.keys[i]) - highest) * sharpness);
  }
  const Mass mass = {highest, block_sum(rest, counts->rests, tid)};
  return mass;
}

INLINE void select_highest(CONSTANT Select& args, ThreadId tid) {
  const uint row = tid.block / args.parts;
  const uint part = tid.block % args.parts;
  const bool is_last_round = args.parts == 1;
  const uint positions = args.step ? at<Token>(args.step)[args.first_token + row].position + 1 : args.length;
  uint length = positions / args.pool;
  for (uint i = 0; i < args.earlier_rounds; i++) {
    length = length / PART_VALUES * args.top_k + min_of(args.top_k, length % PART_VALUES);
  }
  if (part > 0 && part * PART_VALUES >= length) return;
  length = min_of(PART_VALUES, length - part * PART_VALUES);
  const uint wanted = min_of(args.top_k, length);
  const uint first = row * args.stride + part * PART_VALUES;

  const OwnKeys own = load_keys(advance<float>(args.values, first), length, tid);
  SHARED uint* places = shared_at<uint>(tid, sizeof(SelectCounts));
  const uint kept = keep_best(own, wanted, places, tid);
  DEVICE uint* out = at<uint>(args.out) + row * args.out_stride;
  KEEP_ROLLED for (uint rank = tid.index; rank < wanted; rank += THREADS) {
    const uint value = at<uint>(args.values)[first + places[rank]];
    const uint index = args.indexes ? at<uint>(args.indexes)[first + places[rank]] : part * PART_VALUES + places[rank];
    if (is_last_round) {
      for (uint member = 0; member < args.pool; member++) out[1 + rank * args.pool + member] = index * args.pool + member;
      if (args.temperatures) out[1 + wanted + rank] = value;
    } else {
      out[part * args.top_k + rank] = value;
      at<uint>(args.out_indexes)[row * args.out_stride + part * args.top_k + rank] = index;
    }
  }

  const uint pooled = wanted * args.pool;
  const uint tail = positions % args.pool;
  if (is_last_round && tid.index == 0) out[0] = pooled + tail;
  if (!args.temperatures) {
    for (uint i = tid.index; is_last_round && 1 + pooled + i < args.out_stride; i += THREADS) {
      out[1 + pooled + i] = i < tail ? positions - tail + i : 0;
    }
    return;
  }
  DEVICE Mass* masses = at<Mass>(args.masses) + row * args.mass_stride;
  Mass earlier = {LOWEST, 0};
  if (is_last_round && tid.index < args.first_mass) {
    earlier.highest = masses[tid.index].highest;
    earlier.rest = masses[tid.index].rest;
  }
  const Mass mass = mass_of_rest(own, kept, earlier, at<float>(args.temperatures)[row], tid);
  if (tid.index != 0) return;
  if (is_last_round) {
    out[1 + 2 * wanted] = bits_of(mass.rest);
  } else {
    masses[args.first_mass + part].highest = mass.highest;
    masses[args.first_mass + part].rest = mass.rest;
  }
}

KERNEL(select_best, Select, select_highest, 1)
