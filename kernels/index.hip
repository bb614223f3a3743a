// Reads and writes at indices that a tensor gives. One that is out of range is recorded, and touches nothing.
//
// Layouts: any. Tile: a thread takes one element, or in `gather` up to 16 bytes that share an index.
// Scattering uses no atomics: the runtime sorts the indices, and the first thread of each run of equal ones applies
// all of that run's updates in their order. Only `scatter` does arithmetic, so the other kernels are in one class.
// Speed: bound by memory, at the rate that the indices' order allows.
#include "walk.h"

// Mirrored by `Record` in the runtime: the first index that was out of range.
struct Record {
  u32 filled, is_signed;
  u64 index, bound;
};

// Mirrored by `IndexData` in the runtime.
struct Indices {
  Data data;
  Record* record;
  u64 skipped;  // an index that is passed over in silence, or 0 for none
};

DEVICE u64 index_at(const Indices& indices, i64 offset) {
  const void* at = indices.data.at;
  switch (indices.data.type) {
    case U8: return static_cast<const u8*>(at)[offset];
    case I8: return static_cast<const i8*>(at)[offset];
    case U16: return static_cast<const u16*>(at)[offset];
    case I16: return static_cast<const i16*>(at)[offset];
    case U32: return static_cast<const u32*>(at)[offset];
    case I32: return static_cast<const i32*>(at)[offset];
    default: return static_cast<const u64*>(at)[offset];
  }
}

DEVICE bool usable(const Indices& indices, u64 index, u64 bound) {
  if (indices.skipped && index == indices.skipped) return false;
  if (index < bound) return true;
  Record& record = *indices.record;
  if (!record.filled && !atomicExch(&record.filled, 1u))
    record.is_signed = indices.data.type != U64, record.index = index, record.bound = bound;
  return false;
}

// Mirrored by `ScatterArgs` in the runtime. The walk has a step for each update. It gives the start of its row in the
// output, the source, the indices and their order, and its place in that order.
struct ScatterArgs {
  Walk<5> walk;
  Data output, source;
  Indices indices;
  const u32* order;  // absent for rows of one
  u64 bound, length;
  i64 output_stride, source_stride, index_stride, order_stride;
  int fold, unused;
};

extern "C" __global__ void __launch_bounds__(THREADS) scatter(const ScatterArgs args) {
  i64 at[5];
  if (!locate_thread(args.walk, at)) return;
  const auto update = [&](u64 turn) { return args.order ? args.order[at[3] + turn * args.order_stride] : 0; };
  const auto target = [&](u64 turn) { return index_at(args.indices, at[2] + update(turn) * args.index_stride); };
  u64 turn = at[4];
  const u64 index = target(turn);
  if ((turn && target(turn - 1) == index) || !usable(args.indices, index, args.bound)) return;
  const i64 place = at[0] + index * args.output_stride;
  Number value = load_one(args.output, place);
  do value = folded(args.fold, args.output.type, value, load_one(args.source, at[1] + update(turn) * args.source_stride));
  while (++turn < args.length && target(turn) == index);
  store_one(args.output, place, value);
}

#if CLASS == INTEGER

// Mirrored by `GatherArgs` in the runtime. The walk's operands are the output and the input, in units of `bytes`, and
// the indices.
struct GatherArgs {
  Walk<3> walk;
  void* output;
  const char* input;
  Indices indices;
  u64 bound, stride_bytes;
  int bytes, unused;
};

extern "C" __global__ void __launch_bounds__(THREADS) gather(const GatherArgs args) {
  i64 at[3];
  if (!locate_thread(args.walk, at)) return;
  const u64 index = index_at(args.indices, at[2]);
  const bool reads = usable(args.indices, index, args.bound);
  with_size(args.bytes, [&](auto tag) {
    typedef decltype(tag) E;
    E value = {};
    if (reads) value = reinterpret_cast<const E*>(args.input + index * args.stride_bytes)[at[1]];
    static_cast<E*>(args.output)[at[0]] = value;
  });
}

// Mirrored by `OffsetArgs` in the runtime. The walk's operands are the offsets and the indices.
struct OffsetArgs {
  Walk<2> walk;
  u64* offsets;
  Indices indices;
  u64 bound, stride;
};

// Adds one coordinate's share to offsets in a tensor. An offset with a bad coordinate becomes the greatest u64.
extern "C" __global__ void __launch_bounds__(THREADS) add_coordinate(const OffsetArgs args) {
  i64 at[2];
  if (!locate_thread(args.walk, at)) return;
  const u64 index = index_at(args.indices, at[1]), before = args.offsets[at[0]];
  args.offsets[at[0]] = usable(args.indices, index, args.bound) && ~before ? before + index * args.stride : ~0ull;
}

#endif
