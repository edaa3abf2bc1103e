// Adds a mat-vec's segment times inputs in floats. The inputs are the first token's, at the segment's first group.

INLINE float quad_dot(float4 a, float4 b, float sum) {
  return fused(a.w, b.w, fused(a.z, b.z, fused(a.y, b.y, fused(a.x, b.x, sum))));
}

// Eight columns of the team's rows.
struct EightColumns { float of[TEAM_ROWS][8]; };

template <uint TOKENS>
INLINE void add_eight(CONSTANT Matmul& p, THREAD const Segment& segment, THREAD const EightColumns& weights,
                      SHARED const FloatInputs* x, uint quad, THREAD TeamSums<TOKENS>& sums) {
  UNROLL for (uint token = 0; token < TOKENS; token++) {
    if (TOKENS > 1 && token >= segment.tokens) continue;
    SHARED const float4* values = x[token * p.window].values + quad;
    UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
      THREAD const float* w = weights.of[row];
      const float first = quad_dot(make_float4(w[0], w[1], w[2], w[3]), values[0], 0);
      sums.of[token][row] += segment.weight * quad_dot(make_float4(w[4], w[5], w[6], w[7]), values[1], first);
    }
  }
}

template <uint TOKENS>
INLINE void add_unquantized(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const FloatInputs* x,
                            THREAD TeamSums<TOKENS>& sums) {
  KEEP_ROLLED for (uint index = segment.first_group; index < segment.end_group; index += p.lanes, x += p.lanes) {
    KEEP_ROLLED for (uint quad = 0; quad < QUADS; quad += 2) {
      EightColumns weights;
      UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
        read_floats(weights.of[row], segment.format, segment.rows[row], index * GROUP + 4 * quad, p.cols);
      }
      add_eight(p, segment, weights, x, quad, sums);
    }
  }
}

// Several tokens share the weights of half a group, expanded eight columns at a time.
template <uint TOKENS>
INLINE void add_first_half(CONSTANT Matmul& p, THREAD const Segment& segment, THREAD const Group* groups,
                           SHARED const FloatInputs* x, uint part, THREAD TeamSums<TOKENS>& sums) {
  UNROLL for (uint quad = 0; quad < QUADS / 2; quad += 2) {
    EightColumns weights;
    UNROLL for (uint i = 0; i < TEAM_ROWS * 8; i++) weights.of[i / 8][i % 8] = weight_of(groups[i / 8], 4 * quad + i % 8);
    add_eight(p, segment, weights, x, 4 * part + quad, sums);
  }
}

// One token multiplies the codes of half a group, and scales their sum.
INLINE float first_half_dot(THREAD const Group& group, SHARED const FloatInputs* x, uint part) {
  SHARED const float4* values = x->values + 4 * part;
  // The odd bytes are masked where they lie, which saves a shift, and so are 256 times too large.
  float even = 0;
  float odd = 0;
  UNROLL for (uint col = 0; col < GROUP / 2; col += 2) {
    const ushort pair = ushort(group.codes[col / 4] >> 8 * (col % 4));
    even = fused(float((signed char)(pair)), value_of(values[col / 4], col % 4), even);
    odd = fused(float(short(pair & 0xff00)), value_of(values[col / 4], col % 4 + 1), odd);
  }
  return group.scales[0] * fused(odd, 1.0f / 256, even) + group.offsets[0] * x->sums[part];
}

INLINE void drop_first_half(THREAD Group& group) {
  UNROLL for (uint quad = 0; quad < QUADS / 2; quad++) group.codes[quad] = group.codes[QUADS / 2 + quad];
  set_half(group, 0, group.scales[1], group.offsets[1]);
}

// Takes `ROWS` of the team's rows from `first_row` on. Several tokens take all.
template <uint ROWS, uint TOKENS>
INLINE void add_quantized(CONSTANT Matmul& p, THREAD const Segment& segment, uint first_row, SHARED const FloatInputs* x,
                          THREAD TeamSums<TOKENS>& sums) {
  KEEP_ROLLED for (uint index = segment.first_group; index < segment.end_group; index += p.lanes, x += p.lanes) {
    Group groups[ROWS];
    read_groups<ROWS>(Known<ANY_FORMAT>(), groups, segment.format, segment.rows + first_row, index, p.codebooks);
    // Unrolled, a compiler may turn all the codes into floats at once, and run out of registers.
    KEEP_ROLLED for (uint part = 0; part < 2; part++) {
      if (TOKENS > 1) add_first_half(p, segment, groups, x, part, sums);
      UNROLL for (uint row = 0; row < ROWS; row++) {
        if (TOKENS == 1) sums.of[0][first_row + row] += segment.weight * first_half_dot(groups[row], x, part);
        drop_first_half(groups[row]);
      }
    }
  }
}

template <bool IS_GENERAL, uint TOKENS>
INLINE void add_segment(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const FloatInputs* x,
                        THREAD TeamSums<TOKENS>& sums) {
  // On CUDA, quantised weights seldom meet float inputs, so only the general code multiplies them.
  if (!IS_GENERAL || !is_quantized(segment.format)) return add_unquantized(p, segment, x, sums);
#ifdef MAIN_FORMAT
  // A group of Q6_K has the most to keep.
  if (TOKENS == 1 && MAIN_FORMAT == Q6_K) {
    UNROLL for (uint row = 0; row < TEAM_ROWS; row++) add_quantized<1>(p, segment, row, x, sums);
    return;
  }
#endif
  add_quantized<TEAM_ROWS>(p, segment, 0, x, sums);
}
