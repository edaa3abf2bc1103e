// The kernels' arguments, as `gpu/args.rs` has them. An address of zero stands for none.
//
// Safety: a kernel reads and writes only what its arguments describe, and the code that launches it checks
// those against the buffers. The emulator checks bounds, races and unwritten memory in every test.

// f32 `[tokens, heads, _]`, with strides in values.
struct Rows { Address start; uint token_stride; uint head_stride; };

// Matrices one after another, in a `Format`.
struct Weights { Address start; uint format; uint row_bytes; };

// `[slots, heads, width]`; `gpu/storage/kv.rs` has the formats.
enum RowFormat { ROWS_F32, ROWS_F16, ROWS_Q8 };
struct Cache { Address start; uint format; uint row_bytes; uint heads; uint width; };

// A step starts with a `Token` for each token. `pages` is where its page table is, in words from that start.
// `in_span` counts the tokens before it in its span. `from` is the slot of recurrent state that its span starts from,
// and `save` the one that takes the state after it.
enum { PAGE_TOKENS = 64, NO_SLOT = 0x7fffffff };
// `position` is the last that it attends to. RoPE goes by `time`, `row` and `column`.
struct Token { uint position, slot, pages, in_span, from, save, time, row, column; };
struct Span { uint first_token; uint tokens; };

enum { MAX_CHOSEN = 16 };
struct Choice { uint expert; float weight; };
struct Route {
  Address logits;   // [tokens, count]
  Address bias;     // [count]
  Address experts;  // [tokens, top_k], the choice. An index into it is a *pair*.
  Address weights;  // [tokens, top_k]
  uint tokens, count, top_k, is_softmax, normalizes;
  float scale;
};

// The groups are the pairs in the order of their experts, and then an `ExpertTile` for each tile of them.
struct ExpertTile { uint expert; uint first; uint count; };
struct Grouping { Address experts; Address groups; uint pairs, count, tile, max_tiles; };

// DENSE:       x is [tokens, heads, cols], and out [tokens, heads, rows], with a matrix for each head.
// ROUTED_UP:   x is [tokens, cols], and out [pairs, rows].
// ROUTED_DOWN: x is [pairs, cols]. Tiles give [pairs, rows], and the mat-vec their weighted sums, [tokens, rows].
enum MatmulMode { DENSE, ROUTED_UP, ROUTED_DOWN };
// Whether x is rounded to eight bits, may be rounded to ten, or is kept whole.
enum Precision { INTEGER, FLOAT, EXACT };
enum { GATE, MAIN };

struct Matmul {
  Weights weights[2];  // With a GATE, the result is silu(GATE x) * (MAIN x).
  Rows x;
  Rows update;  // With a norm, the mat-vec adds this to x first.
  Route route;
  Address norm;     // [cols]: the weight of an RMS norm of x, for a mat-vec whose window holds a whole row.
  Address bias;     // [rows]
  Address addend;   // Shaped like out, for the mat-vec.
  Address out;
  Address groups;   // For routed tiles.
  Address rounded;  // For integer tiles: x, as `Round` writes it.
  Address partial, arrivals;  // For tiles whose columns are split. See `column_splits.cuh`.
  Address codebooks;
  uint mode, precision, tokens, heads, rows, cols;
  uint lanes, pass_rows, block_rows;  // See `matvec.h`.
  uint window;  // The groups that a mat-vec stages at once, or that one split of a tile has.
  uint splits;
  uint first_expert, experts;  // The experts that the weights hold. Tiles of the others are left alone.
  float eps;
  float limit;  // Caps GATE x, and MAIN x on both sides. Without a GATE, the largest float.
  uint unused;
};

// Rounds x to eight bits. `out` has an `IntegerInputs` for each group of each row.
struct Round { Rows x; Address out; uint rows, heads, width, unused; };

struct Norm {
  Rows x, update;
  Address weight, bias;
  Address sum, out;  // [rows, width]: x plus update, and its norm.
  Address rounded;   // The norm again, as `Round` writes it.
  uint rows, heads, width, threads_per_row, is_centred;
  float eps;
};

