// The jobs that sum rows, gate them, and copy them.

// A thread does a quad of a token, and asks for four experts' results at once.
INLINE void weighted_sum(CONSTANT WeightedSum& args, ThreadId tid) {
  enum { AT_ONCE = 4 };
  const uint token = tid.block / div_ceil(args.width, 4 * THREADS);
  const uint col = 4 * (tid.block % div_ceil(args.width, 4 * THREADS) * THREADS + tid.index);
  float4 sum = load_quad(advance<float>(args.addend, token * args.width), col, args.addend ? args.width : 0);
  KEEP_ROLLED for (uint first = 0; first < args.top_k; first += AT_ONCE) {
    float weights[AT_ONCE];
    float4 results[AT_ONCE];
    UNROLL for (uint i = 0; i < AT_ONCE; i++) {
      const uint pair = token * args.top_k + min_of(first + i, args.top_k - 1);
      weights[i] = at<float>(args.weights)[pair];
      results[i] = load_quad(advance<float>(args.x, pair * args.width), col, first + i < args.top_k ? args.width : 0);
    }
    UNROLL for (uint i = 0; i < AT_ONCE; i++) sum = added(sum, times(results[i], all_four(weights[i])));
  }
  store_quad(advance<float>(args.out, token * args.width), col, args.width, sum);
}

// The normal distribution function, to 1e-7 (Abramowitz and Stegun, 26.2.17).
INLINE float normal_distribution(float x) {
  const float t = inverse(1 + 0.2316419f * magnitude(x));
  const float series = t * (0.31938153f + t * (-0.35656378f + t * (1.78147794f + t * (-1.82125598f + t * 1.33027443f))));
  const float tail = 0.39894228f * exponential(-0.5f * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}

INLINE float gate_factor(CONSTANT Gate& args, float gate) {
  if (args.activation == BY_GELU) return normal_distribution(gate);
  if (args.activation == BY_SILU) return silu(capped(gate, args.limit));
  return sigmoid(args.activation == BY_GELU_TANH ? gate * (1.59576912f + 0.07135482f * gate * gate) : gate);
}

// A thread does a value.
INLINE void apply_gate(CONSTANT Gate& args, ThreadId tid) {
  const uint index = tid.block * THREADS + tid.index;
  const uint token = index / args.width / args.heads;
  const uint head = index / args.width % args.heads;
  const uint col = index % args.width;
  if (token >= args.tokens) return;
  const float gate = at<float>(row_address(args.gate, token, head))[args.is_per_value ? col : 0];
  const float x = at<float>(row_address(args.x, token, head))[col];
  at<float>(args.out)[index] = clamped(x, args.limit) * gate_factor(args, gate);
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
