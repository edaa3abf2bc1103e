// Causal attention straight from the pages, with an online softmax. No score leaves shared memory.
//
// A block has up to `ROWS` rows of one span, each a query head of a token, that share a cached head. It goes through
// one split of their keys, `KEYS` at a time. Each warp keeps every eighth column of the mixed values.

#include "scores.h"

struct RowBlock {
  uint kv_head;
  // Query heads for each cached head.
  uint group;
  uint first_token;
  // The block's first row, counted within the span.
  uint first_row;
  uint rows;
};

INLINE RowBlock find_rows(CONSTANT Attend& args, uint block) {
  RowBlock found;
  found.kv_head = block % args.keys.heads;
  found.group = args.heads / args.keys.heads;
  uint index = block / args.keys.heads;
  uint span_rows = found.group;
  if (args.spans) {
    DEVICE const Span* span = at<Span>(args.spans);
    for (;; span++) {
      span_rows = span->tokens * found.group;
      if (index < div_ceil(span_rows, args.block_rows)) break;
      index -= div_ceil(span_rows, args.block_rows);
    }
    found.first_token = span->first_token;
  } else {
    found.first_token = index / div_ceil(span_rows, args.block_rows);
    index %= div_ceil(span_rows, args.block_rows);
  }
  found.first_row = index * args.block_rows;
  found.rows = min_of(args.block_rows, span_rows - found.first_row);
  return found;
}

INLINE uint token_of(RowBlock block, uint row) { return block.first_token + (block.first_row + row) / block.group; }
INLINE uint head_of(RowBlock block, uint row) { return block.kv_head * block.group + (block.first_row + row) % block.group; }

INLINE KeyList keys_of(CONSTANT Attend& args, RowBlock block, uint row) {
  KeyList list = keys_up_to(args.step, token_of(block, row), 1);
  if (args.selection) {
    const Address chosen = advance<uint>(args.selection, token_of(block, row) * args.selection_stride);
    list.count = *at<uint>(chosen);
    list.positions = advance<uint>(chosen, 1);
  }
  return list;
}

INLINE DEVICE float* output_of(CONSTANT Attend& args, RowBlock block, uint row) {
  return at<float>(args.out) + (token_of(block, row) * args.heads + head_of(block, row)) * args.value_width;
}

// A row's mixed values from one split, then its highest score and its total.
INLINE DEVICE float* partial_of(CONSTANT Attend& args, uint block, uint row, uint split) {
  return at<float>(args.partial) + ((block * args.block_rows + row) * args.splits + split) * (args.value_width + 2);
}

template <class T, uint ROWS, uint KEYS>
INLINE void load_queries(CONSTANT Attend& args, RowBlock block, THREAD const Workspace<T, ROWS, KEYS>& space, ThreadId tid) {
  for (uint row = tid.warp; row < round_up(block.rows, MATRIX_ROWS); row += WARPS) {
    DEVICE const float* front = at<float>(row_address(args.front, token_of(block, row), head_of(block, row)));
    DEVICE const float* back = at<float>(row_address(args.back, token_of(block, row), head_of(block, row)));
    for (uint col = tid.lane; col < space.width; col += LANES) {
      float value = 0;
      if (row < block.rows && col < args.keys.width) value = col < args.front_width ? front[col] : back[col - args.front_width];
      store_one(space.queries + row * space.stride + col, value * args.scale);
    }
  }
}

struct Softmax { float max_score; float total; };

// Turns a tile's scores into softmax weights (`shares`), and gives the factor that rescales the earlier outputs. A team
// of threads does a row, which sees the first `seen` keys of the tile. The last tile's weights and factor also divide
// by the total.
template <class T, uint ROWS, uint KEYS>
INLINE void update_softmax(THREAD const Workspace<T, ROWS, KEYS>& space, THREAD Softmax& softmax, uint seen, bool is_last, ThreadId tid) {
  enum { TEAM = THREADS / ROWS, EACH = (KEYS + TEAM - 1) / TEAM };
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
    store_one(space.shares + row * Workspace<T, ROWS, KEYS>::SHARE_STRIDE + i * TEAM + member, values[i] * factor);
  }
  for (uint i = member; i < 8; i += TEAM) space.factors[8 * row + i] = i == row % 8 ? kept * factor : 0;
}