// A row of `out` is one of `plain`, and then one of `x` with its first `pairs` pairs rotated.
struct Rotate {
  Rows plain, x;
  Cache out;
  Address frequencies, axes, step;
  uint rows, plain_width, pairs, is_interleaved, is_paged;
  float magnitude;
};

// Sums the experts' results, from [tokens, top_k, width] to [tokens, width].
struct WeightedSum { Address x, weights, addend, out; uint top_k, width; };

// Strides and lengths are in bytes, and even.
struct Gather { Address from, indexes, to; uint from_stride, to_stride, rows, row_bytes; };

// Each value of x times the sigmoid or the SiLU of its own gate, or of its row's.
enum { BY_SIGMOID, BY_SILU, BY_GELU, BY_GELU_TANH };
struct Gate { Rows x, gate; Address out; uint tokens, heads, width, is_per_value, activation; float limit; };

struct Attend {
  Rows front, back;  // The two parts of the queries.
  Rows out;
  Cache keys, values;
  Address step;
  Address spans;      // Without spans, each token is a span.
  Address selection;  // [tokens, selection_stride]: a count, and the positions that the token sees.
  Address partial;    // [blocks, block_rows, splits, _]; see `attention_rows.h`.
  uint heads, front_width, selection_stride, splits, value_width, block_rows, span_count;
  uint is_paged;      // Otherwise a key's slot is its position.
  uint buffers;       // The tiles of keys that shared memory holds: one or two.
  uint merge_teams;
  float scale;
  uint row_blocks;    // The blocks that each split has.
};

// Writes the keys and values of some heads, in f16, for each position up to that of the step's `token`.
struct Expand {
  Weights keys_up;    // [heads, rank, plain_width]
  Weights values_up;  // [heads, values.width, rank]
  Cache latents, keys, values;
  Address step, codebooks;
  uint token, first_head, rank, plain_width, splits, unused;
};

struct Index {
  Rows queries, weights;
  Cache keys;
  Address step;
  Address scores;  // [tokens from first_token on, stride]
  uint first_token, heads, splits, stride;
  uint pool, unused;  // The last of each `pool` keys is scored.
};

// One round of `select.h`. With a step, a row ends at its token's position. With temperatures it is a row of logits.
struct Select {
  Address values, indexes;  // [rows, stride]. In the first round, a value's index is its place.
  Address step, temperatures;
  Address masses;  // [rows, mass_stride]: a `Mass` for each part of each round but the last.
  // The next round's values and indexes. After the last round, `out` has for each row a count and the indexes; for
  // logits, then their values and the others' softmax mass.
  Address out, out_indexes;
  uint first_token, length, stride, top_k, out_stride;
  uint pool;  // A value stands for `pool` indexes. Those after the last whole pool are always kept.
  uint earlier_rounds, parts, first_mass, mass_stride;
};

struct Pools {
  Rows own_keys;
  Cache keys, gates;
  Address bias;  // [size, width]
  Address step;
  Address out;   // [tokens, width]
  uint tokens, size;
};

enum Part { QUERY_PART, KEY_PART, VALUE_PART };
struct Delta {
  Rows parts[3], decay, beta;  // [tokens, _]
  Address convolution;         // [taps, channels]
  Address rates, bias;
  Address step, spans;
  Address states, slot_bytes;
  Address records;  // See `delta.h`.
  Address out;      // [tokens, value_heads, value_width]
  uint tokens, key_heads, value_heads, key_width, value_width, taps, is_tiled, is_per_channel;
  float lower_bound, unit_eps;
};

struct Shares {
  Rows x;            // [tokens, width]: all streams.
  Address products;  // [tokens, shares]
  Address base, scale;
  Address out;       // [tokens, shares]
  uint tokens, width, streams, rounds;
  float eps, norm_eps;
};

// A token's shares are [rows, sums], where the rows are its update, if any, and then its streams.
struct Mix { Rows x, update, shares; Address out; uint tokens, streams, sums, width; };
