// Images at positions between their pixels: the bilinear blend of the four around each, or its slope down or across.
// Everything beyond an image is zero.
//
// Layouts: any. Tile: a thread makes one output.
// Speed: bound by the cache, at the rate that the order of the positions allows.
#include "walk.h"

// The codes of `Reading` in the runtime.
enum Reading { VALUE, SLOPE_DOWN, SLOPE_ACROSS };

// Mirrored by `SampleArgs` in the runtime. The walk gives offsets in the output, the input (short of its last two axes),
// and the two tensors of positions.
struct SampleArgs {
  Walk<4> walk;
  Data output, input, rows, columns;
  i64 extents[2], strides[2];
  int reading, unused;
};

// The share of the pixel before a position (`side` 0) or after it.
DEVICE Number share(Number fraction, int side, bool slope) {
  return slope ? Number(2 * side - 1) : side ? fraction : 1 - fraction;
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(const SampleArgs args) {
  i64 at[4];
  if (!locate_thread(args.walk, at)) return;
  const Number y = load_one(args.rows, at[2]), x = load_one(args.columns, at[3]);
  Number sum = 0;
  // NaN fails this too, so what follows converts only small numbers to integers.
  if (y > -1 && y < Number(args.extents[0]) && x > -1 && x < Number(args.extents[1])) {
    const Number top = MATH(floor)(y), left = MATH(floor)(x);
    for (int corner = 0; corner < 4; corner++) {
      const int down = corner >> 1, across = corner & 1;
      const i64 row = i64(top) + down, column = i64(left) + across;
      const Number weight =
          share(y - top, down, args.reading == SLOPE_DOWN) * share(x - left, across, args.reading == SLOPE_ACROSS);
      // A whole position reads its own pixel alone, even beside an infinity.
      if (weight != 0 && row >= 0 && row < args.extents[0] && column >= 0 && column < args.extents[1])
        sum += weight * load_one(args.input, at[1] + row * args.strides[0] + column * args.strides[1]);
    }
  }
  store_one(args.output, at[0], sum);
}
