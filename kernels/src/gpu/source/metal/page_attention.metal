// Attention that multiplies a page of keys at a time, straight from a cache in half.
//
// It is compiled for the `PAGE_KEY_WIDTH` and `PAGE_VALUE_WIDTH` of a model, both multiples of eight, so that no branch
// comes between its loads. A warp scores one slice of the width, for all rows and some of the keys.

#include "platform.h"
#include "../formats.h"
#include "../scores.h"
#include "../attention_rows.h"
#include "../queries.h"
#include "../softmax.h"

// GLM-4.7-Flash's, for a compiler that is run by hand.
#ifndef PAGE_KEY_WIDTH
#define PAGE_KEY_WIDTH 576
#define PAGE_VALUE_WIDTH 512
#endif

// `gpu/ops/attention_tile.rs` has the same shape. The slices keep a warp's part of the queries within 40 registers.
enum : uint {
  KEY_SLICES = PAGE_KEY_WIDTH > 256 ? 4 : PAGE_KEY_WIDTH > 128 ? 2 : 1,
  SLICE_MATRICES = (PAGE_KEY_WIDTH / 8 + KEY_SLICES - 1) / KEY_SLICES,
  WARP_KEYS = KEY_SLICES * PAGE_TOKENS / WARPS,
  PADDED_KEY_WIDTH = (PAGE_KEY_WIDTH + 127) / 128 * 128,
  PADDED_VALUE_WIDTH = (PAGE_VALUE_WIDTH + 63) / 64 * 64,
};
typedef TileShape<half, 16, PAGE_TOKENS, KEY_SLICES, PADDED_KEY_WIDTH, PADDED_VALUE_WIDTH> Page;
static_assert(Page::KEY_WIDTH + 8 <= 2 * KEY_SLICES * Page::SCORE_STRIDE + Page::SHARE_STRIDE, "The queries must fit");

// Each matrix is [column, row].
struct SliceOfQueries { Right<half> of[Page::STRIPS][SLICE_MATRICES]; };

INLINE DEVICE const half* first_row_of_page(CONSTANT Cache& cache, uint head, uint page) {
  return at<half>(cache.start + (Address(page) * PAGE_TOKENS * cache.heads + head) * cache.row_bytes);
}

// Copies the list's last rows, which are fewer than eight, and zeros after them. A slot that was never written may hold
// a NaN, and no share is small enough to hide that.
template <uint WIDTH>
INLINE void copy_last(CONSTANT Cache& cache, uint head, KeyList list, SHARED half* to, ThreadId tid) {
  const uint key = list.count / 8 * 8 + tid.warp;
  const Address slot = slot_of(list, min_of(key, list.count - 1));
  const Address row = cache.start + (slot * cache.heads + head) * cache.row_bytes;
  KEEP_ROLLED for (uint i = tid.lane; i < WIDTH / 8; i += LANES) {
    const uint4 values = at<uint4>(row)[i];
    reinterpret_cast<SHARED uint4*>(to + tid.warp * WIDTH)[i] = key < list.count ? values : make_uint4(0, 0, 0, 0);
  }
}

// `rows` is in the cache or in shared memory.
template <class Pointer> INLINE Left<half> load_matrix(Pointer rows, uint stride) {
  Left<half> matrix;
  metal::simdgroup_load(matrix, rows, stride);
  return matrix;
}

INLINE uint slice_col(uint i, ThreadId tid) { return (tid.warp % KEY_SLICES * SLICE_MATRICES + i) * 8; }

// Whether a column exists. This is known when it is compiled, unless the warps share the width unevenly.
template <uint WIDTH, uint WARP_COUNT> INLINE bool is_within(uint col) {
  return WIDTH % (8 * WARP_COUNT) == 0 || col < WIDTH;
}

template <uint STRIPS>
INLINE void take_slice(THREAD SliceOfQueries& queries, SHARED const half* staged, uint stride, ThreadId tid) {
  UNROLL for (uint strip = 0; strip < STRIPS; strip++) {
    UNROLL for (uint i = 0; i < SLICE_MATRICES; i++) {
      // A matrix that is not needed repeats the first, so that it has a value.
      const uint col = is_within<PAGE_KEY_WIDTH, KEY_SLICES>(slice_col(i, tid)) ? slice_col(i, tid) : 0;
      queries.of[strip][i] = load_transposed(staged + strip * MATRIX_ROWS * stride + col, stride, tid.lane);
    }
  }
}

template <uint STRIPS, class Pointer>
INLINE void score_eight_keys(THREAD const SliceOfQueries& queries, Pointer keys, uint stride, SHARED float* scores,
                             ThreadId tid) {
  keys += slice_col(0, tid);
  Sum sums[STRIPS];
  UNROLL for (uint strip = 0; strip < STRIPS; strip++) sums[strip] = zero_sum();
  UNROLL for (uint i = 0; i < SLICE_MATRICES; i++) {
    if (!is_within<PAGE_KEY_WIDTH, KEY_SLICES>(slice_col(i, tid))) continue;
    const Left<half> matrix = load_matrix(keys + 8 * i, stride);
    UNROLL for (uint strip = 0; strip < STRIPS; strip++) multiply(sums[strip], matrix, queries.of[strip][i]);
  }
  UNROLL for (uint strip = 0; strip < STRIPS; strip++) {
    store_transposed(sums[strip], scores + strip * MATRIX_ROWS * Page::SCORE_STRIDE, Page::SCORE_STRIDE);
  }
}

