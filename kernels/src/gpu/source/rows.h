// The jobs that treat each row alone: norms, rotations with the write to the cache, gates, and copies.

// A warp or the whole block does a row. Only a warp can centre it.
INLINE void normalize_rows(CONSTANT Norm& args, ThreadId tid) {
  const uint threads = args.threads_per_row;
  const uint row = (tid.block * THREADS + tid.index) / threads;
  if (row >= args.rows) return;
  const uint first = tid.index % threads;
  DEVICE const float* x = at<float>(row_address(args.x, row / args.heads, row % args.heads));
  DEVICE const float* update = at<float>(row_address(args.update, row / args.heads, row % args.heads));
#define VALUE_AT(col) (args.update.start ? x[col] + update[col] : x[col])

  const float share = inverse(float(args.width));
  float mean = 0;
  if (args.is_centred) {
    for (uint col = first; col < args.width; col += threads) mean += VALUE_AT(col);
    mean = lanes_sum(mean, LANES) * share;
  }
  float squares = 0;
  for (uint col = first; col < args.width; col += threads) {
    const float centred = VALUE_AT(col) - mean;
    squares += centred * centred;
  }
  squares = threads == LANES ? lanes_sum(squares, LANES) : block_sum(squares, shared_at<float>(tid, 0), tid);
  const float factor = inverse_root(squares * share + args.eps);
  for (uint col = first; col < args.width; col += threads) {
    const float value = VALUE_AT(col);
    const float normed = (value - mean) * factor * at<float>(args.weight)[col];
    if (args.sum) at<float>(args.sum)[row * args.width + col] = value;
    at<float>(args.out)[row * args.width + col] = args.bias ? normed + at<float>(args.bias)[col] : normed;
  }
}

// The angle is rounded to f32 as the CPU rounds it. Its whole turns come off in two parts, as one f32 does not hold
// a turn closely enough.
INLINE float reduced_angle(uint position, float frequency) {
  const float angle = product_of(float(position), frequency);
  const float turns = nearest(angle * 0.159154943f);
  return fused(turns, 1.74845553e-7f, fused(turns, -6.28318548f, angle));
}

INLINE float rotated_value(CONSTANT Rotate& args, DEVICE const float* x, uint col, uint position) {
  if (col >= 2 * args.pairs) return x[col];
  const bool is_second = args.is_interleaved ? col % 2 == 1 : col >= args.pairs;
  const uint distance = args.is_interleaved ? 1 : args.pairs;
  const uint pair = args.is_interleaved ? col / 2 : is_second ? col - args.pairs : col;
  const float partner = is_second ? x[col - distance] : -x[col + distance];
  const float angle = reduced_angle(position, at<float>(args.frequencies)[pair]);
  return args.magnitude * (x[col] * cosine(angle) + partner * sine(angle));
}

INLINE uint q8_scales_offset(CONSTANT Cache& cache) { return round_up(cache.width, GROUP); }

// A warp stores 32 values from `col - lane` on. Those past the row's end are zero.
INLINE void store_values(CONSTANT Cache& cache, Address row, uint col, float value) {
  if (cache.format == ROWS_Q8) {
    const float scale = lanes_max(magnitude(value), LANES) * (1.0f / 127);
    at<uchar>(row)[col] = uchar(int(nearest(value * inverse(larger(scale, 1e-30f)))) & 255);
    if (col % GROUP == 0) at<float>(row + q8_scales_offset(cache))[col / GROUP] = scale;
    // The padding too, as it goes to disk with the row.
    if (col == 1 && cache.row_bytes % 36 != 0) *at<uint>(row + cache.row_bytes - 4) = 0;
  } else if (col < cache.width && cache.format == ROWS_F16) {
    at<ushort>(row)[col] = ushort(to_half(value));
  } else if (col < cache.width) {
    at<float>(row)[col] = value;
  }
}

// A warp does a row.
INLINE void rotate_rows(CONSTANT Rotate& args, ThreadId tid) {
  const uint row = tid.block * WARPS + tid.warp;
  if (row >= args.rows) return;
  const uint index = row / args.out.heads;
  const uint head = row % args.out.heads;
  DEVICE const Token& token = at<Token>(args.step)[index];
  const Address slot = args.is_paged ? token.slot : index;
  const Address out = args.out.start + (slot * args.out.heads + head) * args.out.row_bytes;
  DEVICE const float* plain = at<float>(row_address(args.plain, index, head));
  DEVICE const float* x = at<float>(row_address(args.x, index, head));
  for (uint col = tid.lane; col < round_up(args.out.width, LANES); col += LANES) {
    float value = 0;
    if (col < args.plain_width) value = plain[col];
    else if (col < args.out.width) value = rotated_value(args, x, col - args.plain_width, token.position);
    store_values(args.out, out, col, value);
  }
}

// A thread does a value.
INLINE void apply_gate(CONSTANT Gate& args, ThreadId tid) {
  const uint index = tid.block * THREADS + tid.index;
  const uint token = index / args.width / args.heads;
  const uint head = index / args.width % args.heads;
  const uint col = index % args.width;
  if (token >= args.tokens) return;
  const float gate = at<float>(row_address(args.gate, token, head))[args.is_per_value ? col : 0];
  const float factor = args.is_silu ? silu(gate) : sigmoid(gate);
  at<float>(args.out)[index] = at<float>(row_address(args.x, token, head))[col] * factor;
}

// A block copies up to 4 KB of a row.
INLINE void gather_rows(CONSTANT Gather& args, ThreadId tid) {
  const uint shorts_in_block = 2048;
  const uint shorts = args.row_bytes / 2;
  const uint row = tid.block / div_ceil(shorts, shorts_in_block);
  const uint first = tid.block % div_ceil(shorts, shorts_in_block) * shorts_in_block;
  const Address source = args.indexes ? at<uint>(args.indexes)[row] : row;
  DEVICE const ushort* from = at<ushort>(args.from + source * args.from_stride);
  DEVICE ushort* to = at<ushort>(args.to + Address(row) * args.to_stride);
  for (uint i = first + tid.index; i < min_of(shorts, first + shorts_in_block); i += THREADS) to[i] = from[i];
}
