// Brings a block's queries into shared memory, scaled. A warp asks for all of its rows before it uses any.

// The second part of a query has at most a quad for each lane.
template <class Shape>
INLINE void stage_queries(CONSTANT Attend& args, RowBlock block, THREAD const Workspace<Shape>& space,
                          SHARED typename Shape::T* staged, ThreadId tid) {
  enum { WARP_ROWS = Shape::ROWS / WARPS, FRONT_QUADS = Shape::KEY_WIDTH / 4 / LANES };
  const uint back_width = args.keys.width - args.front_width;
  const uint strip_rows = round_up(block.rows, MATRIX_ROWS);
  float4 quads[WARP_ROWS][FRONT_QUADS + 1];
  UNROLL for (uint i = 0; i < WARP_ROWS; i++) {
    // A row past the last loads nothing, and so has zeros.
    const uint row = i * WARPS + tid.warp;
    const uint token = token_of(block, row);
    const uint head = head_of(block, row);
    UNROLL for (uint quad = 0; quad < FRONT_QUADS; quad++) {
      const uint col = 4 * (quad * LANES + tid.lane);
      quads[i][quad] = load_quad(row_address(args.front, token, head), col, row < block.rows ? args.front_width : 0);
    }
    quads[i][FRONT_QUADS] = load_quad(row_address(args.back, token, head), 4 * tid.lane, row < block.rows ? back_width : 0);
  }
  UNROLL for (uint i = 0; i < WARP_ROWS; i++) {
    const uint row = i * WARPS + tid.warp;
    if (row >= strip_rows) continue;
    SHARED typename Shape::T* query = staged + row * space.stride;
    UNROLL for (uint j = 0; j < 4 * (FRONT_QUADS + 1); j++) {
      const bool is_front = j < 4 * FRONT_QUADS;
      const uint col = (is_front ? j / 4 * 4 * LANES : args.front_width) + 4 * tid.lane + j % 4;
      if (col < (is_front ? args.front_width : args.keys.width)) {
        store_one(query + col, value_of(quads[i][j / 4], j % 4) * args.scale);
      }
    }
    if (args.keys.width + tid.lane < space.width) store_one(query + args.keys.width + tid.lane, 0);
  }
}
