// Products of a few tokens, which read each weight once.
//
// A block belongs to one *unit*: a head, a pair of a token and an expert, or a token with all its experts. It
// stages the unit's input *vectors*, a `window` of groups at a time. A team of `lanes` lanes then multiplies two
// rows, each lane a group at a time, and does so in each of `passes` passes.

enum { FEW_TOKENS = 8, TEAM_ROWS = 2 };

// At the start of the workspace, before the staged groups.
struct Header {
  // What the norm divides each token by. It is applied to the result, which saves a pass over the input.
  float norm_factors[FEW_TOKENS];
  // The matrices that the block multiplies by, and the weights of their results.
  uint matrices[MOST_CHOSEN];
  float weights[MOST_CHOSEN];
};

INLINE uint vectors_of(CONSTANT Product& p) {
  return p.mode == DENSE ? p.tokens : p.mode == ROUTED_UP ? 1 : p.route.top_k;
}

INLINE Address vector_address(CONSTANT Product& p, uint unit, uint vector) {
  if (p.mode == DENSE) return row_address(p.x, vector, unit);
  return row_address(p.x, p.mode == ROUTED_UP ? unit / p.route.top_k : unit * p.route.top_k + vector, 0);
}

INLINE void fill_header(CONSTANT Product& p, SHARED Header* header, uint unit, bool is_first_block, Place place) {
  if (p.norm && place.warp < p.tokens) {
    DEVICE const float* x = at<float>(vector_address(p, unit, place.warp));
    float squares = 0;
    for (uint col = place.lane; col < p.cols; col += LANES) squares += x[col] * x[col];
    squares = lanes_sum(squares, LANES);
    if (place.lane == 0) header->norm_factors[place.warp] = inverse_root(squares * inverse(float(p.cols)) + p.eps);
  }
  // The last warp, as it has the least to stage.
  if (place.warp != WARPS - 1) return;
  Choice choice = {unit, 1};
  uint count = 1;
  if (p.mode == ROUTED_UP) {
    const uint token = unit / p.route.top_k;
    const Choice all = choose_experts(p.route, token, place.lane);
    if (is_first_block && unit % p.route.top_k == 0) store_choice(p.route, token, place.lane, all);
    choice.expert = from_lane(all.expert, unit % p.route.top_k);
  } else if (p.mode == ROUTED_DOWN && place.lane < p.route.top_k) {
    choice.expert = at<uint>(p.route.experts)[unit * p.route.top_k + place.lane];
    choice.weight = at<float>(p.route.weights)[unit * p.route.top_k + place.lane];
    count = p.route.top_k;
  }
  if (place.lane >= count) return;
  header->matrices[place.lane] = choice.expert;
  header->weights[place.lane] = choice.weight;
}

