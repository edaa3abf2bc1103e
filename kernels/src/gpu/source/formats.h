// Reads weights in the layouts of their files, a *group* of 32 columns at a time.

// The weight formats, in the order of `format/mod.rs`.
enum Format {
  F32, F16, BF16, FP8, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
  IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0,
  ANY_FORMAT,
};

// A format as a type, to choose code by when it is compiled.
template <uint FORMAT> struct Known {};

// Each table's offset in bytes, as `gpu/queue/codebooks.rs` joins them.
enum Codebook {
  IQ4_VALUES = 0,
  FP4_DOUBLED = IQ4_VALUES + 16,
  IQ1_PLUS_ONE = FP4_DOUBLED + 16,
  IQ2_XXS_RUNS = IQ1_PLUS_ONE + 2048 * 8,
  IQ2_XS_RUNS = IQ2_XXS_RUNS + 256 * 8,
  IQ2_S_RUNS = IQ2_XS_RUNS + 512 * 8,
  IQ3_XXS_QUADS = IQ2_S_RUNS + 1024 * 8,
  IQ3_S_QUADS = IQ3_XXS_QUADS + 256 * 4,
};

enum { GROUP = 32, QUADS = 8, LOW_NIBBLES = 0x0f0f0f0f, LOW_BITS = 0x01010101 };

// A weight is `scale * code + offset`. Codes are signed bytes, and each half of the group has its own scale and offset.
struct Group {
  uint codes[QUADS];
  float scales[2];
  float offsets[2];
};

INLINE float weight_of(THREAD const Group& group, uint col) {
  return fused(value_of(signed_bytes(group.codes[col / 4]), col % 4), group.scales[col / 16], group.offsets[col / 16]);
}

INLINE bool is_quantized(uint format) { return format > FP8; }
INLINE bool has_unlike_halves(uint format) {
  return format == Q2_K || format == Q3_K || format == Q6_K || format == IQ1_M || format == IQ2_XS || format == IQ2_S;
}

INLINE uint load_byte(Address from) { return *at<uchar>(from); }
INLINE uint load_short(Address from) { return *at<ushort>(from); }
INLINE float load_half(Address from) { return half_value(load_short(from)); }

// Loads words from any address, eight bytes at a time. It reads only the aligned pairs of words that hold some of
// the bytes, and uses none before it has asked for all. A `shift` below eight moves all the bits down at no cost.
template <uint COUNT> INLINE void load_any_words(Address from, THREAD uint* words, uint shift = 0) {
  enum { PAIRS = (COUNT + 1) / 2 + 1, WORDS = 2 * PAIRS };
  const uint skipped = uint(from) & 7;
  uint loaded[WORDS];
  Address pairs[PAIRS];
  UNROLL for (uint i = 0; i + 1 < PAIRS; i++) pairs[i] = at<Address>(from - skipped)[i];
  // The pair with the last byte, which may be the one before again.
  pairs[PAIRS - 1] = *at<Address>((from + 4 * COUNT - 1) & ~Address(7));
  UNROLL for (uint i = 0; i < WORDS; i++) loaded[i] = uint(pairs[i / 2] >> 32 * (i % 2));
  UNROLL for (uint i = 0; i <= COUNT; i++) loaded[i] = skipped < 4 ? loaded[i] : loaded[i + 1];
  UNROLL for (uint i = 0; i < COUNT; i++) words[i] = funnel_shift(loaded[i], loaded[i + 1], 8 * (skipped & 3) + shift);
}

// The same from an even address. The top `shift` bits of each word are undefined.
template <uint COUNT> INLINE void load_words(Address from, THREAD uint* words, uint shift = 0) {
#ifdef HAS_PACKED_LOADS
  UNROLL for (uint i = 0; i < COUNT; i++) words[i] = load_packed_word(from, i) >> shift;
#else
  load_any_words<COUNT>(from, words, shift);
#endif
}

// Loads words from an address that is a multiple of 16 bytes.
template <uint COUNT> INLINE void load_vectors(Address from, THREAD uint* words) {
  UNROLL for (uint i = 0; i < COUNT; i += 4) {
    const uint4 vector = at<uint4>(from)[i / 4];
    words[i] = vector.x;
    words[i + 1] = vector.y;
    words[i + 2] = vector.z;
    words[i + 3] = vector.w;
  }
}

INLINE void set_half(THREAD Group& group, uint part, float scale, float offset) {
  group.scales[part] = scale;
  group.offsets[part] = offset;
}

INLINE void set_scale(THREAD Group& group, float scale, float offset) {
  set_half(group, 0, scale, offset);
  set_half(group, 1, scale, offset);
}

