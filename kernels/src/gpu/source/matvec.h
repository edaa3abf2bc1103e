// Products of a few tokens, which read each weight once.
//
// A block belongs to one *unit*: a head, a pair of a token and an expert, or a token with all its experts. It
// stages the unit's input *vectors*, a `window` of groups at a time. A team of `lanes` lanes then multiplies two
// rows, each lane a group at a time, and does so in each of `passes` passes.

enum { FEW_TOKENS = 8, TEAM_ROWS = 2 };

// The start of the workspace, before the staged groups.
struct Header {
  // The norm's factor for each token. It is applied to the result, which saves a pass over the input.
  float norm_factors[FEW_TOKENS];
  // The matrices that the block multiplies by, and the weights of their results.
  uint matrices[MAX_CHOSEN];
  float weights[MAX_CHOSEN];
};

INLINE uint vectors_of(CONSTANT Matmul& p) {
  return p.mode == DENSE ? p.tokens : p.mode == ROUTED_UP ? 1 : p.route.top_k;
}

INLINE Address vector_address(CONSTANT Matmul& p, uint unit, uint vector) {
  if (p.mode == DENSE) return row_address(p.x, vector, unit);
  return row_address(p.x, p.mode == ROUTED_UP ? unit / p.route.top_k : unit * p.route.top_k + vector, 0);
}

INLINE void fill_header(CONSTANT Matmul& p, SHARED Header* header, uint unit, bool is_first_block, ThreadId tid) {
  if (p.norm && tid.warp < p.tokens) {
    DEVICE const float* x = at<float>(vector_address(p, unit, tid.warp));
    float squares = 0;
    for (uint col = tid.lane; col < p.cols; col += LANES) squares += x[col] * x[col];
    squares = lanes_sum(squares, LANES);
    if (tid.lane == 0) header->norm_factors[tid.warp] = inverse_root(squares * inverse(float(p.cols)) + p.eps);
  }
  // The last warp chooses the matrices, as it has the least to stage.
  if (tid.warp != WARPS - 1) return;
  Choice choice = {unit, 1};
  uint count = 1;
  if (p.mode == ROUTED_UP) {
    const uint token = unit / p.route.top_k;
    const Choice all = choose_experts(p.route, token, tid.lane);
    if (is_first_block && unit % p.route.top_k == 0) store_choice(p.route, token, tid.lane, all);
    choice.expert = from_lane(all.expert, unit % p.route.top_k);
  } else if (p.mode == ROUTED_DOWN && tid.lane < p.route.top_k) {
    choice.expert = at<uint>(p.route.experts)[unit * p.route.top_k + tid.lane];
    choice.weight = at<float>(p.route.weights)[unit * p.route.top_k + tid.lane];
    count = p.route.top_k;
  }
  if (tid.lane >= count) return;
  header->matrices[tid.lane] = choice.expert;
  header->weights[tid.lane] = choice.weight;
}

template <class Inputs>
INLINE void stage_window(CONSTANT Matmul& p, SHARED Inputs* staged, uint unit, uint first_group, ThreadId tid) {
  const uint quads = QUADS * min_of(p.window, div_ceil(p.cols, GROUP) - first_group);
  for (uint vector = 0; vector < vectors_of(p); vector++) {
    const Address row = vector_address(p, unit, vector);
    for (uint quad = tid.index; quad < round_up(quads, LANES); quad += THREADS) {
      const uint col = first_group * GROUP + 4 * quad;
      float4 x = load_quad(row, col, p.cols);
      if (p.norm) {
        const float4 weight = load_quad(p.norm, col, p.cols);
        x = make_float4(x.x * weight.x, x.y * weight.y, x.z * weight.z, x.w * weight.w);
      }
      stage_quad(staged + vector * p.window + quad / QUADS, x, quad % QUADS, quad < quads);
    }
  }
}

INLINE float quad_dot(float4 a, float4 b, float sum) {
  return fused(a.w, b.w, fused(a.z, b.z, fused(a.y, b.y, fused(a.x, b.x, sum))));
}

INLINE float group_dot(THREAD const Group& group, SHARED const FloatInputs* x) {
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
INLINE float group_dot(const Group& group, const IntegerInputs* x) {
  const float codes = group.scales[0] * byte_dot(group.codes, x->codes[0]) +
                      group.scales[1] * byte_dot(group.codes + 4, x->codes[1]);
  return x->scale * codes + group.offsets[0] * x->sums[0] + group.offsets[1] * x->sums[1];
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

// `x` is the first token's inputs for `segment.first_group`.
template <uint TOKENS, class Inputs>
INLINE void add_quantized(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const Inputs* x,
                          THREAD TeamSums<TOKENS>& sums) {
  KEEP_ROLLED for (uint index = segment.first_group; index < segment.end_group; index += p.lanes, x += p.lanes) {
    Group groups[TEAM_ROWS];
    read_groups<TEAM_ROWS>(groups, segment.format, segment.rows, index, p.codebooks);
    UNROLL for (uint token = 0; token < TOKENS; token++) {
      if (token >= segment.tokens) continue;
      UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
        sums.of[token][row] += segment.weight * group_dot(groups[row], x + token * p.window);
      }
    }
  }
}

template <uint TOKENS>
INLINE void add_segment(CONSTANT Matmul& p, THREAD const Segment& segment, SHARED const FloatInputs* x,
                        THREAD TeamSums<TOKENS>& sums) {
  if (is_quantized(segment.format)) return add_quantized(p, segment, x, sums);
  KEEP_ROLLED for (uint index = segment.first_group; index < segment.end_group; index += p.lanes, x += p.lanes) {
    for (uint quad = 0; quad < QUADS; quad += 2) {
      UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
        float w[8];
        read_floats(w, segment.format, segment.rows[row], index * GROUP + 4 * quad, p.cols);
        UNROLL for (uint token = 0; token < TOKENS; token++) {
          if (token >= segment.tokens) continue;
          SHARED const float4* values = x[token * p.window].values + quad;
          const float first = quad_dot(make_float4(w[0], w[1], w[2], w[3]), values[0], 0);
          sums.of[token][row] += segment.weight * quad_dot(make_float4(w[4], w[5], w[6], w[7]), values[1], first);
        }
      }
    }
  }
}

