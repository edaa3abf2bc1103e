// Products of a few tokens.
//
// A team of `lanes` lanes multiplies two rows, each lane a group at a time, so a pass of the block does `pass_rows`
// rows. The block has `block_rows`. All three are powers of two.
//
// Code that `IS_GENERAL` takes every format that was compiled. The rest, which only CUDA has, takes floats and the
// common formats, each in a loop of its own, and so needs few registers.

#include "matvec_inputs.h"

enum { TEAM_ROWS = 2 };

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

#include "float_segments.h"
#ifdef HAS_INTEGER_PRODUCTS
#include "integer_segments.cuh"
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
      segment.format = format_of(weights);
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
