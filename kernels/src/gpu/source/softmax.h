// Attention's online softmax, and the outputs that it weights.

// Turns a tile's scores into softmax weights (`shares`), and gives the factor that rescales the earlier outputs. A team
// of threads does a row, which sees the first `seen` keys of the tile. The last tile's weights and factor also divide
// by the total.
template <class Shape>
INLINE void update_softmax(THREAD const Workspace<Shape>& space, THREAD Softmax& softmax, uint seen, bool is_last,
                           ThreadId tid) {
  enum { KEYS = Shape::KEYS, TEAM = THREADS / Shape::ROWS, EACH = (KEYS + TEAM - 1) / TEAM };
  const uint row = tid.index / TEAM;
  const uint member = tid.index % TEAM;
  float values[EACH];
  float max_score = softmax.max_score;
  UNROLL for (uint i = 0; i < EACH; i++) {
    values[i] = i * TEAM + member < seen ? score_at(space, row, i * TEAM + member) : LOWEST;
    max_score = larger(max_score, values[i]);
  }
  max_score = lanes_max(max_score, TEAM);
  float sum = 0;
  UNROLL for (uint i = 0; i < EACH; i++) {
    values[i] = i * TEAM + member < seen ? exponential(values[i] - max_score) : 0;
    sum += values[i];
  }
  const float kept = exponential(softmax.max_score - max_score);
  softmax.max_score = max_score;
  softmax.total = softmax.total * kept + lanes_sum(sum, TEAM);
  const float factor = is_last ? inverse(larger(softmax.total, 1e-30f)) : 1;
  UNROLL for (uint i = 0; i < EACH; i++) {
    if (i * TEAM + member >= KEYS) continue;
    store_one(space.shares + row * Shape::SHARE_STRIDE + i * TEAM + member, values[i] * factor);
  }
  for (uint i = member; i < 8; i += TEAM) space.factors[8 * row + i] = i == row % 8 ? kept * factor : 0;
}

template <class Shape> struct Outputs { Sum of[Shape::STRIPS][Shape::VALUE_COLUMNS]; };

template <class Shape> INLINE uint first_value_of(uint column, ThreadId tid) {
  return (tid.warp * Shape::VALUE_COLUMNS + column) * MATRIX_COLS;
}

template <class Shape> INLINE void clear_outputs(THREAD Outputs<Shape>& outputs) {
  UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) outputs.of[strip][column] = zero_sum();
  }
}

template <class Shape>
INLINE void rescale_outputs(THREAD Outputs<Shape>& outputs, THREAD const Workspace<Shape>& space, uint rows, ThreadId tid) {
  UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
    if (strip * MATRIX_ROWS >= rows) continue;
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
      scale_rows(outputs.of[strip][column], space.factors + strip * MATRIX_ROWS * 8, tid.lane);
    }
  }
}

// Writes the outputs through a patch of the scores' memory for each warp, as only a store tells which value is which.
template <class Shape>
INLINE void write_outputs(CONSTANT Attend& args, THREAD const Outputs<Shape>& outputs, RowBlock block, ThreadId tid) {
  enum { ROWS_AT_ONCE = uint(LANES) / MATRIX_COLS, ROUNDS = uint(MATRIX_ROWS) / ROWS_AT_ONCE };
  SHARED float* patch = shared_at<float>(tid, 0) + tid.warp * MATRIX_ROWS * MATRIX_COLS;
  UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
    if (strip * MATRIX_ROWS >= block.rows) continue;
    const uint first_row = strip * MATRIX_ROWS + tid.lane / MATRIX_COLS;
    DEVICE float* targets[ROUNDS];
    UNROLL for (uint i = 0; i < ROUNDS; i++) {
      const uint row = first_row + i * ROWS_AT_ONCE;
      targets[i] = at<float>(args.partial ? partial_values(args, tid.block / args.splits, row, tid.block % args.splits)
                                          : output_of(args, block, row));
    }
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
      if (first_value_of<Shape>(column, tid) >= args.value_width) continue;
      const uint col = first_value_of<Shape>(column, tid) + tid.lane % MATRIX_COLS;
      store_sum(outputs.of[strip][column], patch, MATRIX_COLS, tid.lane);
      warp_barrier();
      UNROLL for (uint i = 0; i < ROUNDS; i++) {
        if (first_row + i * ROWS_AT_ONCE < block.rows && col < args.value_width) targets[i][col] = patch[i * LANES + tid.lane];
      }
      warp_barrier();
    }
  }
}

// The merge needs each split's softmax.
template <class Shape> INLINE void write_softmax(CONSTANT Attend& args, Softmax softmax, RowBlock block, ThreadId tid) {
  enum { TEAM = THREADS / Shape::ROWS };
  if (!args.partial || tid.index / TEAM >= block.rows || tid.index % TEAM != 0) return;
  const Address row = partial_row(args, tid.block / args.splits, tid.index / TEAM);
  DEVICE Softmax& partial = at<Softmax>(row)[tid.block % args.splits];
  partial.max_score = softmax.max_score;
  partial.total = softmax.total;
}
