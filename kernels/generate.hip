// Fills a new tensor on the device: a ramp (a constant is one with no slope) or seeded random values.
//
// Layout: contiguous. Tile: a thread makes four elements. Speed: bound by memory, or by the generator's arithmetic.
#include "values.h"

constexpr int THREADS = 256;

// The codes of `Pattern` in the runtime.
enum Pattern { RAMP, UNIFORM, NORMAL };

// Mirrored by `GenerateArgs` in the runtime. Element i is `start + slope * (i, or a random value)`.
struct GenerateArgs {
  void* output;
  u64 count, seed;
  double start, slope;
  float lowest, highest;  // values of the type that bound the uniform ones, which rounding could carry out of their range
  int pattern, type;
};

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). It has no state, so every chip gives the same values.
DEVICE Words<4> philox(u64 counter, u64 key) {
  Words<4> x = {{u32(counter), u32(counter >> 32), 0, 0}};
  u32 key_low = u32(key), key_high = u32(key >> 32);
  UNROLL for (int round = 0; round < 10; round++) {
    const u64 a = u64(x.at[0]) * 0xd2511f53u, b = u64(x.at[2]) * 0xcd9e8d57u;
    x = {{u32(b >> 32) ^ x.at[1] ^ key_low, u32(b), u32(a >> 32) ^ x.at[3] ^ key_high, u32(a)}};
    key_low += 0x9e3779b9u;
    key_high += 0xbb67ae85u;
  }
  return x;
}

DEVICE void random_values(const GenerateArgs& args, u64 counter, float (&values)[4]) {
  const Words<4> bits = philox(counter, args.seed);
  UNROLL for (int e = 0; e < 4; e++) values[e] = float(bits.at[e] >> 8) * (1.f / (1 << 24));
  if (args.pattern == NORMAL) {
    UNROLL for (int e = 0; e < 4; e += 2) {
      const float radius = sqrtf(-2.f * logf(1.f - values[e])), angle = 6.2831853071795865f * values[e + 1];
      values[e] = radius * cosf(angle);
      values[e + 1] = radius * sinf(angle);
    }
  }
  UNROLL for (int e = 0; e < 4; e++)
    values[e] = fminf(fmaxf(fmaf(values[e], float(args.slope), float(args.start)), args.lowest), args.highest);
}

template <class E> DEVICE void narrow_exact(double value, E& to) { narrow(float(value), to); }
DEVICE void narrow_exact(double value, double& to) { to = value; }

template <class E> DEVICE void fill(E* output, const GenerateArgs& args) {
  for (u64 first = (u64(blockIdx.x) * THREADS + threadIdx.x) * 4; first < args.count; first += u64(gridDim.x) * THREADS * 4) {
    Span<E, 4> made;
    if (args.pattern != RAMP) {
      float values[4];
      random_values(args, first / 4, values);
      UNROLL for (int e = 0; e < 4; e++) narrow(values[e], made.at[e]);
    } else if (args.slope == 0) {
      narrow_exact(args.start, made.at[0]);
      UNROLL for (int e = 1; e < 4; e++) made.at[e] = made.at[0];
    } else {
      UNROLL for (int e = 0; e < 4; e++) narrow_exact(args.start + args.slope * double(first + e), made.at[e]);
    }
    if (first + 4 <= args.count) {
      store_as(output + first, made);
    } else {
      UNROLL for (int e = 0; e < 4; e++)
        if (first + e < args.count) output[first + e] = made.at[e];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) generate(const GenerateArgs args) {
  with_type(args.type, [&](auto tag) { fill(static_cast<decltype(tag)*>(args.output), args); });
}
