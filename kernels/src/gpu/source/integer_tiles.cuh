// A tile's product on the integer tensor cores: the weights' codes times inputs that were rounded to eight bits
// beforehand, four groups at a time. The scales are applied to each group's sums, so the weights are never rounded
// again.

enum { STAGE_GROUPS = 4 };

struct alignas(16) StagedGroup {
  uint4 codes[2];
  // A scale and an offset for each half.
  float2 halves[2];
};

// A row is thirteen vectors long, so that eight rows start in eight different banks.
template <class T> struct StagedRow {
  T groups[STAGE_GROUPS];
  uint4 padding;
};

// Multiplies `STRIPS` of the warp's strips, from `FIRST` on, by one group of the stage.
template <uint FIRST, uint STRIPS, bool HAS_UNLIKE_HALVES, uint TOKENS>
INLINE void add_group(const StagedRow<StagedGroup>* weights, const StagedRow<IntegerInputs>* inputs, uint group,
                      TileSums<TOKENS>& sums, ThreadId tid) {
  const uint stride = sizeof(StagedRow<StagedGroup>);
  Left<uchar> lefts[STRIPS];
  IntegerInputs own_inputs[STRIPS][2];
  UNROLL for (uint strip = 0; strip < STRIPS; strip++) {
    const StagedRow<IntegerInputs>* slots = inputs + first_slot_of(FIRST + strip, tid);
    lefts[strip] = load_left(reinterpret_cast<const uchar*>(slots->groups + group), stride, tid.lane);
    UNROLL for (uint i = 0; i < 2; i++) own_inputs[strip][i] = slots[tid.lane / 4 + 8 * i].groups[group];
  }
  UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
    const StagedRow<StagedGroup>* rows = weights + first_row_of(column, tid);
    const auto right = load_transposed(reinterpret_cast<const uchar*>(rows->groups + group), stride, tid.lane);
    StagedGroup own_weights[2];
    UNROLL for (uint i = 0; i < 2; i++) own_weights[i] = rows[tid.lane % 4 * 2 + i].groups[group];
    UNROLL for (uint strip = 0; strip < STRIPS; strip++) {
      const Left<uchar> left = lefts[strip];
      const Sum first = HAS_UNLIKE_HALVES ? half_byte_product(left, right, 0) : byte_product(left, right);
      const Sum second = HAS_UNLIKE_HALVES ? half_byte_product(left, right, 1) : zero_sum();
      UNROLL for (uint i = 0; i < 4; i++) {
        const IntegerInputs& x = own_inputs[strip][i / 2];
        const float2* w = own_weights[i % 2].halves;
        float& sum = sums.of[FIRST + strip][column].values[i];
        if (HAS_UNLIKE_HALVES) {
          sum = fused(x.scale, scaled(first.values[i], w[0].x) + scaled(second.values[i], w[1].x), sum);
          sum = fused(w[0].y, x.sums[0], fused(w[1].y, x.sums[1], sum));
        } else {
          sum = fused(x.scale, scaled(first.values[i], w[0].x), fused(w[0].y, x.total, sum));
        }
      }
    }
  }
}

template <uint STRIPS, uint TOKENS>
INLINE void add_stage(const StagedRow<StagedGroup>* weights, const StagedRow<IntegerInputs>* inputs, uint groups,
                      bool is_halved, TileSums<TOKENS>& sums, ThreadId tid) {
  if (!is_halved) {
    KEEP_ROLLED for (uint group = 0; group < groups; group++) add_group<0, STRIPS, false>(weights, inputs, group, sums, tid);
    return;
  }
  // With two products for each group, the registers hold one strip at a time.
  KEEP_ROLLED for (uint group = 0; group < groups; group++) add_group<0, 1, true>(weights, inputs, group, sums, tid);
  if (STRIPS == 1) return;
  KEEP_ROLLED for (uint group = 0; group < groups; group++) add_group<STRIPS - 1, 1, true>(weights, inputs, group, sums, tid);
}

