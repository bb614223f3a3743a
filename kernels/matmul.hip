// Matrix products in the types that have no matrix tile: f64 and the integers.
//
// Layouts: any, with broadcast batches; the output is contiguous.
// Tile: a block makes 32 by 32 outputs, four for each thread, from 16 terms at a time in LDS.
// Speed: bound by LDS, or on consumer cards by their 64-bit multipliers.
#include "walk.h"

constexpr int SIDE = 32, DEPTH = 16, HALF = SIDE / 2;

// Mirrored by `MatmulArgs` in the runtime. The walk has a step for each tile, and gives its offsets in the output and
// the two factors, its first row and its first column.
struct MatmulArgs {
  Walk<5> walk;
  Data output, factors[2];
  i64 extents[2], terms;          // the output's rows and columns, and the length of each sum
  i64 strides[2], term_strides[2];  // of the left's rows and the right's columns, and along the sum in each
};

extern "C" __global__ void __launch_bounds__(THREADS) matmul(const MatmulArgs args) {
  __shared__ Number tiles[2][DEPTH][SIDE + 1];
  i64 at[5];
  locate(args.walk, blockIdx.x, at);
  const int near = threadIdx.x % HALF, far = threadIdx.x / HALF;
  Number sums[4] = {};
  for (i64 first = 0; first < args.terms; first += DEPTH) {
    UNROLL for (int i = 0; i < 4; i++) {
      const int side = i / 2;
      const bool along_terms = args.term_strides[side] == 1;
      const int term = along_terms ? near : far, line = (along_terms ? far : near) + i % 2 * HALF;
      const i64 offset = at[1 + side] + line * args.strides[side] + (first + term) * args.term_strides[side];
      const bool inside = at[3 + side] + line < args.extents[side] && first + term < args.terms;
      tiles[side][term][line] = inside ? load_one(args.factors[side], offset) : 0;
    }
    __syncthreads();
    for (int term = 0; term < DEPTH; term++)
      UNROLL for (int i = 0; i < 4; i++) sums[i] += tiles[0][term][far + i / 2 * HALF] * tiles[1][term][near + i % 2 * HALF];
    __syncthreads();
  }
  UNROLL for (int i = 0; i < 4; i++) {
    const int row = far + i / 2 * HALF, column = near + i % 2 * HALF;
    if (at[3] + row < args.extents[0] && at[4] + column < args.extents[1])
      store_one(args.output, at[0] + row * args.extents[1] + column, sums[i]);
  }
}
