// A warp's matrix products on CUDA's tensor cores: 16 x depth times depth x 8, summed in f32.
//
// A lane holds the sums of rows lane / 4 and that plus 8, in columns lane % 4 * 2 and the next.

enum { MATRIX_ROWS = 16, MATRIX_COLS = 8 };

template <class T> struct Depth { enum { VALUE = 32 / sizeof(T) }; };
template <class T> struct Left { uint words[4]; };
template <class T> struct Right { uint words[2]; };
struct Sum { float values[4]; };

INLINE Sum zero_sum() { return {}; }

// Strides count values. Rows start at multiples of 16 bytes.
template <class T> INLINE Left<T> load_left(const T* tile, uint stride, uint lane) {
  Left<T> left;
  const T* row = tile + lane % 16 * stride + lane / 16 * (Depth<T>::VALUE / 2);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(left.words[0]), "=r"(left.words[1]), "=r"(left.words[2]), "=r"(left.words[3])
               : "r"(shared_address(row)) : "memory");
  return left;
}

// Loads from a tile that has a row for each column of the product.
template <class T> INLINE Right<T> load_transposed(const T* tile, uint stride, uint lane) {
  Right<T> right;
  const T* row = tile + lane % 8 * stride + lane / 8 % 2 * (Depth<T>::VALUE / 2);
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(right.words[0]), "=r"(right.words[1]) : "r"(shared_address(row)) : "memory");
  return right;
}

INLINE Right<half> load_right(const half* tile, uint stride, uint lane) {
  Right<half> right;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(right.words[0]), "=r"(right.words[1])
               : "r"(shared_address(tile + lane % 16 * stride)) : "memory");
  return right;
}

INLINE Right<float> load_right(const float* tile, uint stride, uint lane) {
  const float* column = tile + lane % 4 * stride + lane / 4;
  return {{bits_of(column[0]), bits_of(column[4 * stride])}};
}

#define MATRIX_PRODUCT(shape, sum, a, b)                                                                 \
  asm("mma.sync.aligned." shape ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"             \
      : "+f"(sum.values[0]), "+f"(sum.values[1]), "+f"(sum.values[2]), "+f"(sum.values[3])               \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]), "r"(b.words[1]))

INLINE void multiply(Sum& sum, Left<half> left, Right<half> right) {
  MATRIX_PRODUCT("m16n8k16.row.col.f32.f16.f16", sum, left, right);
}

// Rounds to the ten bits of mantissa that a tensor core takes of an f32.
template <class Operand> INLINE Operand rounded(Operand operand) {
  for (uint& word : operand.words) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(float_of(word)));
  return operand;
}

template <class Operand> INLINE Operand rounding_error(Operand operand) {
  const Operand kept = rounded(operand);
  UNROLL for (uint i = 0; i < sizeof(Operand) / 4; i++) {
    operand.words[i] = bits_of(float_of(operand.words[i]) - float_of(kept.words[i]));
  }
  return operand;
}

// A TF32 product: as precise as f16, with the range of f32.
INLINE void multiply_roughly(Sum& sum, Left<float> left, Right<float> right) {
  left = rounded(left);
  right = rounded(right);
  MATRIX_PRODUCT("m16n8k8.row.col.f32.tf32.tf32", sum, left, right);
}

// Three TF32 products, nearly as precise as f32. They join the sum outside the tensor core, which truncates.
INLINE void multiply(Sum& sum, Left<float> left, Right<float> right) {
  Sum part = zero_sum();
  multiply_roughly(part, rounding_error(left), right);
  multiply_roughly(part, left, rounding_error(right));
  multiply_roughly(part, left, right);
  UNROLL for (uint i = 0; i < 4; i++) sum.values[i] += part.values[i];
}

// Row r's factor is at `factors[8 * r + r % 8]`, with zeros between.
INLINE void scale_rows(Sum& sum, const float* factors, uint lane) {
  UNROLL for (uint i = 0; i < 4; i++) sum.values[i] *= factors[9 * (lane / 4) + i / 2 * 64];
}

INLINE void store_sum(Sum sum, float* tile, uint stride, uint lane) {
  float* pair = tile + lane / 4 * stride + lane % 4 * 2;
  *reinterpret_cast<float2*>(pair) = make_float2(sum.values[0], sum.values[1]);
  *reinterpret_cast<float2*>(pair + 8 * stride) = make_float2(sum.values[2], sum.values[3]);
}

// An integer sum that starts from these bits is an f32 that much too large. It saves a slow conversion.
enum { INTEGER_BIAS = 0x4b400000 };
INLINE float unbiased(int sum) { return __int_as_float(sum) - __int_as_float(INTEGER_BIAS); }

// `scale * (biased - bias)` in one instruction. The bias has two significant bits and no format's scale more than 19,
// so their product is exact, and only the result is rounded.
INLINE float scaled(float biased, float scale) {
  return fused(biased, scale, product_of(-__int_as_float(INTEGER_BIAS), scale));
}

// Adds the dot product of sixteen signed bytes.
INLINE int byte_dot(const uint* a, uint4 b, int sum) {
  sum = __dp4a(int(a[0]), int(b.x), sum);
  sum = __dp4a(int(a[1]), int(b.y), sum);
  sum = __dp4a(int(a[2]), int(b.z), sum);
  return __dp4a(int(a[3]), int(b.w), sum);
}

// An int8 product over all 32 bytes of depth. Its sums are biased.
INLINE Sum byte_product(Left<uchar> left, Right<uchar> right) {
  int sums[4];
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(left.words[0]), "r"(left.words[1]), "r"(left.words[2]), "r"(left.words[3]), "r"(right.words[0]),
        "r"(right.words[1]), "r"(int(INTEGER_BIAS)));
  return {{float_of(sums[0]), float_of(sums[1]), float_of(sums[2]), float_of(sums[3])}};
}

// An int8 product over the first or the second 16 bytes of depth. Its sums are biased.
INLINE Sum half_byte_product(Left<uchar> left, Right<uchar> right, uint part) {
  int sums[4];
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
      : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
      : "r"(left.words[2 * part]), "r"(left.words[2 * part + 1]), "r"(right.words[part]), "r"(int(INTEGER_BIAS)));
  return {{float_of(sums[0]), float_of(sums[1]), float_of(sums[2]), float_of(sums[3])}};
}