// Sixteen bytes, whose low nibbles are the first half of the group and whose high ones the second.
template <bool IS_EVEN = true> INLINE void read_nibbles(THREAD Group& group, Address from) {
  uint words[4];
  if (IS_EVEN) load_words<4>(from, words);
  else load_any_words<4>(from, words);
  UNROLL for (uint quad = 0; quad < QUADS; quad++) group.codes[quad] = words[quad % 4] >> 4 * (quad / 4) & LOW_NIBBLES;
}

// Bit i of a nibble becomes the lowest of byte i.
INLINE uint spread_bits(uint nibble) { return (nibble & 15) * 0x00204081 & LOW_BITS; }

// A word with each column's fifth bit, and then nibbles.
INLINE void read_five_bits(THREAD Group& group, Address from) {
  uint fifth;
  load_words<1>(from, &fifth);
  read_nibbles(group, from + 4);
  UNROLL for (uint quad = 0; quad < QUADS; quad++) group.codes[quad] |= spread_bits(fifth >> 4 * quad) << 4;
}

template <bool IS_EVEN = true> INLINE void read_looked_up(THREAD Group& group, Address from, Address table) {
  read_nibbles<IS_EVEN>(group, from);
  const uint4 values = *at<uint4>(table);
  UNROLL for (uint quad = 0; quad < QUADS; quad++) group.codes[quad] = look_up(values, group.codes[quad]);
}

// The 32 bytes at `from` hold `BITS` bits of each column, from bit `shift` on. They go to the codes' bit `target_bit`.
template <uint BITS, bool IS_ALIGNED> INLINE void read_bits(THREAD Group& group, Address from, uint shift, uint target_bit) {
  uint words[QUADS];
  if (IS_ALIGNED) load_vectors<QUADS>(from, words);
  else load_words<QUADS>(from, words, shift);
  UNROLL for (uint quad = 0; quad < QUADS; quad++) {
    const uint bits = (words[quad] >> (IS_ALIGNED ? shift : 0) & ((1u << BITS) - 1) * LOW_BITS) << target_bit;
    group.codes[quad] = target_bit == 0 ? bits : group.codes[quad] + bits;
  }
}

// Q4_K's and Q5_K's first 16 bytes: two factors, and a six-bit scale and minimum for each group.
INLINE void read_six_bit_scales(THREAD Group& group, Address block, uint index) {
  const uint4 head = *at<uint4>(block);
  const uint shift = 8 * (index % 4);
  const uint scale = index < 4 ? head.y >> shift & 63 : (head.w >> shift & 15) | (head.y >> shift >> 2 & 48);
  const uint minimum = index < 4 ? head.z >> shift & 63 : (head.w >> shift >> 4 & 15) | (head.z >> shift >> 2 & 48);
  set_scale(group, half_value(head.x) * float(scale), -half_value(head.x >> 16) * float(minimum));
}

// Reads the formats whose block is one group.
template <uint FORMAT> INLINE void read_group(Known<FORMAT>, THREAD Group& group, Address row, uint index, Address codebooks) {
  const uint bytes = FORMAT == Q4_1 ? 20 : FORMAT == Q5_0 ? 22 : FORMAT == Q5_1 ? 24 : FORMAT == Q8_0 ? 34
                   : FORMAT == MXFP4 ? 17 : 18;
  const Address block = row + index * bytes;
  if (FORMAT == MXFP4) {
    read_looked_up<false>(group, block + 1, codebooks + FP4_DOUBLED);
    return set_scale(group, 0.5f * float_of(load_byte(block) << 23), 0);
  }
  const bool has_minimum = FORMAT == Q4_1 || FORMAT == Q5_1;
  const Address codes = block + (has_minimum ? 4 : 2);
  if (FORMAT == Q4_0 || FORMAT == Q4_1) read_nibbles(group, codes);
  if (FORMAT == Q5_0 || FORMAT == Q5_1) read_five_bits(group, codes);
  if (FORMAT == Q8_0) load_words<QUADS>(codes, group.codes);
  if (FORMAT == IQ4_NL) read_looked_up(group, codes, codebooks + IQ4_VALUES);
  const float scale = load_half(block);
  const float zero = FORMAT == Q4_0 ? 8 : FORMAT == Q5_0 ? 16 : 0;
  set_scale(group, scale, has_minimum ? load_half(block + 2) : -zero * scale);
}

// The other formats have eight groups in a block. `index` counts within it.

