// Chooses each token's experts, and groups the pairs by expert.

enum { MAX_EXPERTS = 512 };

// One warp does a token. Lane i gets its i-th expert, which is a valid one whatever the logits are.
INLINE Choice choose_experts(CONSTANT Route& route, uint token, uint lane) {
  DEVICE const float* logits = at<float>(route.logits) + token * route.count;
  float max_logit = LOWEST;
  float total = 0;
  if (route.is_softmax) {
    for (uint expert = lane; expert < route.count; expert += LANES) max_logit = larger(max_logit, logits[expert]);
    max_logit = lanes_max(max_logit, LANES);
    for (uint expert = lane; expert < route.count; expert += LANES) total += exponential(logits[expert] - max_logit);
    total = lanes_sum(total, LANES);
  }
#define SCORE(expert) (route.is_softmax ? exponential(logits[expert] - max_logit) * inverse(total) : sigmoid(logits[expert]))

  // Zero marks what is absent or taken.
  uint ranks[MAX_EXPERTS / LANES];
  UNROLL for (uint i = 0; i < MAX_EXPERTS / LANES; i++) {
    const uint expert = i * LANES + lane;
    ranks[i] = 0;
    if (expert < route.count) ranks[i] = max_of(ordered(SCORE(expert) + at<float>(route.bias)[expert]), 1);
  }
  Choice choice = {0, 0};
  for (uint round = 0; round < route.top_k; round++) {
    uint rank = 0;
    uint expert = 0;
    UNROLL for (uint i = 0; i < MAX_EXPERTS / LANES; i++) {
      if (ranks[i] > rank) expert = i * LANES + lane;
      rank = max_of(rank, ranks[i]);
    }
    const bool is_best = rank == warp_highest(rank);
    expert = ~warp_highest(is_best ? ~expert : 0);
    UNROLL for (uint i = 0; i < MAX_EXPERTS / LANES; i++) {
      if (expert == i * LANES + lane) ranks[i] = 0;
    }
    if (lane == round) choice.expert = expert;
  }
  const float score = lane < route.top_k ? SCORE(choice.expert) : 0;
  const float sum = lanes_sum(score, LANES) + 1e-20f;
  choice.weight = route.scale * score * (route.normalizes ? inverse(sum) : 1);
  return choice;
}

INLINE void store_choice(CONSTANT Route& route, uint token, uint lane, Choice choice) {
  if (lane >= route.top_k) return;
  at<uint>(route.experts)[token * route.top_k + lane] = choice.expert;
  at<float>(route.weights)[token * route.top_k + lane] = choice.weight;
}

INLINE void route_tokens(CONSTANT Route& route, ThreadId tid) {
  const uint token = tid.block * WARPS + tid.warp;
  if (token < route.tokens) store_choice(route, token, tid.lane, choose_experts(route, token, tid.lane));
}

// One warp turns the counts into each expert's first place among the pairs, and cuts its pairs into tiles.
INLINE void cut_tiles(CONSTANT Grouping& args, SHARED Counter* counts, uint lane) {
  DEVICE ExpertTile* tiles = at<ExpertTile>(advance<uint>(args.groups, args.pairs));
  uint pairs_before = 0;
  uint tiles_before = 0;
  for (uint expert = lane; expert < round_up(args.count, LANES); expert += LANES) {
    const uint count = expert < args.count ? counter_value(counts + expert) : 0;
    const uint own_tiles = div_ceil(count, args.tile);
    const uint pairs_end = pairs_before + running_sum(count, lane);
    const uint tiles_end = tiles_before + running_sum(own_tiles, lane);
    if (expert < args.count) set_counter(counts + expert, pairs_end - count);
    for (uint i = 0; i < own_tiles; i++) {
      DEVICE ExpertTile& tile = tiles[tiles_end - own_tiles + i];
      tile.expert = expert;
      tile.first = pairs_end - count + i * args.tile;
      tile.count = min_of(args.tile, count - i * args.tile);
    }
    pairs_before = from_lane(pairs_end, LANES - 1);
    tiles_before = from_lane(tiles_end, LANES - 1);
  }
  for (uint unused = tiles_before + lane; unused < args.max_tiles; unused += LANES) {
    tiles[unused].expert = args.count;
    tiles[unused].first = 0;
    tiles[unused].count = 0;
  }
}

// One block sorts the pairs by expert. The order within an expert is left to chance, which changes no result.
INLINE void group_pairs(CONSTANT Grouping& args, ThreadId tid) {
  SHARED Counter* counts = shared_at<Counter>(tid, 0);
  DEVICE const uint* experts = at<uint>(args.experts);
  for (uint expert = tid.index; expert < args.count; expert += THREADS) set_counter(counts + expert, 0);
  barrier();
  for (uint pair = tid.index; pair < args.pairs; pair += THREADS) count_up(counts + experts[pair]);
  barrier();
  if (tid.warp == 0) cut_tiles(args, counts, tid.lane);
  barrier();
  for (uint pair = tid.index; pair < args.pairs; pair += THREADS) {
    at<uint>(args.groups)[count_up(counts + experts[pair])] = pair;
  }
}
