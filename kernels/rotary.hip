// Rotary position embeddings: each pair of elements turns by the angle whose cosine and sine are given.
//
// Layouts: any strides. The walk visits the first element of each pair, and the second lies a fixed gap after it.
// Tile: a thread for each pair.
// Speed: bound by memory.
#include "walk.h"

// Mirrored by `RotaryArgs` in the runtime.
struct RotaryArgs {
  Walk<4> walk;
  Data output, input, cosines, sines;
  i64 output_gap, input_gap;
};

extern "C" __global__ void __launch_bounds__(THREADS) rotary(const RotaryArgs args) {
  i64 at[4];
  if (!locate_thread(args.walk, at)) return;
  const i64 places[2] = {at[1], at[1] + args.input_gap};
  Number pair[2];
  load_runs<1>(args.input, places, pair);
  const Number cosine = load_one(args.cosines, at[2]), sine = load_one(args.sines, at[3]);
  store_one(args.output, at[0], pair[0] * cosine - pair[1] * sine);
  store_one(args.output, at[0] + args.output_gap, pair[0] * sine + pair[1] * cosine);
}
