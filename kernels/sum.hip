// The sum of a tensor, as one f64 for each block. The host adds those.
//
// Layout: contiguous. Speed: bound by memory, or on consumer cards by their f64 adder.
#include "numbers.h"

// Mirrored by `SumArgs` in the runtime.
struct SumArgs {
  const void* input;
  double* sums;
  u64 count;
  int type, unused;
};

extern "C" __global__ void __launch_bounds__(THREADS) sum(const SumArgs args) {
  __shared__ double sums[THREADS];
  double mine = 0;
  with_type(args.type, [&](auto tag) {
    const auto* input = static_cast<const decltype(tag)*>(args.input);
    const u64 first = u64(blockIdx.x) * THREADS + threadIdx.x, step = u64(gridDim.x) * THREADS;
    _Pragma("unroll 4") for (u64 i = first; i < args.count; i += step) mine += number<double>(input[i]);
  });
  for (int span = THREADS / 2; span > 0; span /= 2) {
    if (threadIdx.x >= span && threadIdx.x < 2 * span) sums[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x < span) mine += sums[threadIdx.x + span];
  }
  if (threadIdx.x == 0) args.sums[blockIdx.x] = mine;
}