INLINE void read_q2_k(THREAD Group& group, Address block, uint index, Address) {
  read_bits<2, false>(group, block + 16 + 32 * (index / 4), 2 * (index % 4), 0);
  UNROLL for (uint part = 0; part < 2; part++) {
    const uint both = load_byte(block + 2 * index + part);
    set_half(group, part, load_half(block + 80) * float(both & 15), -load_half(block + 82) * float(both >> 4));
  }
}

INLINE void read_q3_k(THREAD Group& group, Address block, uint index, Address) {
  read_bits<2, false>(group, block + 32 + 32 * (index / 4), 2 * (index % 4), 0);
  read_bits<1, false>(group, block, index, 2);
  UNROLL for (uint part = 0; part < 2; part++) {
    const uint which = 2 * index + part;
    const uint low = load_byte(block + 96 + which % 8) >> 4 * (which / 8) & 15;
    const uint high = load_byte(block + 104 + which % 4) >> 2 * (which / 4) & 3;
    const float scale = load_half(block + 108) * (float(low | high << 4) - 32);
    set_half(group, part, scale, -4 * scale);
  }
}

INLINE void read_q4_k(THREAD Group& group, Address block, uint index, Address) {
  read_bits<4, true>(group, block + 16 + 32 * (index / 2), 4 * (index % 2), 0);
  read_six_bit_scales(group, block, index);
}

INLINE void read_q5_k(THREAD Group& group, Address block, uint index, Address) {
  read_bits<4, true>(group, block + 48 + 32 * (index / 2), 4 * (index % 2), 0);
  read_bits<1, true>(group, block + 16, index, 4);
  read_six_bit_scales(group, block, index);
}

INLINE void read_q6_k(THREAD Group& group, Address block, uint index, Address) {
  read_bits<4, false>(group, block + 64 * (index / 4) + 32 * (index % 2), 4 * (index % 4 / 2), 0);
  read_bits<2, false>(group, block + 128 + 32 * (index / 4), 2 * (index % 4), 4);
  const float4 scales = signed_bytes(load_short(block + 192 + 2 * index));
  const float factor = load_half(block + 208);
  set_half(group, 0, factor * scales.x, -32 * factor * scales.x);
  set_half(group, 1, factor * scales.y, -32 * factor * scales.y);
}

INLINE void read_iq4_xs(THREAD Group& group, Address block, uint index, Address codebooks) {
  read_looked_up(group, block + 8 + 16 * index, codebooks + IQ4_VALUES);
  const uint low = *at<uint>(block + 4) >> 4 * index & 15;
  const uint high = load_short(block + 2) >> 2 * index & 3;
  set_scale(group, load_half(block) * (float(low | high << 4) - 32), 0);
}

#include "low_bit.h"

#define LARGE_BLOCKS(FORMAT, read, bytes)                                                                  \
  INLINE void read_group(Known<FORMAT>, THREAD Group& group, Address row, uint index, Address codebooks) { \
    read(group, row + index / 8 * bytes, index % 8, codebooks);                                            \
  }
LARGE_BLOCKS(Q2_K, read_q2_k, 84)
LARGE_BLOCKS(Q3_K, read_q3_k, 110)
LARGE_BLOCKS(Q4_K, read_q4_k, 144)
LARGE_BLOCKS(Q5_K, read_q5_k, 176)
LARGE_BLOCKS(Q6_K, read_q6_k, 210)
LARGE_BLOCKS(IQ4_XS, read_iq4_xs, 136)
LARGE_BLOCKS(IQ1_S, read_iq1_s, 50)
LARGE_BLOCKS(IQ1_M, read_iq1_m, 56)
LARGE_BLOCKS(IQ2_XXS, read_iq2_xxs, 66)
LARGE_BLOCKS(IQ2_XS, read_iq2_xs, 74)
LARGE_BLOCKS(IQ2_S, read_iq2_s, 82)
LARGE_BLOCKS(IQ3_XXS, read_iq3_xxs, 98)
LARGE_BLOCKS(IQ3_S, read_iq3_s, 110)
LARGE_BLOCKS(TQ1_0, read_tq1_0, 54)
LARGE_BLOCKS(TQ2_0, read_tq2_0, 66)

// The cases of a switch. The common formats are those of most GGUF files, and CUDA has lean code for them.
#define COMMON_FORMATS(CASE) default: CASE(Q4_K) CASE(Q5_K) CASE(Q6_K) CASE(Q8_0)
#define QUANTIZED_FORMATS(CASE)                                                                                \
  COMMON_FORMATS(CASE) CASE(Q4_0) CASE(Q4_1) CASE(Q5_0) CASE(Q5_1) CASE(Q2_K) CASE(Q3_K) CASE(IQ4_NL)          \
  CASE(IQ4_XS) CASE(MXFP4) CASE(IQ1_S) CASE(IQ1_M) CASE(IQ2_XXS) CASE(IQ2_XS) CASE(IQ2_S) CASE(IQ3_XXS)        \
  CASE(IQ3_S) CASE(TQ1_0) CASE(TQ2_0)

