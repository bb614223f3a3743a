// Teams: the threads of a block that work on one row. A block holds as many teams as fit.
#pragma once
#include "walk.h"

// Mirrored by `Teams` in the runtime. A team has 2^size_log2 members. They are neighbours when a row's elements are
// close in memory, and `interleaved` with those of the other teams when neighbouring rows are closer.
struct Teams { int size_log2, interleaved; };

struct Member {
  u32 row, rank, size;
  u32 step;  // the threads from one member to the next
};

DEVICE Member join(const Teams& teams) {
  const u32 size = 1u << teams.size_log2, rows = THREADS >> teams.size_log2, first = blockIdx.x * rows;
  if (teams.interleaved) return {first + (threadIdx.x & (rows - 1)), threadIdx.x * size / THREADS, size, rows};
  return {first + (threadIdx.x >> teams.size_log2), threadIdx.x & (size - 1), size, 1};
}

// Gives every member the combination of all their values, in a fixed order. The whole block must call it.
template <class Value, class Combine> DEVICE Value share(const Member& me, Value value, Combine combine) {
  constexpr int WORDS = sizeof(Value) / 4;
  struct Parts { float at[WORDS]; };
  __shared__ Parts offered[THREADS];
  for (u32 mask = me.step; mask < me.size * me.step; mask *= 2) {
    Parts parts = bits_as<Parts>(value);
    if (mask < WAVE) {
      UNROLL for (int w = 0; w < WORDS; w++) parts.at[w] = shuffle_xor(parts.at[w], mask);
    } else {
      offered[threadIdx.x] = parts;
      __syncthreads();
      parts = offered[threadIdx.x ^ mask];
      __syncthreads();
    }
    value = combine(value, bits_as<Value>(parts));
  }
  return value;
}
