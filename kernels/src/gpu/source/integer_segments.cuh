// Adds a mat-vec's segment times inputs in eight bits. The inputs are the first token's, at the segment's first group.

template <uint FORMAT> INLINE float group_dot(const Group& group, const IntegerInputs* x) {
  const int first = byte_dot(group.codes, x->codes[0], INTEGER_BIAS);
  if (FORMAT != ANY_FORMAT && !has_unlike_halves(FORMAT)) {
    const float codes = unbiased(byte_dot(group.codes + 4, x->codes[1], first));
    return x->scale * group.scales[0] * codes + group.offsets[0] * x->total;
  }
  const int second = byte_dot(group.codes + 4, x->codes[1], INTEGER_BIAS);
  const float codes = group.scales[0] * unbiased(first) + group.scales[1] * unbiased(second);
  // The scale, the total and the two sums. One load has no bank conflicts, where three would.
  const float4 factors = *reinterpret_cast<const float4*>(&x->scale);
  return factors.x * codes + group.offsets[0] * factors.z + group.offsets[1] * factors.w;
}

template <uint FORMAT, uint TOKENS>
INLINE void add_groups(const Matmul& p, const Segment& segment, const IntegerInputs* inputs,
                       TeamSums<TOKENS>& sums) {
  // A group of Q5_K or Q6_K takes twenty registers to load, which the kernel for one token has only once.
  enum { AT_ONCE = TOKENS == 1 && (FORMAT == Q5_K || FORMAT == Q6_K) ? 1 : TEAM_ROWS };
  UNROLL for (uint row = 0; row < TEAM_ROWS; row += AT_ONCE) {
    const IntegerInputs* x = inputs;
    KEEP_ROLLED for (uint index = segment.first_group; index < segment.end_group; index += p.lanes, x += p.lanes) {
      Group groups[AT_ONCE];
      read_groups<AT_ONCE>(Known<FORMAT>(), groups, segment.format, segment.rows + row, index, p.codebooks);
      UNROLL for (uint token = 0; token < TOKENS; token++) {
        if (TOKENS > 1 && token >= segment.tokens) continue;
        UNROLL for (uint i = 0; i < AT_ONCE; i++) {
          sums.of[token][row + i] += segment.weight * group_dot<FORMAT>(groups[i], x + token * p.window);
        }
      }
    }
  }
}

template <bool IS_GENERAL, uint TOKENS>
INLINE void add_segment(const Matmul& p, const Segment& segment, const IntegerInputs* x, TeamSums<TOKENS>& sums) {
  if (IS_GENERAL) return add_groups<ANY_FORMAT>(p, segment, x, sums);
#define ADD_GROUPS(FORMAT) case FORMAT: return add_groups<FORMAT>(p, segment, x, sums);
  switch (segment.format) { COMMON_FORMATS(ADD_GROUPS) }
}