// Group `index` of each of `COUNT` rows.
template <uint COUNT, uint FORMAT>
INLINE void read_groups(Known<FORMAT> known, THREAD Group* groups, uint, THREAD const Address* rows, uint index,
                        Address codebooks) {
  UNROLL for (uint i = 0; i < COUNT; i++) read_group(known, groups[i], rows[i], index, codebooks);
}

#ifdef MAIN_FORMAT
// Metal compiles its products for the formats that they meet. Without a gate, the two are the same.
INLINE uint format_of(CONSTANT Weights& weights) { return weights.format == GATE_FORMAT ? GATE_FORMAT : MAIN_FORMAT; }

template <uint COUNT>
INLINE void read_groups(Known<ANY_FORMAT>, THREAD Group* groups, uint format, THREAD const Address* rows, uint index,
                        Address codebooks) {
  if (format == GATE_FORMAT) read_groups<COUNT>(Known<GATE_FORMAT>(), groups, format, rows, index, codebooks);
  else read_groups<COUNT>(Known<MAIN_FORMAT>(), groups, format, rows, index, codebooks);
}
#else
INLINE uint format_of(CONSTANT Weights& weights) { return weights.format; }

// One branch serves all the rows, so that their loads overlap.
template <uint COUNT>
INLINE void read_groups(Known<ANY_FORMAT>, THREAD Group* groups, uint format, THREAD const Address* rows, uint index,
                        Address codebooks) {
#define READ_GROUPS(FORMAT) case FORMAT: return read_groups<COUNT>(Known<FORMAT>(), groups, format, rows, index, codebooks);
  switch (format) { QUANTIZED_FORMATS(READ_GROUPS) }
}
#endif

// A cached row in eight bits has its scales after its codes.
INLINE uint q8_scales_offset(CONSTANT Cache& cache) { return round_up(cache.width, GROUP); }

INLINE float sixteen_bit_value(uint format, uint bits) { return format == F16 ? half_value(bits) : float_of(bits << 16); }

// Four E4M3 codes. An f16 with the same bits in its exponent and mantissa is 256 times smaller.
INLINE void expand_fp8(uint codes, float scale, THREAD float* values) {
  UNROLL for (uint i = 0; i < 4; i++) {
    const uint code = codes >> 8 * i;
    values[i] = 256 * scale * half_value((code & 0x80) << 8 | (code & 0x7f) << 7);
  }
}

// Eight columns from `col` on, of a format that is not quantised. Those past `cols` are zero.
INLINE void read_floats(THREAD float* values, uint format, Address row, uint col, uint cols) {
  uint words[8];
  if (format == FP8) {
    const Address block = row + col / 128 * 132;
    DEVICE const uint* codes = at<uint>(block + 4 + col % 128);
    expand_fp8(codes[0], *at<float>(block), values);
    expand_fp8(codes[1], *at<float>(block), values + 4);
  } else if (cols % 8 != 0 || col >= cols) {
    UNROLL for (uint i = 0; i < 8; i++) {
      values[i] = 0;
      if (col + i < cols) {
        values[i] = format == F32 ? at<float>(row)[col + i] : sixteen_bit_value(format, at<ushort>(row)[col + i]);
      }
    }
  } else if (format == F32) {
    load_vectors<8>(advance<float>(row, col), words);
    UNROLL for (uint i = 0; i < 8; i++) values[i] = float_of(words[i]);
  } else {
    load_vectors<4>(advance<ushort>(row, col), words);
    UNROLL for (uint i = 0; i < 8; i++) values[i] = sixteen_bit_value(format, words[i / 2] >> 16 * (i % 2));
  }
}

// `COUNT` weights of a group from its column `FIRST` on, in any format.
template <uint FIRST = 0, uint COUNT = GROUP>
INLINE void read_weights(THREAD float* values, uint format, Address row, uint index, uint cols, Address codebooks) {
  if (!is_quantized(format)) {
    UNROLL for (uint i = 0; i < COUNT; i += 8) read_floats(values + i, format, row, index * GROUP + FIRST + i, cols);
    return;
  }
  Group group;
  read_groups<1>(Known<ANY_FORMAT>(), &group, format, &row, index, codebooks);
  UNROLL for (uint i = 0; i < COUNT; i++) values[i] = weight_of(group, FIRST + i);
}
