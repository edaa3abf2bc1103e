// Rotary embedding, and the write to the cache.

// The angle is rounded to f32 as the CPU rounds it. Its whole turns come off in two parts, as one f32 does not hold
// a turn closely enough.
INLINE float reduced_angle(uint position, float frequency) {
  const float angle = product_of(float(position), frequency);
  const float turns = nearest(angle * 0.159154943f);
  return fused(turns, 1.74845553e-7f, fused(turns, -6.28318548f, angle));
}

struct Coordinates { uint time, row, column; };

INLINE float rotated_value(CONSTANT Rotate& args, DEVICE const float* x, uint col, Coordinates place) {
  if (col >= 2 * args.pairs) return x[col];
  const bool is_second = args.is_interleaved ? col % 2 == 1 : col >= args.pairs;
  const uint distance = args.is_interleaved ? 1 : args.pairs;
  const uint pair = args.is_interleaved ? col / 2 : is_second ? col - args.pairs : col;
  const float own = x[col];
  const float partner = x[is_second ? col - distance : col + distance];
  const uint axis = at<uint>(args.axes)[pair];
  const uint position = axis == 0 ? place.time : axis == 1 ? place.row : place.column;
  const float angle = reduced_angle(position, at<float>(args.frequencies)[pair]);
  return args.magnitude * (own * cosine(angle) + (is_second ? partner : -partner) * sine(angle));
}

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

// A warp does 32 values of a row.
INLINE void rotate_rows(CONSTANT Rotate& args, ThreadId tid) {
  const uint warps_in_row = div_ceil(args.out.width, LANES);
  const uint row = (tid.block * WARPS + tid.warp) / warps_in_row;
  if (row >= args.rows) return;
  const uint col = (tid.block * WARPS + tid.warp) % warps_in_row * LANES + tid.lane;
  const uint index = row / args.out.heads;
  const uint head = row % args.out.heads;
  DEVICE const Token& token = at<Token>(args.step)[index];
  const Coordinates place = {token.time, token.row, token.column};
  const uint slot = token.slot;
  DEVICE const float* plain = at<float>(row_address(args.plain, index, head));
  DEVICE const float* x = at<float>(row_address(args.x, index, head));
  float value = 0;
  if (col < args.plain_width) value = plain[col];
  else if (col < args.out.width) value = rotated_value(args, x, col - args.plain_width, place);
  const Address out_row = Address(args.is_paged ? slot : index) * args.out.heads + head;
  store_values(args.out, args.out.start + out_row * args.out.row_bytes, col, value);
}