#ifdef HAS_INTEGER_PRODUCTS
template <uint TOKENS>
INLINE void add_segment(const Matmul& p, const Segment& segment, const IntegerInputs* x, TeamSums<TOKENS>& sums) {
  add_quantized(p, segment, x, sums);
}
#endif

// The whole block calls this, to multiply each team's rows from `row` on by GATE or MAIN. `staged_group` is the
// first of the window that is in shared memory.
template <uint TOKENS, class Inputs>
INLINE void multiply_rows(CONSTANT Matmul& p, uint which, uint unit, uint row, THREAD uint& staged_group,
                          THREAD TeamSums<TOKENS>& sums, ThreadId tid) {
  SHARED const Header* header = shared_at<Header>(tid, 0);
  SHARED Inputs* staged = shared_at<Inputs>(tid, sizeof(Header));
  CONSTANT Weights& weights = p.weights[which];
  const uint groups = div_ceil(p.cols, GROUP);
  const uint member = tid.lane & (p.lanes - 1);
  for (uint first = 0; first < groups; first += p.window) {
    if (first != staged_group) {
      if (staged_group < groups) barrier();
      stage_window(p, staged, unit, first, tid);
      barrier();
      staged_group = first;
    }
    if (row >= p.rows) continue;
    KEEP_ROLLED for (uint part = 0; part < (p.mode == ROUTED_DOWN ? p.route.top_k : 1); part++) {
      Segment segment;
      UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
        const Address index = Address(header->matrices[part]) * p.rows + min_of(row + i, p.rows - 1);
        segment.rows[i] = weights.start + index * weights.row_bytes;
      }
      segment.format = weights.format;
      segment.first_group = first + member;
      segment.end_group = min_of(groups, first + p.window);
      segment.tokens = p.mode == DENSE ? p.tokens : 1;
      segment.weight = header->weights[part];
      add_segment(p, segment, staged + part * p.window + member, sums);
    }
  }
}

template <uint TOKENS, class Inputs> INLINE void matvec_with(CONSTANT Matmul& p, ThreadId tid) {
  SHARED Header* header = shared_at<Header>(tid, 0);
  const uint rows_in_pass = THREADS / p.lanes * TEAM_ROWS;
  const uint blocks_in_unit = div_ceil(p.rows, rows_in_pass * p.passes);
  const uint unit = tid.block / blocks_in_unit;
  const uint first_row = tid.block % blocks_in_unit * rows_in_pass * p.passes;
  const uint end_row = min_of(p.rows, first_row + rows_in_pass * p.passes);
  // A team's lane i ends up with token i's results.
  const uint token = tid.lane & (p.lanes - 1);
  const uint tokens = p.mode == DENSE ? p.tokens : 1;
  fill_header(p, header, unit, first_row == 0, tid);

  uint staged_group = ~0u;
  KEEP_ROLLED for (uint pass_row = first_row; pass_row < end_row; pass_row += rows_in_pass) {
    const uint row = pass_row + tid.index / p.lanes * TEAM_ROWS;
    float results[TEAM_ROWS] = {1, 1};
    KEEP_ROLLED for (uint which = p.weights[GATE].start ? GATE : MAIN; which <= MAIN; which++) {
      TeamSums<TOKENS> sums = {};
      multiply_rows<TOKENS, Inputs>(p, which, unit, row, staged_group, sums, tid);
      UNROLL for (uint other = 0; other < TOKENS; other++) {
        if (other >= tokens) continue;
        UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
          float sum = lanes_sum(sums.of[other][i], p.lanes);
          if (p.norm) sum *= header->norm_factors[other];
          if (other == token) results[i] *= which == GATE ? silu(capped(sum, p.limit)) : clamped(sum, p.limit);
        }
      }
    }
    UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
      if (token >= tokens || row + i >= p.rows) continue;
      const uint index = (token * p.heads + unit) * p.rows + row + i;
      if (p.bias) results[i] += at<float>(p.bias)[row + i];
      if (p.addend) results[i] += at<float>(p.addend)[index];
      at<float>(p.out)[index] = results[i];
    }
  }
}

template <uint TOKENS> INLINE void matvec(CONSTANT Matmul& p, ThreadId tid) {
#ifdef HAS_INTEGER_PRODUCTS
  if (p.precision == INTEGER) return matvec_with<TOKENS, IntegerInputs>(p, tid);
#endif
  matvec_with<TOKENS, FloatInputs>(p, tid);
}
