// A SIMD-group's matrix products on Metal, as `tensor_cores.cuh` has them for CUDA: 8 x 8 times 8 x 8.
//
// Metal does not say which lane holds which value, so nothing here looks inside a matrix.

enum { MATRIX_ROWS = 8, MATRIX_COLS = 8 };

template <class T> struct Depth { enum { VALUE = 8 }; };
template <class T> using Left = metal::simdgroup_matrix<T, 8, 8>;
template <class T> using Right = metal::simdgroup_matrix<T, 8, 8>;
typedef metal::simdgroup_matrix<float, 8, 8> Sum;

INLINE Sum zero_sum() { return metal::make_filled_simdgroup_matrix<float, 8, 8>(0.0f); }

template <class T> INLINE Left<T> load_left(threadgroup const T* tile, uint stride, uint) {
  Left<T> left;
  metal::simdgroup_load(left, tile, stride);
  return left;
}

template <class T> INLINE Right<T> load_right(threadgroup const T* tile, uint stride, uint lane) {
  return load_left(tile, stride, lane);
}

template <class T> INLINE Right<T> load_transposed(threadgroup const T* tile, uint stride, uint) {
  Right<T> right;
  metal::simdgroup_load(right, tile, stride, ulong2(0, 0), true);
  return right;
}

INLINE void multiply(thread Sum& sum, Left<half> left, Right<half> right) {
  metal::simdgroup_multiply_accumulate(sum, left, right, sum);
}

INLINE void multiply(thread Sum& sum, Left<float> left, Right<float> right) {
  metal::simdgroup_multiply_accumulate(sum, left, right, sum);
}

// `factors` is a diagonal matrix.
INLINE void scale_rows(thread Sum& sum, threadgroup const float* factors, uint lane) {
  metal::simdgroup_multiply(sum, load_left(factors, 8, lane), sum);
}

INLINE void store_sum(Sum sum, threadgroup float* tile, uint stride, uint) {
  metal::simdgroup_store(sum, tile, stride);
}

INLINE void store_transposed(Sum sum, threadgroup float* tile, uint stride) {
  metal::simdgroup_store(sum, tile, stride, ulong2(0, 0), true);
}
