// Fills a new tensor on the device: a ramp (a constant is one with no slope) or seeded random values.
//
// Layout: contiguous. Tile: a thread makes four elements. Speed: bound by memory, or by the generator's arithmetic.
#include "walk.h"

// The codes of `Pattern` in the runtime.
enum Pattern { RAMP, UNIFORM, NORMAL };

#if CLASS == INTEGER
typedef u64 Exact;
#else
typedef double Exact;
#endif

// Mirrored by `GenerateArgs` in the runtime. Element i is `start + slope * (i, or a random value)`.
struct GenerateArgs {
  Walk<1> walk;  // gives each thread's first element
  Data output;
  u64 count, seed;
  Exact start, slope;
  double lowest, highest;  // values of the type that bound the uniform ones, which rounding could carry out of their range
  int pattern, unused;
};

#if CLASS != INTEGER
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

DEVICE void random_values(const GenerateArgs& args, u64 counter, Number (&values)[4]) {
  const Words<4> bits = philox(counter, args.seed);
#if CLASS == DOUBLE
  const Words<4> more = philox(~counter, args.seed);
  UNROLL for (int e = 0; e < 4; e++) values[e] = double(u64(bits.at[e]) << 21 | more.at[e] >> 11) * (1. / (1ull << 53));
#else
  UNROLL for (int e = 0; e < 4; e++) values[e] = float(bits.at[e] >> 8) * (1.f / (1 << 24));
#endif
  if (args.pattern == NORMAL) {
    UNROLL for (int e = 0; e < 4; e += 2) {
      const Number radius = MATH(sqrt)(-2 * MATH(log)(1 - values[e])), angle = Number(6.2831853071795865) * values[e + 1];
      values[e] = radius * MATH(cos)(angle);
      values[e + 1] = radius * MATH(sin)(angle);
    }
  }
  UNROLL for (int e = 0; e < 4; e++) {
    const Number value = MATH(fma)(values[e], Number(args.slope), Number(args.start));
    values[e] = MATH(fmin)(MATH(fmax)(value, Number(args.lowest)), Number(args.highest));
  }
}
#endif

// The value in the class's arithmetic, such that storing it rounds only once.
DEVICE Number storable(Exact value, int type) {
#if CLASS == SINGLE
  if (type != F32) return round_to_odd(value);
#endif
  return Number(value);
}

extern "C" __global__ void __launch_bounds__(THREADS) generate(const GenerateArgs args) {
  const Number constant = storable(args.start, args.output.type);
  i64 at[1];
  if (!locate_thread(args.walk, at)) return;
  const u64 first = at[0];
  Number values[4] = {constant, constant, constant, constant};
  if (args.pattern == RAMP && args.slope != 0) {
    UNROLL for (int e = 0; e < 4; e++) values[e] = storable(args.start + args.slope * Exact(first + e), args.output.type);
  }
#if CLASS != INTEGER
  if (args.pattern != RAMP) random_values(args, first / 4, values);
#endif
  if (first + 4 <= args.count) {
    store_run(args.output, first, values);
  } else {
    UNROLL for (int e = 0; e < 3; e++)
      if (first + e < args.count) store_one(args.output, first + e, values[e]);
  }
}
