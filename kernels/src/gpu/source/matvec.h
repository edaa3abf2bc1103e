// Products of a few tokens.
//
// A team of `lanes` lanes multiplies two rows, each lane a group at a time, so a pass of the block does `pass_rows`
// rows. The block has `block_rows`. All three are powers of two.
//
// Code that `IS_GENERAL` takes every format. The rest takes floats and the common formats, each in a loop of its own,
// and so needs few registers.

#include "matvec_inputs.h"

enum { TEAM_ROWS = 2 };

INLINE float quad_dot(float4 a, float4 b, float sum) {
  return fused(a.w, b.w, fused(a.z, b.z, fused(a.y, b.y, fused(a.x, b.x, sum))));
}

template <uint FORMAT> INLINE float group_dot(THREAD const Group& group, SHARED const FloatInputs* x) {
  float total = 0;
  UNROLL for (uint part = 0; part < 2; part++) {
    float sum = 0;
    UNROLL for (uint quad = 4 * part; quad < 4 * part + 4; quad++) {
      sum = quad_dot(signed_bytes(group.codes[quad]), x->values[quad], sum);
    }
    total += group.scales[part] * sum + group.offsets[part] * x->sums[part];
  }
  return total;
}

#ifdef HAS_INTEGER_PRODUCTS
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
#endif

template <uint TOKENS> struct TeamSums { float of[TOKENS][TEAM_ROWS]; };

// The part of one matrix that a lane multiplies within one window.
struct Segment {
  Address rows[TEAM_ROWS];
  uint format;
  uint first_group, end_group;
  // The tokens whose inputs are staged, `window` groups apart.
  uint tokens;
  float weight;
};

// `inputs` is the first token's, for `segment.first_group`.
template <uint FORMAT, uint TOKENS, class Inputs>
INLINE void add_groups(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const Inputs* inputs,
                       THREAD TeamSums<TOKENS>& sums) {
  // A group of Q5_K or Q6_K takes twenty registers to load, which the kernel for one token has only once.
  enum { AT_ONCE = TOKENS == 1 && (FORMAT == Q5_K || FORMAT == Q6_K) ? 1 : TEAM_ROWS };
  UNROLL for (uint row = 0; row < TEAM_ROWS; row += AT_ONCE) {
    SHARED const Inputs* x = inputs;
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

template <bool IS_GENERAL, uint TOKENS, class Inputs>
INLINE void add_quantized(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const Inputs* x,
                          THREAD TeamSums<TOKENS>& sums) {
  if (IS_GENERAL) return add_groups<ANY_FORMAT>(p, segment, x, sums);
#define ADD_GROUPS(FORMAT) case FORMAT: return add_groups<FORMAT>(p, segment, x, sums);
  switch (segment.format) { COMMON_FORMATS(ADD_GROUPS) }
}

template <uint TOKENS>
INLINE void add_unquantized(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const FloatInputs* x,
                            THREAD TeamSums<TOKENS>& sums) {
  KEEP_ROLLED for (uint index = segment.first_group; index < segment.end_group; index += p.lanes, x += p.lanes) {
    KEEP_ROLLED for (uint quad = 0; quad < QUADS; quad += 2) {
      float weights[TEAM_ROWS][8];
      UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
        read_floats(weights[row], segment.format, segment.rows[row], index * GROUP + 4 * quad, p.cols);
      }
      UNROLL for (uint token = 0; token < TOKENS; token++) {
        if (TOKENS > 1 && token >= segment.tokens) continue;
        SHARED const float4* values = x[token * p.window].values + quad;
        UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
          THREAD const float* w = weights[row];
          const float first = quad_dot(make_float4(w[0], w[1], w[2], w[3]), values[0], 0);
          sums.of[token][row] += segment.weight * quad_dot(make_float4(w[4], w[5], w[6], w[7]), values[1], first);
        }
      }
    }
  }
}

template <bool IS_GENERAL, uint TOKENS>
INLINE void add_segment(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const FloatInputs* x,
                        THREAD TeamSums<TOKENS>& sums) {
#ifdef HAS_INTEGER_PRODUCTS
  // Quantised weights seldom meet float inputs here, so only the general code multiplies them.
  if (!IS_GENERAL) return add_unquantized(p, segment, x, sums);
#endif
  if (is_quantized(segment.format)) add_quantized<IS_GENERAL>(p, segment, x, sums);
  else add_unquantized(p, segment, x, sums);
}

#ifdef HAS_INTEGER_PRODUCTS
template <bool IS_GENERAL, uint TOKENS>
INLINE void add_segment(const Matmul& p, const Segment& segment, const IntegerInputs* x, TeamSums<TOKENS>& sums) {
  add_quantized<IS_GENERAL>(p, segment, x, sums);
}
#endif

