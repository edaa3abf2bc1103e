// RMS and layer norms.

// A warp or the whole block does a row. Only a warp can centre it.
INLINE void normalize_rows(CONSTANT Norm& args, ThreadId tid) {
  const uint threads = args.threads_per_row;
  const uint row = (tid.block * THREADS + tid.index) / threads;
  if (row >= args.rows) return;
  const uint own_col = 4 * (tid.index % threads);
  const uint stride = 4 * threads;
  const Address x = row_address(args.x, row / args.heads, row % args.heads);
  const Address update = optional_row(args.update, row / args.heads, row % args.heads);
  const float share = inverse(float(args.width));

  float mean = 0;
  if (args.is_centred) {
    KEEP_ROLLED for (uint col = own_col; col < args.width; col += stride) {
      mean += sum_of(added(load_quad(x, col, args.width), load_quad(update, col, update ? args.width : 0)));
    }
    mean = lanes_sum(mean, LANES) * share;
  }
  float squares = 0;
  KEEP_ROLLED for (uint col = own_col; col < args.width; col += BATCH * stride) {
    const Batch values = load_batch(x, col, stride, args.width);
    const Batch updates = load_batch(update, col, stride, args.width);
    UNROLL for (uint i = 0; i < 4 * BATCH; i++) {
      const float centred = value_of(added(values.quads[i / 4], updates.quads[i / 4]), i % 4) - mean;
      if (col + i / 4 * stride + i % 4 < args.width) squares += centred * centred;
    }
  }
  squares = threads == LANES ? lanes_sum(squares, LANES) : block_sum(squares, shared_at<float>(tid, 0), tid);
  const float factor = inverse_root(squares * share + args.eps);

  KEEP_ROLLED for (uint first = 0; first < args.width; first += BATCH * stride) {
    const Batch values = load_batch(x, first + own_col, stride, args.width);
    const Batch updates = load_batch(update, first + own_col, stride, args.width);
    const Batch weights = load_batch(args.weight, first + own_col, stride, args.width);
    UNROLL for (uint i = 0; i < BATCH; i++) {
      const uint col = first + own_col + i * stride;
      const float4 sum = added(values.quads[i], updates.quads[i]);
      float4 normed = times(times(added(sum, all_four(-mean)), all_four(factor)), weights.quads[i]);
      if (args.bias) normed = added(normed, load_quad(args.bias, col, args.width));
      if (args.sum) store_quad(advance<float>(args.sum, row * args.width), col, args.width, sum);
      store_quad(advance<float>(args.out, row * args.width), col, args.width, normed);
#ifdef HAS_INTEGER_PRODUCTS
      IntegerInputs* group = at<IntegerInputs>(args.rounded) + (row * args.width + col) / GROUP;
      if (args.rounded) stage_quad(group, normed, col / 4 % QUADS, col < args.width);
#endif
    }
  }
}
