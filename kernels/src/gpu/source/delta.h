// The gated delta rule: each token's inputs, and then the recurrence. `spec/state_shape.rs` has the layout of a slot.

// A warp has four columns of a strip, and a team of lanes each. A team holds its column in registers.
enum { STRIP = 32, COLUMN_LANES = THREADS / STRIP, MAX_KEY_WIDTH = 128, ROWS_PER_LANE = MAX_KEY_WIDTH / COLUMN_LANES };

INLINE uint key_channels(CONSTANT Delta& args) { return args.key_heads * args.key_width; }
INLINE uint all_channels(CONSTANT Delta& args) { return 2 * key_channels(args) + args.value_heads * args.value_width; }
INLINE uint decays_per_head(CONSTANT Delta& args) { return args.is_per_channel ? args.key_width : 1; }

// A token's record is its queries, keys and values, each head's decays, and each head's beta.
INLINE uint betas_offset(CONSTANT Delta& args) { return all_channels(args) + args.value_heads * decays_per_head(args); }
INLINE DEVICE float* record_of(CONSTANT Delta& args, uint token) {
  return at<float>(advance<float>(args.records, Address(token) * (betas_offset(args) + args.value_heads)));
}

INLINE DEVICE float* state_in(CONSTANT Delta& args, uint slot) { return at<float>(args.states + slot * args.slot_bytes); }
INLINE DEVICE float* window_in(CONSTANT Delta& args, uint slot) {
  return state_in(args, slot) + args.value_heads * args.key_width * args.value_width;
}

// ln(1 + x) is 2 atanh(x / (2 + x)). Unlike the card's logarithm, that series keeps the digits of a slow decay.
INLINE float softplus(float z) {
  const float x = exponential(-magnitude(z));
  const float ratio = x * inverse(2 + x);
  float series = 0;
  UNROLL for (int power = 15; power > 0; power -= 2) series = fused(series, ratio * ratio, 1.0f / power);
  return larger(z, 0) + 2 * ratio * series;
}

// Convolves one head of one of the three inputs into its token's record, and saves its last inputs if the token asks
// for that. Gives this lane's sum of squares.
INLINE float convolve_head(CONSTANT Delta& args, uint index, uint part, uint head, uint width, uint lane) {
  DEVICE const Token& token = at<Token>(args.step)[index];
  const uint channels = all_channels(args);
  float squares = 0;
  for (uint col = head * width + lane; col < (head + 1) * width; col += LANES) {
    const uint channel = part * key_channels(args) + col;
    float sum = 0;
    KEEP_ROLLED for (uint tap = 0; tap < args.taps; tap++) {
      const uint age = args.taps - 1 - tap;
      float input = 0;
      if (age <= token.in_span) input = at<float>(row_address(args.parts[part], index - age, 0))[col];
      else if (token.from != NO_SLOT) input = window_in(args, token.from)[(token.in_span + tap) * channels + channel];
      sum = fused(input, at<float>(args.convolution)[tap * channels + channel], sum);
      if (tap > 0 && token.save != NO_SLOT) window_in(args, token.save)[(tap - 1) * channels + channel] = input;
    }
    const float value = silu(sum);
    record_of(args, index)[channel] = value;
    squares += value * value;
  }
  return squares;
}

INLINE void record_decays_and_beta(CONSTANT Delta& args, uint index, uint head, uint lane) {
  DEVICE float* record = record_of(args, index);
  const float rate = at<float>(args.rates)[head];
  const uint count = decays_per_head(args);
  for (uint col = head * count + lane; col < (head + 1) * count; col += LANES) {
    const float z = at<float>(row_address(args.decay, index, 0))[col] + at<float>(args.bias)[col];
    const float log_decay = args.is_per_channel ? args.lower_bound * sigmoid(rate * z) : -rate * softplus(z);
    record[all_channels(args) + col] = exponential(log_decay);
  }
  if (lane == 0) record[betas_offset(args) + head] = sigmoid(at<float>(row_address(args.beta, index, 0))[head]);
}