template <class Inputs>
INLINE void stage_window(CONSTANT Product& p, SHARED Inputs* staged, uint unit, uint first_group, Place place) {
  const uint quads = QUADS * least(p.window, div_ceil(p.cols, GROUP) - first_group);
  for (uint vector = 0; vector < vectors_of(p); vector++) {
    const Address row = vector_address(p, unit, vector);
    for (uint quad = place.index; quad < round_up(quads, LANES); quad += THREADS) {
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

// What a lane multiplies of one matrix within one window.
struct Stretch {
  Address rows[TEAM_ROWS];
  uint format;
  uint first_group, end_group;
  // Inputs for these many tokens are staged, `window` groups apart.
  uint tokens;
  float weight;
};

// `x` is the first token's inputs for `stretch.first_group`.
template <uint TOKENS, class Inputs>
INLINE void add_quantized(CONSTANT Product& p, THREAD const Stretch& stretch, SHARED const Inputs* x,
                          THREAD TeamSums<TOKENS>& sums) {
  KEEP_ROLLED for (uint index = stretch.first_group; index < stretch.end_group; index += p.lanes, x += p.lanes) {
    Group groups[TEAM_ROWS];
    read_groups<TEAM_ROWS>(groups, stretch.format, stretch.rows, index, p.codebooks);
    UNROLL for (uint token = 0; token < TOKENS; token++) {
      if (token >= stretch.tokens) continue;
      UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
        sums.of[token][row] += stretch.weight * group_dot(groups[row], x + token * p.window);
      }
    }
  }
}

template <uint TOKENS>
INLINE void add_stretch(CONSTANT Product& p, THREAD const Stretch& stretch, SHARED const FloatInputs* x,
                        THREAD TeamSums<TOKENS>& sums) {
  if (is_quantized(stretch.format)) return add_quantized(p, stretch, x, sums);
  KEEP_ROLLED for (uint index = stretch.first_group; index < stretch.end_group; index += p.lanes, x += p.lanes) {
    for (uint quad = 0; quad < QUADS; quad += 2) {
      UNROLL for (uint row = 0; row < TEAM_ROWS; row++) {
        float w[8];
        read_floats(w, stretch.format, stretch.rows[row], index * GROUP + 4 * quad, p.cols);
        UNROLL for (uint token = 0; token < TOKENS; token++) {
          if (token >= stretch.tokens) continue;
          SHARED const float4* values = x[token * p.window].values + quad;
          const float first = quad_dot(make_float4(w[0], w[1], w[2], w[3]), values[0], 0);
          sums.of[token][row] += stretch.weight * quad_dot(make_float4(w[4], w[5], w[6], w[7]), values[1], first);
        }
      }
    }
  }
}

#ifdef HAS_INTEGER_PRODUCTS
template <uint TOKENS>
INLINE void add_stretch(const Product& p, const Stretch& stretch, const IntegerInputs* x, TeamSums<TOKENS>& sums) {
  add_quantized(p, stretch, x, sums);
}
#endif

// The whole block calls this, to multiply each team's rows from `row` on by GATE or MAIN. `staged_group` is the
// first of the window that is in shared memory.
template <uint TOKENS, class Inputs>
INLINE void multiply_rows(CONSTANT Product& p, uint which, uint unit, uint row, THREAD uint& staged_group,
                          THREAD TeamSums<TOKENS>& sums, Place place) {
  SHARED const Header* header = shared_at<Header>(place, 0);
  SHARED Inputs* staged = shared_at<Inputs>(place, sizeof(Header));
  CONSTANT Weights& weights = p.weights[which];
  const uint groups = div_ceil(p.cols, GROUP);
  const uint member = place.lane & (p.lanes - 1);
  for (uint first = 0; first < groups; first += p.window) {
    if (first != staged_group) {
      if (staged_group < groups) barrier();
      stage_window(p, staged, unit, first, place);
      barrier();
      staged_group = first;
    }
    if (row >= p.rows) continue;
    KEEP_ROLLED for (uint part = 0; part < (p.mode == ROUTED_DOWN ? p.route.top_k : 1); part++) {
      Stretch stretch;
      UNROLL for (uint i = 0; i < TEAM_ROWS; i++) {
        const Address index = Address(header->matrices[part]) * p.rows + least(row + i, p.rows - 1);
        stretch.rows[i] = weights.start + index * weights.row_bytes;
      }
      stretch.format = weights.format;
      stretch.first_group = first + member;
      stretch.end_group = least(groups, first + p.window);
      stretch.tokens = p.mode == DENSE ? p.tokens : 1;
      stretch.weight = header->weights[part];
      add_stretch(p, stretch, staged + part * p.window + member, sums);
    }
  }
}

template <uint TOKENS, class Inputs> INLINE void matvec_with(CONSTANT Product& p, Place place) {
  SHARED Header* header = shared_at<Header>(place, 0);
  const uint rows_in_pass = THREADS / p.lanes * TEAM_ROWS;
  const uint blocks_in_unit = div_ceil(p.rows, rows_in_pass * p.passes);
  const uint unit = place.block / blocks_in_unit;
  const uint first_row = place.block % blocks_in_unit * rows_in_pass * p.passes;
  const uint end_row = least(p.rows, first_row + rows_in_pass * p.passes);
  // A team's lane i ends up with token i's results.
  const uint token = place.lane & (p.lanes - 1);
  const uint tokens = p.mode == DENSE ? p.tokens : 1;
  fill_header(p, header, unit, first_row == 0, place);

  uint staged_group = ~0u;
  KEEP_ROLLED for (uint pass_row = first_row; pass_row < end_row; pass_row += rows_in_pass) {
    const uint row = pass_row + place.index / p.lanes * TEAM_ROWS;
    float results[TEAM_ROWS] = {1, 1};
    KEEP_ROLLED for (uint which = p.weights[GATE].start ? GATE : MAIN; which <= MAIN; which++) {
      TeamSums<TOKENS> sums = {};
      multiply_rows<TOKENS, Inputs>(p, which, unit, row, staged_group, sums, place);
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

template <uint TOKENS> INLINE void matvec(CONSTANT Product& p, Place place) {
#ifdef HAS_INTEGER_PRODUCTS
  if (p.precision == INTEGER) return matvec_with<TOKENS, IntegerInputs>(p, place);
#endif
  matvec_with<TOKENS, FloatInputs>(p, place);
}
