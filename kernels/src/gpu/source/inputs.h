// A product's input as the kernels multiply it, a group of 32 columns at a time. Eight lanes fill a group.
//
// Each half's sum is kept too, as the weights' offsets multiply it. Both sizes are odd multiples of 16 bytes, so
// neighbouring lanes read neighbouring groups from different banks.

struct FloatInputs {
  float4 values[QUADS];
  float sums[4];
};

// A value is `scale * code`.
struct IntegerInputs {
  uint4 codes[2];
  float scale;
  float total;
  float sums[2];
};

// The whole warp must call these, but only lanes that are `wanted` write.
INLINE void stage_quad(SHARED FloatInputs* group, float4 x, uint quad, bool wanted) {
  const float sum = lanes_sum(sum_of(x), QUADS / 2);
  if (!wanted) return;
  group->values[quad] = x;
  if (quad % 4 == 0) group->sums[quad / 4] = sum;
}

#ifdef HAS_INTEGER_PRODUCTS
INLINE void stage_quad(IntegerInputs* group, float4 x, uint quad, bool wanted) {
  const float own = larger(larger(magnitude(x.x), magnitude(x.y)), larger(magnitude(x.z), magnitude(x.w)));
  const float scale = lanes_max(own, QUADS) * (1.0f / 127);
  const float factor = inverse(larger(scale, 1e-30f));
  const float4 codes = make_float4(nearest(x.x * factor), nearest(x.y * factor), nearest(x.z * factor), nearest(x.w * factor));
  // A NaN has no code, but reaches the result through the sum.
  const float sum = scale * lanes_sum(sum_of(codes), QUADS / 2);
  const float total = sum + exchange(sum, QUADS / 2);
  if (!wanted) return;
  reinterpret_cast<uint*>(group)[quad] =
      (int(codes.x) & 255) | (int(codes.y) & 255) << 8 | (int(codes.z) & 255) << 16 | uint(int(codes.w)) << 24;
  if (quad % 4 == 0) group->sums[quad / 4] = sum;
  if (quad == 0) group->scale = scale;
  if (quad == 0) group->total = total;
}

// A thread does a quad. The width is a whole number of groups.
INLINE void round_rows(const Round& args, ThreadId tid) {
  const uint quad = tid.block * THREADS + tid.index;
  const uint row = quad / (args.width / 4);
  const Address x = row_address(args.x, row / args.heads, row % args.heads);
  const bool wanted = row < args.rows;
  const float4 values = load_quad(x, 4 * quad - row * args.width, wanted ? args.width : 0);
  stage_quad(at<IntegerInputs>(args.out) + quad / QUADS, values, quad % QUADS, wanted);
}
#endif
