// How the general kernels find their elements: a walk turns a thread's number into an offset in each of K operands.
#pragma once
#include "numbers.h"

constexpr int MAX_RANK = 6;

// Mirrored by `WalkArgs` in the runtime, which keeps `count` below 2^31. Axis 0 is the innermost.
template <int K> struct Walk {
  u32 count, rank;
  u32 sizes[MAX_RANK], reciprocals[MAX_RANK], shifts[MAX_RANK];
  i64 starts[K], strides[MAX_RANK][K];
};

template <int K> DEVICE void locate(const Walk<K>& walk, u32 index, i64 (&offsets)[K]) {
  UNROLL for (int k = 0; k < K; k++) offsets[k] = walk.starts[k];
  UNROLL for (int axis = 0; axis < MAX_RANK; axis++) {
    const bool last = axis + 1 >= walk.rank;
    // Division by a multiplication (Granlund and Montgomery, 1994).
    const u32 outer = last ? 0 : (__umulhi(index, walk.reciprocals[axis]) + index) >> walk.shifts[axis];
    const u32 at = index - outer * walk.sizes[axis];
    UNROLL for (int k = 0; k < K; k++) offsets[k] += at * walk.strides[axis][k];
    if (last) break;
    index = outer;
  }
}

// For a launch with a thread for each step of the walk. It is false for the threads that are left over.
template <int K> DEVICE bool locate_thread(const Walk<K>& walk, i64 (&offsets)[K]) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  locate(walk, index, offsets);
  return index < walk.count;
}

// Calls `body` with a value of a type of that many bytes, for kernels that move bits.
template <class Body> DEVICE void with_size(int bytes, Body body) {
  switch (bytes) {
    case 1: return body(u8());
    case 2: return body(u16());
    case 4: return body(u32());
    case 8: return body(u64());
    default: return body(Words<4>());
  }
}
