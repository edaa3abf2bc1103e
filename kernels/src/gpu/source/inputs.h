// Stages a product's input in shared memory, a group of 32 columns at a time. Eight lanes fill a group.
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
  float sums[2];
  float total;
};

// Four values from `col` on. Those past `cols` are zero.
INLINE float4 load_quad(Address row, uint col, uint cols) {
  if (row % sizeof(float4) == 0 && col + 4 <= cols) return at<float4>(row)[col / 4];
  float values[4];
  UNROLL for (uint i = 0; i < 4; i++) {
    values[i] = 0;
    if (col + i < cols) values[i] = at<float>(row)[col + i];
  }
  return make_float4(values[0], values[1], values[2], values[3]);
}

// The whole warp must call these, but only lanes that are `wanted` write.
INLINE void stage_quad(SHARED FloatInputs* group, float4 x, uint quad, bool wanted) {
  const float sum = lanes_sum(sum_of(x), QUADS / 2);
  if (!wanted) return;
  group->values[quad] = x;
  if (quad % 4 == 0) group->sums[quad / 4] = sum;
}

INLINE void stage_quad(SHARED IntegerInputs* group, float4 x, uint quad, bool wanted) {
  const float own = larger(larger(magnitude(x.x), magnitude(x.y)), larger(magnitude(x.z), magnitude(x.w)));
  const float scale = lanes_max(own, QUADS) * (1.0f / 127);
  const float factor = inverse(larger(scale, 1e-30f));
  const float4 codes = make_float4(nearest(x.x * factor), nearest(x.y * factor), nearest(x.z * factor), nearest(x.w * factor));
  // A NaN has no code, but reaches the result through the sum.
  const float sum = scale * lanes_sum(sum_of(codes), QUADS / 2);
  const float total = sum + exchange(sum, QUADS / 2);
  if (!wanted) return;
  reinterpret_cast<SHARED uint*>(group)[quad] =
      (int(codes.x) & 255) | (int(codes.y) & 255) << 8 | (int(codes.z) & 255) << 16 | uint(int(codes.w)) << 24;
  if (quad % 4 == 0) group->sums[quad / 4] = sum;
  if (quad == 0) group->scale = scale;
  if (quad == 0) group->total = total;
}
