// The indexer: the pooling of its keys, and a token's score of each, which is the sum over its heads of
// `weight * relu(query . key)`.

// A block does one split of one token's keys, `ROWS` heads at a time.
template <class Shape> INLINE void score_keys(CONSTANT Index& args, ThreadId tid) {
  enum { ROWS = Shape::ROWS, KEYS = Shape::KEYS };
  const uint token = args.first_token + tid.block / args.splits;
  const KeyList list = keys_up_to(args.step, token, args.pool);
  const uint first_key = tid.block % args.splits * split_length(list.count, args.splits);
  const uint end_key = min_of(list.count, first_key + split_length(list.count, args.splits));
  if (first_key >= end_key) return;

  Workspace<Shape> space;
  lay_out(space, args.keys.width, tid);
  // The queries have the second buffer.
  SHARED typename Shape::T* staged = space.buffers + KEYS * space.stride;
  DEVICE const float* weights = at<float>(row_address(args.weights, token, 0));
  DEVICE float* scores = at<float>(args.scores) + tid.block / args.splits * args.stride;
  // A team of threads sums the heads of one key.
  const uint team = THREADS / KEYS;
  const uint key = tid.index / team;
  for (uint first_head = 0; first_head < args.heads; first_head += ROWS) {
    const uint heads = min_of(ROWS, args.heads - first_head);
    for (uint head = tid.warp; head < round_up(heads, MATRIX_ROWS); head += WARPS) {
      DEVICE const float* query = at<float>(row_address(args.queries, token, first_head + head));
      for (uint col = tid.lane; col < space.width; col += LANES) {
        store_one(staged + head * space.stride + col, head < heads && col < args.keys.width ? query[col] : 0);
      }
    }
    barrier();
    Queries<Shape> queries;
    take_queries(queries, staged, heads, space.width, space.stride, tid);
    KEEP_ROLLED for (uint first = first_key; first < end_key; first += KEYS) {
      load_cached<KEYS>(args.keys, 0, list, first, args.keys.width, space.buffers, tid);
      finish_copies();
      barrier();
      multiply_keys(space, queries, space.buffers, heads, space.width, tid);
      barrier();
      float sum = 0;
      for (uint head = tid.index % team; head < heads; head += team) {
        sum += weights[first_head + head] * larger(score_at(space, head, key), 0);
      }
      sum = lanes_sum(sum, team);
      if (tid.index % team != 0 || first + key >= end_key) continue;
      scores[first + key] = first_head == 0 ? sum : scores[first + key] + sum;
    }
  }
}

// One value of a cache of one head.
INLINE float cached_value(CONSTANT Cache& cache, Address slot, uint col) {
  const Address row = cache.start + slot * cache.row_bytes;
  if (cache.format == ROWS_F32) return at<float>(row)[col];
  if (cache.format == ROWS_F16) return half_value(at<ushort>(row)[col]);
  return at<float>(row + q8_scales_offset(cache))[col / GROUP] * signed_bytes(at<uchar>(row)[col]).x;
}

// A thread does one channel of a token: its pool's key if it completes one, and otherwise its own.
INLINE void pool_channel(CONSTANT Pools& args, ThreadId tid) {
  const uint task = tid.block * THREADS + tid.index;
  const uint token = task / args.keys.width;
  const uint col = task % args.keys.width;
  if (token >= args.tokens) return;
  const KeyList list = keys_up_to(args.step, token, 1);
  if (list.count % args.size != 0) {
    at<float>(args.out)[task] = at<float>(row_address(args.own_keys, token, 0))[col];
    return;
  }
  // An online softmax.
  float max_logit = LOWEST;
  float total = 0;
  float sum = 0;
  for (uint member = 0; member < args.size; member++) {
    const Address slot = slot_of(list, list.count - args.size + member);
    const float logit = cached_value(args.gates, slot, col) + at<float>(args.bias)[member * args.keys.width + col];
    const float new_max = larger(max_logit, logit);
    const float keep = member == 0 ? 0 : exponential(max_logit - new_max);
    const float share = exponential(logit - new_max);
    total = total * keep + share;
    sum = sum * keep + share * cached_value(args.keys, slot, col);
    max_logit = new_max;
  }
  at<float>(args.out)[task] = sum * inverse(total);
}

KERNEL(index_scores, Index, score_keys<Wide>, 2)
KERNEL(index_scores_exact, Index, score_keys<Exact>, 1)
KERNEL(pool_keys, Pools, pool_channel, 2)
