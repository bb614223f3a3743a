// Rounds rows of T to the chip's E4M3, under one scale. That is a power of two, so a value's rounding depends on the
// others only if it is under 2^-13 of the largest.
//
// Layouts: rows are whole, aligned runs of 16 elements, and the codes are dense.
// Tile: `find_peaks` leaves each block's largest finite magnitude. Each block of `round_rows` reads them all.
// Speed: bound by memory. The second kernel walks backwards, and so starts with what is still in the cache.
#include "fp8.h"

constexpr int THREADS = 256, RUN_VALUES = 16;

// Mirrored by `RoundArgs` in the runtime.
struct RoundArgs {
  const T* input;
  i64 row_stride;
  Piece* codes;
  const float* weight_scale;  // or null
  float* scales;              // gets the product's scale and, 16 bytes on, a 1 for a library's second factor
  float* peaks;
  u32 runs, row_runs;
};

DEVICE void load_run(const RoundArgs& args, u32 run, float (&values)[RUN_VALUES]) {
  load_values(args.input + run / args.row_runs * args.row_stride + run % args.row_runs * RUN_VALUES, values);
}

DEVICE float block_peak(float peak) {
  __shared__ float peaks[THREADS / WAVE];
  peak = max_across<WAVE - 1>(peak);
  if (lane() == 0) peaks[threadIdx.x / WAVE] = peak;
  lds_barrier();
  UNROLL for (int i = 0; i < THREADS / WAVE; i++) peak = fmaxf(peak, peaks[i]);
  return peak;
}

// E4M3 has no infinity, so that becomes a NaN, and an overflow stays visible.
DEVICE float finite_or_nan(float value) { return fmaf(value, 0.f, value); }

DEVICE u32 round_two(float low, float high) {
#ifdef __CUDA_ARCH__
  u16 codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
#else
  f8e4m3 codes[2];
  narrow(low, codes[0]), narrow(high, codes[1]);
  return codes[0].bits | codes[1].bits << 8;
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) find_peaks(const RoundArgs args) {
  float peak = 0.f;
  _Pragma("unroll 2") for (u32 run = blockIdx.x * THREADS + threadIdx.x; run < args.runs; run += gridDim.x * THREADS) {
    float values[RUN_VALUES];
    load_run(args, run, values);
    UNROLL for (int i = 0; i < RUN_VALUES; i++) peak = fmaxf(peak, fabsf(finite_or_nan(values[i])));
  }
  peak = block_peak(peak);
  if (threadIdx.x == 0) args.peaks[blockIdx.x] = peak;
}

extern "C" __global__ void __launch_bounds__(THREADS) round_rows(const RoundArgs args) {
  float peak = 1e-30f;
  for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) peak = fmaxf(peak, args.peaks[block]);
  // It brings the peak to between 128 and 256.
  const u32 scale = (bits_as<u32>(block_peak(peak)) & 0x7f800000u) - (7 << 23);
  const float inverse = bits_as<float>((254u << 23) - scale);
  if (blockIdx.x == 0 && threadIdx.x == 0) {
    args.scales[0] = bits_as<float>(scale) * (args.weight_scale ? *args.weight_scale : 1.f);
    args.scales[4] = 1.f;
  }
  _Pragma("unroll 2") for (u32 step = blockIdx.x * THREADS + threadIdx.x; step < args.runs; step += gridDim.x * THREADS) {
    float values[RUN_VALUES];
    load_run(args, args.runs - 1 - step, values);
    UNROLL for (int i = 0; i < RUN_VALUES; i++) values[i] = finite_or_nan(values[i] * inverse);
    Piece codes;
    UNROLL for (int w = 0; w < 4; w++)
      codes.at[w] = native_fp8(round_two(values[4 * w], values[4 * w + 1]) | round_two(values[4 * w + 2], values[4 * w + 3]) << 16);
    args.codes[args.runs - 1 - step] = codes;
  }
}
