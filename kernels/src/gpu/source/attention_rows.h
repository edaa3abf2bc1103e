// The rows of a block of attention: which they are, which keys they see, and where their results go.
//
// A block has up to `block_rows` rows of one span, each a query head of a token, that share a cached head.

struct RowBlock {
  uint kv_head;
  // Query heads for each cached head.
  uint group;
  uint first_token;
  // The block's first row, counted within the span.
  uint first_row;
  uint rows;
};

// The whole warp must call this.
INLINE RowBlock find_rows(CONSTANT Attend& args, uint block, uint lane) {
  RowBlock found;
  found.kv_head = block % args.keys.heads;
  found.group = args.heads / args.keys.heads;
  uint index = block / args.keys.heads;
  uint span_rows = found.group;
  if (args.spans) {
    // Each lane looks at a span, so that 32 streams wait for memory once.
    for (uint own = lane;; own += LANES) {
      DEVICE const Span& span = at<Span>(args.spans)[min_of(own, args.span_count - 1)];
      const uint first_token = span.first_token;
      const uint own_rows = span.tokens * found.group;
      const uint own_blocks = div_ceil(own_rows, args.block_rows);
      const uint through = running_sum(own_blocks, lane);
      const uint owner = popcount_of(lanes_where(through <= index));
      if (owner < LANES) {
        found.first_token = from_lane(first_token, owner);
        span_rows = from_lane(own_rows, owner);
        index -= from_lane(through - own_blocks, owner);
        break;
      }
      index -= from_lane(through, LANES - 1);
    }
  } else {
    found.first_token = index / div_ceil(span_rows, args.block_rows);
    index %= div_ceil(span_rows, args.block_rows);
  }
  found.first_row = index * args.block_rows;
  found.rows = min_of(args.block_rows, span_rows - found.first_row);
  return found;
}

INLINE uint token_of(RowBlock block, uint row) { return block.first_token + (block.first_row + row) / block.group; }
INLINE uint head_of(RowBlock block, uint row) { return block.kv_head * block.group + (block.first_row + row) % block.group; }

INLINE KeyList keys_of(CONSTANT Attend& args, RowBlock block, uint row) {
  KeyList list = keys_up_to(args.step, token_of(block, row), 1);
  if (!args.is_paged) list.pages = 0;
  if (args.selection) {
    const Address chosen = advance<uint>(args.selection, token_of(block, row) * args.selection_stride);
    list.count = *at<uint>(chosen);
    list.positions = advance<uint>(chosen, 1);
  }
  return list;
}

INLINE Address output_of(CONSTANT Attend& args, RowBlock block, uint row) {
  return row_address(args.out, token_of(block, row), head_of(block, row));
}

struct Softmax { float max_score; float total; };

// For each row, `partial` has the `Softmax` of each split, and then the mixed values of each. Both are padded to
// whole quads.
INLINE Address partial_row(CONSTANT Attend& args, uint block, uint row) {
  const uint floats = round_up(2 * args.splits, 4) + args.splits * round_up(args.value_width, 4);
  return advance<float>(args.partial, (block * args.block_rows + row) * floats);
}

INLINE Address partial_values(CONSTANT Attend& args, uint block, uint row, uint split) {
  return advance<float>(partial_row(args, block, row), round_up(2 * args.splits, 4) + split * round_up(args.value_width, 4));
}

INLINE bool has_own_values(CONSTANT Attend& args) { return args.values.start != args.keys.start; }
