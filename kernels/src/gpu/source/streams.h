// Hyper-connections: each token's shares, and the sums of its residual streams.

// The first sixteen lanes hold the matrix, in rows of four however many streams there are.
enum { MAX_STREAMS = 4 };

INLINE float column_sum(float x) {
  x += exchange(x, MAX_STREAMS);
  return x + exchange(x, 2 * MAX_STREAMS);
}

// A warp does a token. `products` has the logits' products with the streams as they are, so the norm follows.
INLINE void find_shares(CONSTANT Shares& args, ThreadId tid) {
  const uint token = tid.block * WARPS + tid.warp;
  if (token >= args.tokens) return;
  DEVICE const float* x = at<float>(row_address(args.x, token, 0));
  float squares = 0;
  for (uint col = tid.lane; col < args.width; col += LANES) squares = fused(x[col], x[col], squares);
  const float factor = inverse_root(lanes_sum(squares, LANES) * inverse(float(args.width)) + args.norm_eps);

  // After the matrix come a row for reading and a row for writing.
  const uint count = args.streams;
  const uint row = tid.lane / MAX_STREAMS;
  const uint col = tid.lane % MAX_STREAMS;
  const bool is_in_matrix = row < count && col < count;
  const bool is_gate = row / 2 == MAX_STREAMS / 2 && col < count;
  const uint kind = is_gate ? row % 2 : 2;
  const uint share = (is_gate ? kind : 2 + row) * count + col;
  const uint index = token * count * (count + 2) + share;
  float logit = LOWEST;
  if (is_in_matrix || is_gate) {
    logit = at<float>(args.products)[index] * factor * at<float>(args.scale)[kind] + at<float>(args.base)[share];
  }
  if (is_gate) at<float>(args.out)[index] = kind == 0 ? sigmoid(logit) + args.eps : 2 * sigmoid(logit);

  const float max_logit = lanes_max(logit, MAX_STREAMS);
  float value = is_in_matrix ? exponential(logit - max_logit) : 0;
  const float total = lanes_sum(value, MAX_STREAMS);
  if (is_in_matrix) value = value * inverse(total) + args.eps;
  KEEP_ROLLED for (uint turn = 1; turn < 2 * args.rounds; turn++) {
    const float sum = turn % 2 ? column_sum(value) : lanes_sum(value, MAX_STREAMS);
    if (is_in_matrix) value *= inverse(sum + args.eps);
  }
  if (is_in_matrix) at<float>(args.out)[index] = value;
}

// A thread does one column of a token.
INLINE void mix_rows(CONSTANT Mix& args, ThreadId tid) {
  const uint task = tid.block * THREADS + tid.index;
  const uint token = task / args.width;
  const uint col = task % args.width;
  if (token >= args.tokens) return;
  for (uint sum = 0; sum < args.sums; sum++) {
    DEVICE const float* share = at<float>(row_address(args.shares, token, 0)) + sum;
    float total = 0;
    if (args.update.start) {
      total = *share * at<float>(row_address(args.update, token, 0))[col];
      share += args.sums;
    }
    for (uint stream = 0; stream < args.streams; stream++, share += args.sums) {
      total = fused(*share, at<float>(row_address(args.x, token, stream))[col], total);
    }
    at<float>(args.out)[(token * args.sums + sum) * args.width + col] = total;
  }
}

KERNEL(stream_shares, Shares, find_shares, 2)
KERNEL(mix_streams, Mix, mix_rows, 2)
