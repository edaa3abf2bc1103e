// A tile's product on the integer tensor cores: the weights' codes times inputs rounded to eight bits, four groups
// at a time. The scales are applied to each group's sums, so the weights are never rounded again.

enum { STAGE_GROUPS = 4 };

struct alignas(16) StagedGroup {
  uint4 codes[2];
  float4 scales_and_offsets;
};

// A row is thirteen vectors long, so that eight rows start in eight different banks.
template <class T> struct StagedRow {
  T groups[STAGE_GROUPS];
  uint4 padding;
};

// `group` counts within the stage.
template <uint TOKENS, bool HAS_UNLIKE_HALVES>
INLINE void add_group(const StagedRow<StagedGroup>* weights, const StagedRow<IntegerInputs>* inputs, uint group,
                      uint slots, TileSums<TOKENS>& sums, ThreadId tid) {
  const uint stride = sizeof(StagedRow<StagedGroup>);
  UNROLL for (uint strip = 0; strip < TileSums<TOKENS>::STRIPS; strip++) {
    const uint slot = first_slot_of(strip, tid);
    if (slot >= slots) continue;
    const auto left = load_left(reinterpret_cast<const uchar*>(inputs[slot].groups + group), stride, tid.lane);
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
      const uint row = first_row_of(column, tid);
      const auto right = load_transposed(reinterpret_cast<const uchar*>(weights[row].groups + group), stride, tid.lane);
      const Sum first = HAS_UNLIKE_HALVES ? half_byte_product(left, right, 0) : byte_product(left, right);
      const Sum second = HAS_UNLIKE_HALVES ? half_byte_product(left, right, 1) : zero_sum();
      UNROLL for (uint i = 0; i < 4; i++) {
        const IntegerInputs& x = inputs[slot + tid.lane / 4 + i / 2 * 8].groups[group];
        const float4 w = weights[row + tid.lane % 4 * 2 + i % 2].groups[group].scales_and_offsets;
        float& sum = sums.of[strip][column].values[i];
        if (HAS_UNLIKE_HALVES) {
          sum = fused(x.scale, w.x * first.values[i] + w.y * second.values[i], sum);
          sum = fused(w.z, x.sums[0], fused(w.w, x.sums[1], sum));
        } else {
          sum = fused(x.scale, w.x * first.values[i], fused(w.z, x.total, sum));
        }
      }
    }
  }
}

template <uint TOKENS> INLINE void add_integers(const Matmul& p, Tile tile, TileSums<TOKENS>& sums, ThreadId tid) {
  auto* weights = shared_at<StagedRow<StagedGroup>>(tid, 0);
  auto* inputs = reinterpret_cast<StagedRow<IntegerInputs>*>(weights + TILE_ROWS);
  // A warp stages 16 rows, and multiplies 32: all of one matrix.
  const uint own_row = tid.index / 2;
  const WeightRow row = weight_row(p, tile, own_row);
  const bool is_halved = has_unlike_halves(weight_row(p, tile, first_row_of(0, tid)).format);
  KEEP_ROLLED for (uint first = 0; first < p.cols / GROUP; first += STAGE_GROUPS) {
    const uint groups = min_of(STAGE_GROUPS, p.cols / GROUP - first);
    KEEP_ROLLED for (uint group = tid.index % 2; group < groups; group += 2) {
      Group read;
      read_groups<1>(&read, row.format, &row.start, first + group, p.codebooks);
      StagedGroup& staged = weights[own_row].groups[group];
      staged.codes[0] = make_uint4(read.codes[0], read.codes[1], read.codes[2], read.codes[3]);
      staged.codes[1] = make_uint4(read.codes[4], read.codes[5], read.codes[6], read.codes[7]);
      staged.scales_and_offsets = make_float4(read.scales[0], read.scales[1], read.offsets[0], read.offsets[1]);
    }
    for (uint slot = tid.warp; slot < round_up(tile.count, MATRIX_ROWS); slot += WARPS) {
      const float4 x = slot_quad(p, tile, slot, first * GROUP + 4 * tid.lane);
      stage_quad(inputs[slot].groups + tid.lane / QUADS, x, tid.lane % QUADS, true);
    }
    barrier();
    KEEP_ROLLED for (uint group = 0; group < groups; group++) {
      if (is_halved) add_group<TOKENS, true>(weights, inputs, group, tile.count, sums, tid);
      else add_group<TOKENS, false>(weights, inputs, group, tile.count, sums, tid);
    }
    barrier();
  }
}
