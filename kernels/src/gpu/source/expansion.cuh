// Expands cached latents into the keys and values of some heads. For a long chunk of prefill, attention over those
// takes about half the multiplications that the latents take.
//
// A block has 32 of one head's outputs, and one split of the positions. It holds their weights as attention holds its
// queries, so its scores are the outputs.

static_assert(Wide::ROWS == uint(GROUP), "a tile has a group's rows");
static_assert(Wide::KEYS == uint(LANES), "a tile has a key for each lane");

// The keys' matrix is stored transposed, so a group of it is a column of the block's weights.
INLINE void stage_up_weights(const Expand& args, bool is_key, uint head, uint first_output, half* staged, uint stride,
                             ThreadId tid) {
  const Weights& weights = is_key ? args.keys_up : args.values_up;
  const uint groups = args.rank / GROUP;
  KEEP_ROLLED for (uint task = tid.index; task < args.rank; task += THREADS) {
    const Address row = is_key ? head * args.rank + task : head * args.values.width + first_output + task / groups;
    const uint index = is_key ? first_output / GROUP : task % groups;
    float values[GROUP];
    read_weights(values, weights.format, weights.start + row * weights.row_bytes, index,
                 is_key ? args.plain_width : args.rank, args.codebooks);
    half* first = staged + (is_key ? task : task / groups * stride + index * GROUP);
    UNROLL for (uint i = 0; i < GROUP; i++) store_one(first + i * (is_key ? stride : 1), values[i]);
  }
}

INLINE void expand_latents(const Expand& args, ThreadId tid) {
  const KeyList list = keys_up_to(args.step, args.token, 1);
  const uint first_key = tid.block % args.splits * split_length(list.count, args.splits);
  const uint end_key = min_of(list.count, first_key + split_length(list.count, args.splits));
  if (first_key >= end_key) return;
  const uint head_outputs = args.plain_width + args.values.width;
  const uint head = tid.block / args.splits * GROUP / head_outputs;
  const uint output = tid.block / args.splits * GROUP % head_outputs;
  const bool is_key = output < args.plain_width;
  const uint first_output = is_key ? output : output - args.plain_width;
  const Cache& out = is_key ? args.keys : args.values;

  Workspace<Wide> space;
  lay_out(space, args.latents.width, tid);
  const uint buffer_stride = Wide::KEYS * space.stride;
  load_cached<Wide::KEYS>(args.latents, 0, list, first_key, args.latents.width, space.buffers, tid);
  stage_up_weights(args, is_key, args.first_head + head, first_output, space.buffers + buffer_stride, space.stride, tid);
  barrier();
  Queries<Wide> weights;
  take_queries(weights, space.buffers + buffer_stride, GROUP, args.rank, space.stride, tid);

  KEEP_ROLLED for (uint first = first_key; first < end_key; first += Wide::KEYS) {
    const uint turn = (first - first_key) / Wide::KEYS % 2;
    half* buffer = space.buffers + turn * buffer_stride;
    half* other_buffer = space.buffers + (1 - turn) * buffer_stride;
    finish_copies();
    barrier();
    if (first + Wide::KEYS < end_key) {
      load_cached<Wide::KEYS>(args.latents, 0, list, first + Wide::KEYS, args.latents.width, other_buffer, tid);
    }
    multiply_keys(space, weights, buffer, GROUP, args.rank, tid);
    barrier();
    // A lane has a position, and a warp four of the outputs.
    const Address row = out.start + (Address(first + tid.lane) * out.heads + head) * out.row_bytes;
    uint halves[4];
    UNROLL for (uint i = 0; i < 4; i++) halves[i] = to_half(score_at(space, 4 * tid.warp + i, tid.lane));
    if (first + tid.lane < end_key) {
      at<uint2>(row)[first_output / 4 + tid.warp] = make_uint2(halves[0] | halves[1] << 16, halves[2] | halves[3] << 16);
      // Every head's key ends with the rotated part of the latent.
      for (uint col = 8 * tid.warp; output == 0 && args.rank + col < args.latents.width; col += 8 * WARPS) {
        const half* rotated = buffer + tid.lane * space.stride + args.rank + col;
        *at<uint4>(advance<half>(row, args.plain_width + col)) = *reinterpret_cast<const uint4*>(rotated);
      }
    }
  }
}

KERNEL(expand_keys, Expand, expand_latents, 1)
