// The matrix functions that need only the target's `own_lane` and its product.

namespace metal {
BUILTIN ulong element_offset(int i, ulong stride, ulong2 origin, bool transpose) {
  const uint row = own_lane() / 4;
  const uint col = own_lane() % 4 * 2 + i;
  return (origin.y + (transpose ? col : row)) * stride + origin.x + (transpose ? row : col);
}

#define LOAD_FROM(space)                                                                                 \
  template <class T>                                                                                     \
  BUILTIN void simdgroup_load(thread simdgroup_matrix<T, 8, 8>& m, space const T* from, ulong stride,    \
                              ulong2 origin = 0, bool transpose = false) {                               \
    typedef typename simdgroup_matrix<T, 8, 8>::Pair Pair;                                               \
    space const T* first = from + element_offset(0, stride, origin, transpose);                          \
    m.elements = transpose ? Pair{first[0], first[stride]} : *reinterpret_cast<space const Pair*>(first); \
  }
LOAD_FROM(threadgroup)
LOAD_FROM(device)

template <class T>
BUILTIN void simdgroup_store(simdgroup_matrix<T, 8, 8> m, threadgroup T* to, ulong stride, ulong2 origin = 0,
                             bool transpose = false) {
  to[element_offset(0, stride, origin, transpose)] = m.elements.x;
  to[element_offset(1, stride, origin, transpose)] = m.elements.y;
}

BUILTIN void simdgroup_multiply(thread simdgroup_matrix<float, 8, 8>& d, simdgroup_matrix<float, 8, 8> a,
                                simdgroup_matrix<float, 8, 8> b) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8, 8>(0.0f));
}
}
