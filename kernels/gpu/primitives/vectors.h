// Short vectors, for compilers that have none of their own. Sizes and alignments are those of gfx12.
#pragma once

namespace primitives {

template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T elements[N];
  LS_DEVICE T& operator[](int index) { return elements[index]; }
  LS_DEVICE T operator[](int index) const { return elements[index]; }
};

}  // namespace primitives

using Words2 = primitives::Vector<u32, 2>;
using Words4 = primitives::Vector<u32, 4>;
using Floats4 = primitives::Vector<float, 4>;
using Floats8 = primitives::Vector<float, 8>;
using Ints8 = primitives::Vector<i32, 8>;
