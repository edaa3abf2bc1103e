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