// A warp does one head of one token's queries, keys or values.
INLINE void fill_records(CONSTANT Delta& args, ThreadId tid) {
  const uint heads = 2 * args.key_heads + args.value_heads;
  const uint task = tid.block * WARPS + tid.warp;
  const uint index = task / heads;
  if (index >= args.tokens) return;
  const uint part = min_of(task % heads / args.key_heads, VALUE_PART);
  const uint head = task % heads - part * args.key_heads;
  const uint width = part == VALUE_PART ? args.value_width : args.key_width;
  const float squares = convolve_head(args, index, part, head, width, tid.lane);
  if (part == VALUE_PART) return record_decays_and_beta(args, index, head, tid.lane);

  const float length = part == QUERY_PART ? inverse_root(float(width)) : 1;
  const float factor = length * inverse_root(lanes_sum(squares, LANES) + args.unit_eps);
  DEVICE float* unit = record_of(args, index) + part * key_channels(args) + head * width;
  for (uint col = tid.lane; col < width; col += LANES) unit[col] *= factor;
}

// A block takes one strip of one head through one span. Columns do not interact, so it needs no barrier.
INLINE void advance_strip(CONSTANT Delta& args, ThreadId tid) {
  const uint strips = div_ceil(args.value_width, STRIP);
  const uint head = tid.block / strips % args.value_heads;
  const uint key_head = args.is_tiled ? head % args.key_heads : head / (args.value_heads / args.key_heads);
  DEVICE const Span& span = at<Span>(args.spans)[tid.block / strips / args.value_heads];
  const uint first_column = tid.block % strips * STRIP;
  const uint columns = min_of(STRIP, args.value_width - first_column);
  // Teams past the strip's end repeat its last column and write nothing, as a whole warp must take part in a sum.
  const bool writes = tid.index / COLUMN_LANES < columns;
  const uint column = min_of(tid.index / COLUMN_LANES, columns - 1);
  const uint member = tid.index % COLUMN_LANES;
  const uint output = head * args.value_width + first_column + column;
  const uint stored = (head * args.value_width + first_column) * args.key_width + column;
#define EACH_OWN_ROW UNROLL for (uint i = 0, row = member; i < ROWS_PER_LANE; i++, row += COLUMN_LANES) if (row < args.key_width)

  float state[ROWS_PER_LANE] = {};
  const uint from = at<Token>(args.step)[span.first_token].from;
  if (from != NO_SLOT) {
    EACH_OWN_ROW state[i] = state_in(args, from)[stored + row * columns];
  }
  KEEP_ROLLED for (uint index = span.first_token; index < span.first_token + span.tokens; index++) {
    DEVICE const float* record = record_of(args, index);
    DEVICE const float* query = record + key_head * args.key_width;
    DEVICE const float* key = query + key_channels(args);
    DEVICE const float* decays = record + all_channels(args) + head * decays_per_head(args);
    const float head_decay = decays[0];
    float keys[ROWS_PER_LANE] = {};
    float recalled = 0;
    EACH_OWN_ROW {
      keys[i] = key[row];
      state[i] *= args.is_per_channel ? decays[row] : head_decay;
      recalled = fused(keys[i], state[i], recalled);
    }
    const float value = record[2 * key_channels(args) + output];
    const float update = record[betas_offset(args) + head] * (value - lanes_sum(recalled, COLUMN_LANES));
    float answer = 0;
    EACH_OWN_ROW {
      state[i] = fused(keys[i], update, state[i]);
      answer = fused(query[row], state[i], answer);
    }
    answer = lanes_sum(answer, COLUMN_LANES);
    if (writes && member == 0) at<float>(args.out)[index * args.value_heads * args.value_width + output] = answer;
    const uint save = at<Token>(args.step)[index].save;
    if (writes && save != NO_SLOT) {
      EACH_OWN_ROW state_in(args, save)[stored + row * columns] = state[i];
    }
  }
}

KERNEL(delta_records, Delta, fill_records, 2)
KERNEL(delta_strips, Delta, advance_strip, 2)