template <uint ROWS, uint MAX_VALUES> struct Outputs {
  enum { STRIPS = ROWS / MATRIX_ROWS, COLUMNS = MAX_VALUES / MATRIX_COLS / WARPS };
  Sum of[STRIPS][COLUMNS];
};

INLINE uint first_value_of(uint column, ThreadId tid) { return (column * WARPS + tid.warp) * MATRIX_COLS; }

template <class T, uint ROWS, uint KEYS, uint MAX_VALUES>
INLINE void mix_values(THREAD Outputs<ROWS, MAX_VALUES>& outputs, THREAD const Workspace<T, ROWS, KEYS>& space,
                       SHARED const T* values, uint stride, uint rows, uint width, ThreadId tid) {
  enum { SHARE_STRIDE = Workspace<T, ROWS, KEYS>::SHARE_STRIDE, STEPS = KEYS / Depth<T>::VALUE };
  UNROLL for (uint strip = 0; strip < Outputs<ROWS, MAX_VALUES>::STRIPS; strip++) {
    if (strip * MATRIX_ROWS >= rows) continue;
    Left<T> shares[STEPS];
    UNROLL for (uint i = 0; i < STEPS; i++) {
      shares[i] = load_left(space.shares + strip * MATRIX_ROWS * SHARE_STRIDE + i * Depth<T>::VALUE, SHARE_STRIDE, tid.lane);
    }
    UNROLL for (uint column = 0; column < Outputs<ROWS, MAX_VALUES>::COLUMNS; column++) {
      if (first_value_of(column, tid) >= width) continue;
      scale_rows(outputs.of[strip][column], space.factors + strip * MATRIX_ROWS * 8, tid.lane);
      UNROLL for (uint i = 0; i < STEPS; i++) {
        SHARED const T* corner = values + i * Depth<T>::VALUE * stride + first_value_of(column, tid);
        multiply(outputs.of[strip][column], shares[i], load_right(corner, stride, tid.lane));
      }
    }
  }
}

// Writes the outputs through a patch of the scores' memory for each warp, as only a store tells which value is which.
template <uint ROWS, uint MAX_VALUES>
INLINE void write_outputs(CONSTANT Attend& args, THREAD const Outputs<ROWS, MAX_VALUES>& outputs, RowBlock block, ThreadId tid) {
  enum { ROWS_AT_ONCE = uint(LANES) / MATRIX_COLS, ROUNDS = uint(MATRIX_ROWS) / ROWS_AT_ONCE };
  SHARED float* patch = shared_at<float>(tid, 0) + tid.warp * MATRIX_ROWS * MATRIX_COLS;
  UNROLL for (uint strip = 0; strip < Outputs<ROWS, MAX_VALUES>::STRIPS; strip++) {
    if (strip * MATRIX_ROWS >= block.rows) continue;
    const uint first_row = strip * MATRIX_ROWS + tid.lane / MATRIX_COLS;
    DEVICE float* targets[ROUNDS];
    UNROLL for (uint i = 0; i < ROUNDS; i++) {
      const uint row = first_row + i * ROWS_AT_ONCE;
      targets[i] = args.partial ? partial_of(args, tid.block / args.splits, row, tid.block % args.splits)
                                : output_of(args, block, row);
    }
    UNROLL for (uint column = 0; column < Outputs<ROWS, MAX_VALUES>::COLUMNS; column++) {
      if (first_value_of(column, tid) >= args.value_width) continue;
      const uint col = first_value_of(column, tid) + tid.lane % MATRIX_COLS;
      store_sum(outputs.of[strip][column], patch, MATRIX_COLS, tid.lane);
      warp_barrier();
      UNROLL for (uint i = 0; i < ROUNDS; i++) {
        if (first_row + i * ROWS_AT_ONCE < block.rows && col < args.value_width) targets[i][col] = patch[i * LANES + tid.lane];
      }
      warp_barrier();
    }
  }
}