// Whether the code takes inputs that are longer than a window. Without that, it stages them before its loops.
template <uint TOKENS, bool IS_GENERAL> INLINE bool has_windows() { return IS_GENERAL || TOKENS > 1; }

// The whole block calls this, to multiply each team's rows from `row` on by GATE or MAIN. `staged_group` is the
// first of the window that is in shared memory.
template <bool IS_GENERAL, class Inputs, uint TOKENS>
INLINE void multiply_rows(CONSTANT Matmul& p, uint which, uint unit, uint row, THREAD uint& staged_group,
                          THREAD TeamSums<TOKENS>& sums, ThreadId tid) {
  SHARED const Header* header = shared_at<Header>(tid, 0);
  CONSTANT Weights& weights = p.weights[which];
  const uint groups = div_ceil(p.cols, GROUP);
  const uint member = tid.lane & (p.lanes - 1);
  const bool is_windowed = has_windows<TOKENS, IS_GENERAL>();
  KEEP_ROLLED for (uint first = 0; first < (is_windowed ? groups : 1); first += is_windowed ? p.window : 1) {
    if (is_windowed && first != staged_group) {
      if (staged_group < groups) barrier();
      stage_window<Inputs>(p, unit, first, tid);
      barrier();
      staged_group = first;
    }
    if (row >= p.rows) continue;
    KEEP_ROLLED for (uint part = 0; part < matrices_of(p); part++) {
      Segment segment;
      UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
        const Address index = Address(header->matrices[part]) * p.rows + min_of(row + i, p.rows - 1);
        segment.rows[i] = weights.start + index * weights.row_bytes;
      }
      segment.format = weights.format;
      segment.first_group = first + member;
      segment.end_group = min_of(groups, first + p.window);
      segment.tokens = tokens_of(p);
      segment.weight = header->weights[part];
      add_segment<IS_GENERAL>(p, segment, shared_at<Inputs>(tid, sizeof(Header)) + part * p.window + member, sums);
    }
  }
}

template <uint TOKENS, bool IS_GENERAL, class Inputs> INLINE void matvec_with(CONSTANT Matmul& p, ThreadId tid) {
  SHARED Header* header = shared_at<Header>(tid, 0);
  const uint unit = tid.block / div_ceil(p.rows, p.block_rows);
  const uint first_row = tid.block % div_ceil(p.rows, p.block_rows) * p.block_rows;
  // The last warp has the least to stage.
  if (tid.warp == WARPS - 1) {
    const uint matrix = choose_matrices(p, header, unit, first_row == 0, tid.lane);
    prefetch_rows(p, matrix, first_row, min_of(p.pass_rows, p.rows - first_row), tid.lane);
  }
  if (!has_windows<TOKENS, IS_GENERAL>()) {
    stage_window<Inputs>(p, unit, 0, tid);
    barrier();
  }

  // A team's lane i ends up with token i's results.
  const uint token = tid.lane & (p.lanes - 1);
  uint staged_group = ~0u;
  uint row = first_row + tid.index / p.lanes * TEAM_ROWS;
  KEEP_ROLLED do {
    float results[TEAM_ROWS] = {1, 1};
    KEEP_ROLLED for (uint which = p.weights[GATE].start ? GATE : MAIN; which <= MAIN; which++) {
      TeamSums<TOKENS> sums = {};
      multiply_rows<IS_GENERAL, Inputs>(p, which, unit, row, staged_group, sums, tid);
      const float factor = norm_factor(p, header, min_of(token, p.tokens - 1));
      UNROLL for (uint other = 0; other < TOKENS; other++) {
        if (other >= tokens_of(p)) continue;
        UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
          const float sum = lanes_sum(sums.of[other][i], p.lanes) * factor;
          if (other == token) results[i] *= which == GATE ? silu(capped(sum, p.limit)) : clamped(sum, p.limit);
        }
      }
    }
    UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
      if (token >= tokens_of(p) || row + i >= p.rows) continue;
      const uint index = (token * p.heads + unit) * p.rows + row + i;
      if (p.bias) results[i] += at<float>(p.bias)[row + i];
      if (p.addend) results[i] += at<float>(p.addend)[index];
      at<float>(p.out)[index] = results[i];
    }
    row += p.pass_rows;
    // The row alone tells whether it has left the block, which saves registers.
  } while ((row & (p.block_rows - 1)) >= p.pass_rows);
}

template <uint TOKENS, bool IS_GENERAL> INLINE void matvec(CONSTANT Matmul& p, ThreadId tid) {
#ifdef HAS_INTEGER_PRODUCTS
  if (p.precision == INTEGER) return matvec_with<TOKENS, IS_GENERAL, IntegerInputs>(p, tid);
#endif
  matvec_with<TOKENS, IS_GENERAL, FloatInputs>(p, tid);
}
