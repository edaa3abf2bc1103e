// What a block of the mat-vec puts in shared memory: the matrices that it multiplies by, and its input vectors.
//
// A block belongs to one *unit*: a head, a pair of a token and an expert, or a token with all its experts. It
// stages the unit's input *vectors*, a `window` of groups at a time.

enum { FEW_TOKENS = 8 };

// The start of the workspace, before the staged groups.
struct Header {
  // With a norm, each warp's sum of each token's squares. The norm's factor is applied to the result, which saves a
  // pass over the input.
  float squares[FEW_TOKENS][WARPS];
  // The matrices that the block multiplies by, and the weights of their results.
  uint matrices[MAX_CHOSEN];
  float weights[MAX_CHOSEN];
};

INLINE uint matrices_of(CONSTANT Matmul& p) { return p.mode == ROUTED_DOWN ? p.route.top_k : 1; }
INLINE uint tokens_of(CONSTANT Matmul& p) { return p.mode == DENSE ? p.tokens : 1; }
INLINE uint vectors_of(CONSTANT Matmul& p) { return matrices_of(p) * tokens_of(p); }

INLINE Address vector_address(CONSTANT Matmul& p, uint unit, uint vector) {
  if (p.mode == DENSE) return row_address(p.x, vector, unit);
  return row_address(p.x, p.mode == ROUTED_UP ? unit / p.route.top_k : unit * p.route.top_k + vector, 0);
}

// One warp calls this. Lane i gets the block's i-th matrix.
INLINE uint choose_matrices(CONSTANT Matmul& p, SHARED Header* header, uint unit, bool is_first_block, uint lane) {
  Choice choice = {unit, 1};
  if (p.mode == ROUTED_UP) {
#ifdef MATVEC_CHOOSES_EXPERTS
    const uint token = unit / p.route.top_k;
    const Choice all = choose_experts(p.route, token, lane);
    if (is_first_block && unit % p.route.top_k == 0) store_choice(p.route, token, lane, all);
    choice.expert = from_lane(all.expert, unit % p.route.top_k);
#else
    choice.expert = at<uint>(p.route.experts)[unit];
#endif
  } else if (p.mode == ROUTED_DOWN && lane < p.route.top_k) {
    choice.expert = at<uint>(p.route.experts)[unit * p.route.top_k + lane];
    choice.weight = at<float>(p.route.weights)[unit * p.route.top_k + lane];
  }
  if (lane < matrices_of(p)) {
    header->matrices[lane] = choice.expert;
    header->weights[lane] = choice.weight;
  }
  return choice.expert;
}

// One warp asks for these rows of each matrix, so that they are on their way while the inputs are staged.
INLINE void prefetch_rows(CONSTANT Matmul& p, uint lane_matrix, uint first_row, uint rows, uint lane) {
  const uint fetched_bytes = 64;
  KEEP_ROLLED for (uint which = p.weights[GATE].start ? GATE : MAIN; which <= MAIN; which++) {
    CONSTANT Weights& weights = p.weights[which];
    KEEP_ROLLED for (uint part = 0; part < matrices_of(p); part++) {
      const Address row = Address(from_lane(lane_matrix, part)) * p.rows + first_row;
      const Address start = weights.start + row * weights.row_bytes;
      KEEP_ROLLED for (uint offset = lane * fetched_bytes; offset < rows * weights.row_bytes; offset += LANES * fetched_bytes) {
        prefetch(start + offset);
      }
    }
  }
}

template <class Inputs> INLINE void stage_window(CONSTANT Matmul& p, uint unit, uint first_group, ThreadId tid) {
  const uint quads = QUADS * min_of(p.window, div_ceil(p.cols, GROUP) - first_group);
  const uint end_col = min_of(p.cols, first_group * GROUP + 4 * quads);
  KEEP_ROLLED for (uint vector = 0; vector < vectors_of(p); vector++) {
    SHARED Inputs* staged = shared_at<Inputs>(tid, sizeof(Header)) + vector * p.window;
    const Address row = vector_address(p, unit, vector);
    float squares = 0;
    KEEP_ROLLED for (uint first = tid.index; first < round_up(quads, LANES); first += BATCH * THREADS) {
      const uint col = first_group * GROUP + 4 * first;
      Batch x = load_batch(row, col, 4 * THREADS, end_col);
      if (p.norm) {
        const Batch updates = load_batch(optional_row(p.update, vector, unit), col, 4 * THREADS, end_col);
        const Batch weights = load_batch(p.norm, col, 4 * THREADS, end_col);
        UNROLL for (uint i = 0; i < BATCH; i++) {
          const float4 sum = added(x.quads[i], updates.quads[i]);
          squares += sum_of(times(sum, sum));
          x.quads[i] = times(sum, weights.quads[i]);
        }
      }
      UNROLL for (uint i = 0; i < BATCH; i++) {
        const uint quad = first + i * THREADS;
        if (quad < round_up(quads, LANES)) stage_quad(staged + quad / QUADS, x.quads[i], quad % QUADS, quad < quads);
      }
    }
    if (!p.norm) continue;
    squares = lanes_sum(squares, LANES);
    if (tid.lane == 0) shared_at<Header>(tid, 0)->squares[vector][tid.warp] = squares;
  }
}

INLINE float norm_factor(CONSTANT Matmul& p, SHARED const Header* header, uint token) {
  if (!p.norm) return 1;
  float squares = 0;
  UNROLL for (uint warp = 0; warp < WARPS; warp++) squares += header->squares[token][warp];
  return inverse_root(squares * inverse(float(p.cols)) + p.eps);
}