template <class T, uint ROWS, uint KEYS, uint MAX_VALUES> INLINE void attend(CONSTANT Attend& args, ThreadId tid) {
  const RowBlock block = find_rows(args, tid.block / args.splits);
  const KeyList list = keys_of(args, block, block.rows - 1);
  const uint split = tid.block % args.splits;
  const uint first_key = split * split_length(list.count, args.splits);
  const uint end_key = min_of(list.count, first_key + split_length(list.count, args.splits));
  if (first_key >= end_key) return;

  Workspace<T, ROWS, KEYS> space;
  lay_out(space, args.keys.width, tid);
  const bool has_own_values = args.values.start != args.keys.start;
  SHARED T* values = space.keys + (has_own_values ? KEYS * space.stride : 0);
  const uint value_stride = has_own_values ? stride_for<T>(args.value_width) : space.stride;
  load_queries(args, block, space, tid);

  const uint own_row = tid.index / (THREADS / ROWS);
  const uint own_keys = own_row < block.rows ? keys_of(args, block, own_row).count : 0;
  Softmax softmax = {LOWEST, 0};
  Outputs<ROWS, MAX_VALUES> outputs;
  UNROLL for (uint strip = 0; strip < Outputs<ROWS, MAX_VALUES>::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < Outputs<ROWS, MAX_VALUES>::COLUMNS; column++) outputs.of[strip][column] = zero_sum();
  }
  KEEP_ROLLED for (uint first = first_key; first < end_key; first += KEYS) {
    load_cached<KEYS>(args.keys, block.kv_head, list, first, args.keys.width, space.keys, tid);
    if (has_own_values) load_cached<KEYS>(args.values, block.kv_head, list, first, args.value_width, values, tid);
    finish_copies();
    barrier();
    multiply_keys(space, block.rows, tid);
    barrier();
    update_softmax(space, softmax, min_of(KEYS, max_of(own_keys, first) - first), first + KEYS >= end_key, tid);
    barrier();
    mix_values(outputs, space, values, value_stride, block.rows, args.value_width, tid);
    barrier();
  }

  write_outputs(args, outputs, block, tid);
  if (args.partial && own_row < block.rows && tid.index % (THREADS / ROWS) == 0) {
    DEVICE float* partial = partial_of(args, tid.block / args.splits, own_row, split);
    partial[args.value_width] = softmax.max_score;
    partial[args.value_width + 1] = softmax.total;
  }
}

// A block joins the splits of one row.
INLINE void merge_row(CONSTANT Attend& args, ThreadId tid) {
  const uint index = tid.block / args.block_rows;
  const uint row = tid.block % args.block_rows;
  const RowBlock block = find_rows(args, index);
  if (row >= block.rows) return;
  const uint keys = keys_of(args, block, block.rows - 1).count;
  const uint splits = div_ceil(keys, split_length(keys, args.splits));

  SHARED float* weights = shared_at<float>(tid, 0);
  Softmax own = {LOWEST, 0};
  if (tid.index < splits) {
    own.max_score = partial_of(args, index, row, tid.index)[args.value_width];
    own.total = partial_of(args, index, row, tid.index)[args.value_width + 1];
  }
  const float max_score = block_max(own.max_score, weights + THREADS, tid);
  const float weight = own.total * exponential(own.max_score - max_score);
  weights[tid.index] = weight;
  const float factor = inverse(block_sum(weight, weights + THREADS + WARPS, tid));
  for (uint col = tid.index; col < args.value_width; col += THREADS) {
    float sum = 0;
    for (uint split = 0; split < splits; split++) sum += weights[split] * partial_of(args, index, row, split)[col];
    output_of(args, block, row)[col] = sum * factor;
  }
}