template <uint STRIPS, class Pointer>
INLINE void mix_eight_values(THREAD Outputs<Page>& outputs, Pointer values, uint stride, SHARED const half* shares,
                             ThreadId tid) {
  values += first_value_of<Page>(0, tid);
  Left<half> weights[STRIPS];
  UNROLL for (uint strip = 0; strip < STRIPS; strip++) {
    weights[strip] = load_left(shares + strip * MATRIX_ROWS * Page::SHARE_STRIDE, Page::SHARE_STRIDE, tid.lane);
  }
  UNROLL for (uint column = 0; column < Page::VALUE_COLUMNS; column++) {
    if (!is_within<PAGE_VALUE_WIDTH, WARPS>(first_value_of<Page>(column, tid))) continue;
    const Right<half> matrix = load_matrix(values + 8 * column, stride);
    UNROLL for (uint strip = 0; strip < STRIPS; strip++) multiply(outputs.of[strip][column], weights[strip], matrix);
  }
}

// Takes the block's rows, which fill `STRIPS` strips, through the keys of its split.
template <uint STRIPS> INLINE void attend_with(CONSTANT Attend& args, RowBlock block, ThreadId tid) {
  enum { TEAM = THREADS / Page::ROWS };
  const KeyList list = keys_of(args, block, block.rows - 1);
  const uint own_keys = tid.index / TEAM < block.rows ? keys_of(args, block, tid.index / TEAM).count : 0;
  const uint first_key = tid.block % args.splits * split_length(list.count, args.splits);
  const uint end_key = min_of(list.count, first_key + split_length(list.count, args.splits));
  if (first_key >= end_key) return;

  Workspace<Page> space;
  lay_out(space, PAGE_KEY_WIDTH, tid);
  const uint whole_end = end_key / 8 * 8;
  SHARED half* last_keys = space.buffers;
  SHARED half* last_values = has_own_values(args) ? last_keys + 8 * PAGE_KEY_WIDTH : last_keys;
  if (whole_end < end_key) {
    copy_last<PAGE_KEY_WIDTH>(args.keys, block.kv_head, list, last_keys, tid);
    if (has_own_values(args)) copy_last<PAGE_VALUE_WIDTH>(args.values, block.kv_head, list, last_values, tid);
  }
  // The queries pass through the memory of the scores and the shares.
  stage_queries(args, block, space, shared_at<half>(tid, 0), tid);
  barrier();
  SliceOfQueries queries;
  take_slice<STRIPS>(queries, shared_at<half>(tid, 0), space.stride, tid);
  barrier();

  SHARED float* scores = space.scores + tid.warp % KEY_SLICES * Page::ROWS * Page::SCORE_STRIDE;
  const uint first_warp_key = tid.warp / KEY_SLICES * WARP_KEYS;
  Softmax softmax = {LOWEST, 0};
  Outputs<Page> outputs;
  clear_outputs(outputs);
  KEEP_ROLLED for (uint first = first_key; first < end_key; first += PAGE_TOKENS) {
    const uint page = at<uint>(list.pages)[first / PAGE_TOKENS];
    const uint whole = min_of(PAGE_TOKENS, whole_end - first);
    const uint count = min_of(PAGE_TOKENS, end_key - first);

    DEVICE const half* keys = first_row_of_page(args.keys, block.kv_head, page);
    const uint key_stride = args.keys.heads * PAGE_KEY_WIDTH;
    KEEP_ROLLED for (uint key = first_warp_key; key < min_of(whole, first_warp_key + WARP_KEYS); key += 8) {
      score_eight_keys<STRIPS>(queries, keys + key * key_stride, key_stride, scores + key, tid);
    }
    if (whole < count && whole / WARP_KEYS == tid.warp / KEY_SLICES) {
      score_eight_keys<STRIPS>(queries, last_keys, PAGE_KEY_WIDTH, scores + whole, tid);
    }
    barrier();
    update_softmax(space, softmax, min_of(count, max_of(own_keys, first) - first), first + count == end_key, tid);
    barrier();

    rescale_outputs(outputs, space, STRIPS * MATRIX_ROWS, tid);
    DEVICE const half* values = first_row_of_page(args.values, block.kv_head, page);
    const uint value_stride = args.values.heads * args.values.width;
    KEEP_ROLLED for (uint key = 0; key < whole; key += 8) {
      mix_eight_values<STRIPS>(outputs, values + key * value_stride, value_stride, space.shares + key, tid);
    }
    const uint last_stride = has_own_values(args) ? PAGE_VALUE_WIDTH : PAGE_KEY_WIDTH;
    if (whole < count) mix_eight_values<STRIPS>(outputs, last_values, last_stride, space.shares + whole, tid);
  }
  write_outputs(args, outputs, block, tid);
  write_softmax<Page>(args, softmax, block, tid);
}

INLINE void attend_by_page(CONSTANT Attend& args, ThreadId tid) {
  // Blocks that read the same keys start together, so that the GPU's cache serves all but the first.
  tid.block = tid.block % args.row_blocks * args.splits + tid.block / args.row_blocks;
  const RowBlock block = find_rows(args, tid.block / args.splits, tid.lane);
  if (block.rows > MATRIX_ROWS) attend_with<2>(args, block, tid);
  else attend_with<1>(args, block, tid);
}

KERNEL(attend_pages, Attend, attend_by_page, 1)
