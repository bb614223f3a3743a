// Moves elements of any type, bit for bit, from one layout to another.
//
// Layouts: any; the source may be broadcast or run backwards.
// Tile: in `copy` a thread moves up to 16 bytes. In `transpose`, which is for layouts whose innermost axes differ, a
// block takes 64 by 64 elements through LDS, so that both its reads and its writes are consecutive.
// Speed: bound by memory.
#include "walk.h"

// Mirrored by `CopyArgs` in the runtime. The walk's operands are the output and the input, in units of `bytes`.
struct CopyArgs {
  Walk<2> walk;
  void* output;
  const void* input;
  int bytes, unused;
};

extern "C" __global__ void __launch_bounds__(THREADS) copy(const CopyArgs args) {
  i64 offsets[2];
  if (!locate_thread(args.walk, offsets)) return;
  with_size(args.bytes, [&](auto tag) {
    typedef decltype(tag) E;
    static_cast<E*>(args.output)[offsets[0]] = static_cast<const E*>(args.input)[offsets[1]];
  });
}

constexpr int SIDE = 64, PASS = THREADS / SIDE;

// Mirrored by `TransposeArgs` in the runtime. The output's columns are consecutive, as are the input's rows.
// The walk has a step for each tile, and gives its offsets in the output and the input, its first row and its first column.
struct TransposeArgs {
  Walk<4> walk;
  void* output;
  const void* input;
  i64 rows, columns, output_row_stride, input_column_stride;
  int bytes, unused;
};

template <class E> DEVICE void transpose_tile(const TransposeArgs& args, u32 (&tile)[SIDE][SIDE + 1]) {
  // An element of eight bytes goes through the tile as two halves.
  constexpr int HALVES = sizeof(E) == 8 ? 2 : 1;
  i64 at[4];
  locate(args.walk, blockIdx.x, at);
  const int rows = int(min(args.rows - at[2], i64(SIDE))), columns = int(min(args.columns - at[3], i64(SIDE)));
  const int near = threadIdx.x % SIDE, far = threadIdx.x / SIDE;
  const E* input = static_cast<const E*>(args.input) + at[1] + near + far * args.input_column_stride;
  E* output = static_cast<E*>(args.output) + at[0] + near + far * args.output_row_stride;
  E held[SIDE / PASS], turned[SIDE / PASS] = {};
  UNROLL for (int i = 0; i < SIDE / PASS; i++)
    held[i] = near < rows && far + i * PASS < columns ? input[i * PASS * args.input_column_stride] : 0;
  UNROLL for (int half = 0; half < HALVES; half++) {
    if (half) __syncthreads();
    UNROLL for (int i = 0; i < SIDE / PASS; i++) tile[far + i * PASS][near] = u32(u64(held[i]) >> 32 * half);
    __syncthreads();
    UNROLL for (int i = 0; i < SIDE / PASS; i++) turned[i] |= E(u64(tile[near][far + i * PASS]) << 32 * half);
  }
  UNROLL for (int i = 0; i < SIDE / PASS; i++)
    if (near < columns && far + i * PASS < rows) output[i * PASS * args.output_row_stride] = turned[i];
}

extern "C" __global__ void __launch_bounds__(THREADS) transpose(const TransposeArgs args) {
  __shared__ u32 tile[SIDE][SIDE + 1];
  switch (args.bytes) {
    case 1: return transpose_tile<u8>(args, tile);
    case 2: return transpose_tile<u16>(args, tile);
    case 4: return transpose_tile<u32>(args, tile);
    default: return transpose_tile<u64>(args, tile);
  }
}
