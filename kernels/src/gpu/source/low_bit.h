// Reads a group of the types of one to three bits. `format/low_bit.rs` describes their blocks.
//
// A *run* is eight weights, or two quads of codes.

// Eight signs, of which the last makes the count of ones even.
INLINE uint with_parity(uint bits) { return (bits & 127) | (popcount_of(bits & 127) & 1) << 7; }

// Negates the codes whose bits are set. None is zero, so no carry leaves its byte.
INLINE uint with_signs(uint codes, uint nibble) { return (codes ^ spread_bits(nibble) * 255) + spread_bits(nibble); }

INLINE float odd(uint scale) { return float(2 * scale + 1); }

INLINE void set_run(THREAD Group& group, uint run, uint first, uint second, uint signs) {
  group.codes[2 * run] = with_signs(first, signs);
  group.codes[2 * run + 1] = with_signs(second, signs >> 4);
}

INLINE void read_signed_run(THREAD Group& group, uint run, Address codebook, uint entry, uint signs) {
  set_run(group, run, at<uint>(codebook)[2 * entry], at<uint>(codebook)[2 * entry + 1], signs);
}

// A weight is -1, 0 or 1, plus or minus an eighth. Its code is that many eighths, plus nine.
INLINE void read_iq1_run(THREAD Group& group, uint run, Address codebooks, uint entry, bool is_lower) {
  UNROLL for (uint i = 0; i < 2; i++) {
    group.codes[2 * run + i] = 8 * at<uint>(codebooks + IQ1_PLUS_ONE)[2 * entry + i] + (is_lower ? 0 : 2 * LOW_BITS);
  }
}

INLINE void read_iq1_s(THREAD Group& group, Address block, uint index, Address codebooks) {
  const uint extra = load_short(block + 34 + 2 * index);
  UNROLL for (uint run = 0; run < 4; run++) {
    read_iq1_run(group, run, codebooks, load_byte(block + 2 + 4 * index + run) | (extra >> 3 * run & 7) << 8, extra >> 15);
  }
  const float scale = load_half(block) * odd(extra >> 12 & 7) * 0.125f;
  set_scale(group, scale, -9 * scale);
}

INLINE void read_iq1_m(THREAD Group& group, Address block, uint index, Address codebooks) {
  const uint extras = load_short(block + 32 + 2 * index);
  uint factor = 0;
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint extra = extras >> 4 * run;
    read_iq1_run(group, run, codebooks, load_byte(block + 4 * index + run) | (extra & 7) << 8, extra & 8);
    factor |= load_short(block + 48 + 2 * run) >> 12 << 4 * run;
  }
  const uint scales = load_short(block + 48 + index / 2 * 2) >> 6 * (index % 2);
  UNROLL for (uint part = 0; part < 2; part++) {
    const float scale = half_value(factor) * odd(scales >> 3 * part & 7) * 0.125f;
    set_half(group, part, scale, -9 * scale);
  }
}

INLINE void read_iq2_xxs(THREAD Group& group, Address block, uint index, Address codebooks) {
  uint words[2];
  load_words<2>(block + 2 + 8 * index, words);
  UNROLL for (uint run = 0; run < 4; run++) {
    read_signed_run(group, run, codebooks + IQ2_XXS_RUNS, words[0] >> 8 * run & 255, with_parity(words[1] >> 7 * run));
  }
  set_scale(group, load_half(block) * odd(words[1] >> 28) * 0.125f, 0);
}

INLINE void set_nibble_scales(THREAD Group& group, float factor, uint nibbles) {
  set_half(group, 0, factor * odd(nibbles & 15), 0);
  set_half(group, 1, factor * odd(nibbles >> 4), 0);
}

INLINE void read_iq2_xs(THREAD Group& group, Address block, uint index, Address codebooks) {
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint code = load_short(block + 2 + 8 * index + 2 * run);
    read_signed_run(group, run, codebooks + IQ2_XS_RUNS, code & 511, with_parity(code >> 9));
  }
  set_nibble_scales(group, load_half(block) * 0.125f, load_byte(block + 66 + index));
}

INLINE void read_iq2_s(THREAD Group& group, Address block, uint index, Address codebooks) {
  const uint high = load_byte(block + 66 + index);
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint entry = load_byte(block + 2 + 4 * index + run) | (high >> 2 * run & 3) << 8;
    read_signed_run(group, run, codebooks + IQ2_S_RUNS, entry, load_byte(block + 34 + 4 * index + run));
  }
  set_nibble_scales(group, load_half(block) * 0.125f, load_byte(block + 74 + index));
}

INLINE void read_iq3_xxs(THREAD Group& group, Address block, uint index, Address codebooks) {
  DEVICE const uint* quads = at<uint>(codebooks + IQ3_XXS_QUADS);
  uint extra;
  load_words<1>(block + 66 + 4 * index, &extra);
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint entries = load_short(block + 2 + 8 * index + 2 * run);
    set_run(group, run, quads[entries & 255], quads[entries >> 8], with_parity(extra >> 7 * run));
  }
  set_scale(group, load_half(block) * odd(extra >> 28) * 0.25f, 0);
}

INLINE void read_iq3_s(THREAD Group& group, Address block, uint index, Address codebooks) {
  DEVICE const uint* quads = at<uint>(codebooks + IQ3_S_QUADS);
  const uint high = load_byte(block + 66 + index);
  UNROLL for (uint run = 0; run < 4; run++) {
    const uint entries = load_short(block + 2 + 8 * index + 2 * run);
    const uint first = quads[(entries & 255) | (high >> 2 * run & 1) << 8];
    const uint second = quads[entries >> 8 | (high >> 2 * run & 2) << 7];
    set_run(group, run, first, second, load_byte(block + 74 + 4 * index + run));
  }
  set_scale(group, load_half(block) * odd(load_byte(block + 106 + index / 2) >> 4 * (index % 2) & 15), 0);
}

// The leading ternary digit of each of two fractions of 256, in bytes 0 and 2, after multiplying by `power`.
INLINE uint ternary_digits(uint bytes, uint power) { return ((bytes & 0x00ff00ff) * power & 0x00ff00ff) * 3 >> 8 & 0x00030003; }

INLINE void read_tq1_0(THREAD Group& group, Address block, uint index, Address) {
  UNROLL for (uint quad = 0; quad < QUADS; quad++) {
    const uint col = GROUP * index + 4 * quad;
    const uint first = col < 160 ? col % 32 : col < 240 ? 32 + col % 16 : 48;
    const uint digit = col < 160 ? index : col < 240 ? (col - 160) / 16 : quad % 4;
    const uint power = digit == 4 ? 81 : 0x1b090301 >> 8 * digit & 255;
    const uint bytes = load_short(block + first) | load_short(block + first + 2) << 16;
    group.codes[quad] = ternary_digits(bytes, power) | ternary_digits(bytes >> 8, power) << 8;
  }
  set_scale(group, load_half(block + 52), -load_half(block + 52));
}

INLINE void read_tq2_0(THREAD Group& group, Address block, uint index, Address) {
  read_bits<2, false>(group, block + 32 * (index / 4), 2 * (index % 4), 0);
  set_scale(group, load_half(block + 64), -load_half(block + 64));
}