// Groups `2 * pair` and the next, which in the K formats share their loads. Where a row's last group has no next, it
// is read twice.
template <uint FORMAT> INLINE void read_pair(Group* groups, const Matmul& p, Address row, uint pair) {
  const bool may_be_odd = (FORMAT >= Q4_0 && FORMAT <= Q8_0) || FORMAT == IQ4_NL || FORMAT == MXFP4;
  const uint next = may_be_odd ? min_of(2 * pair + 1, p.cols / GROUP - 1) : 2 * pair + 1;
  read_group(Known<FORMAT>(), groups[0], row, 2 * pair, p.codebooks);
  read_group(Known<FORMAT>(), groups[1], row, next, p.codebooks);
}

INLINE void stage_pair(const Matmul& p, WeightRow row, uint pair, StagedGroup* staged) {
  Group groups[2];
#define READ_PAIR(FORMAT) case FORMAT: read_pair<FORMAT>(groups, p, row.start, pair); break;
  switch (row.format) { QUANTIZED_FORMATS(READ_PAIR) }
  UNROLL for (uint i = 0; i < 2; i++) {
    const Group& read = groups[i];
    staged[i].codes[0] = make_uint4(read.codes[0], read.codes[1], read.codes[2], read.codes[3]);
    staged[i].codes[1] = make_uint4(read.codes[4], read.codes[5], read.codes[6], read.codes[7]);
    *reinterpret_cast<float4*>(staged[i].halves) = make_float4(read.scales[0], read.offsets[0], read.scales[1], read.offsets[1]);
  }
}

template <uint TOKENS> INLINE void add_integers(const Matmul& p, Tile tile, TileSums<TOKENS>& sums, ThreadId tid) {
  enum { STRIPS = TileSums<TOKENS>::STRIPS, SLOT_THREADS = 4, GROUP_VECTORS = sizeof(IntegerInputs) / 16 };
  auto* weights = shared_at<StagedRow<StagedGroup>>(tid, 0);
  auto* inputs = reinterpret_cast<StagedRow<IntegerInputs>*>(weights + TILE_ROWS);
  // Two threads stage a row. A warp multiplies 32 rows: all of one matrix.
  const uint own_row = tid.index / 2;
  const uint own_group = tid.index % 2 * 2;
  const WeightRow row = weight_row(p, tile, own_row);
  const uint group_bytes = row.bytes / (p.cols / GROUP);
  const bool is_halved = has_unlike_halves(weight_row(p, tile, first_row_of(0, tid)).format);
  // Unused slots repeat the last one, and their results are dropped.
  const uint slot = tid.index / SLOT_THREADS;
  const uint x_row = input_row(p, tile, min_of(slot, tile.count - 1));
  const Address x = advance<IntegerInputs>(p.rounded, x_row * (p.cols / GROUP));

  KEEP_ROLLED for (uint first = tile.first_group; first < tile.end_group; first += STAGE_GROUPS) {
    const uint groups = min_of(STAGE_GROUPS, tile.end_group - first);
    UNROLL for (uint i = 0; i < STAGE_GROUPS * GROUP_VECTORS; i += SLOT_THREADS) {
      const uint vector = i + tid.index % SLOT_THREADS;
      if (slot >= TOKENS || vector >= groups * GROUP_VECTORS) continue;
      start_copy(reinterpret_cast<uint4*>(inputs + slot) + vector, advance<uint4>(x, first * GROUP_VECTORS + vector));
    }
    const uint later_group = first + 2 * STAGE_GROUPS + own_group;
    if (later_group < tile.end_group) prefetch(row.start + later_group * group_bytes);
    if (own_group < groups) stage_pair(p, row, (first + own_group) / 2, weights[own_row].groups + own_group);
    finish_copies();
    barrier();
    if (first_slot_of(STRIPS - 1, tid) < tile.count) add_stage<STRIPS>(weights, inputs, groups, is_halved, sums, tid);
    else if (first_slot_of(0, tid) < tile.count) add_stage<1>(weights, inputs, groups, is_halved, sums, tid);
    barrier();
  }
}
