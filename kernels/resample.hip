// Pooling and interpolation over up to three axes, and their gradients. Each output is the weighted sum, or the
// greatest, of the inputs that a table lists for it along each axis; the runtime makes the table.
//
// Layouts: any. Tile: a thread makes one output, or WIDE neighbouring channels when channels are last.
// Speed: bound by memory for small windows, and by the cache for large ones.
#include "walk.h"

constexpr int WIDE = 4;

// The table has a range of taps for each output of each axis, and then the taps.
union Entry {
  struct { u64 first, end; } range;
  struct { i64 input; Number weight; } tap;
};

// Mirrored by `ResampleArgs` in the runtime. The walk gives offsets in the output and the input (short of the three
// axes), and each axis's range in the table.
struct ResampleArgs {
  Walk<5> walk;
  Data output, input;
  Data places;  // optional; laid out as the output is
  const Entry* table;
  i64 strides[3], height, width;  // of the input
  i64 nowhere;                    // the place of a window that holds no input
  int takes_greatest, unused;
};

template <int N> DEVICE void visit(const ResampleArgs& args) {
  i64 at[5];
  if (!locate_thread(args.walk, at)) return;
  const int type = args.input.type;
  Number results[N];
  i64 places[N];
  UNROLL for (int e = 0; e < N; e++) results[e] = neutral(args.takes_greatest && CLASS != INTEGER ? MAXIMUM : SUM, type), places[e] = -1;
  const auto deep = args.table[at[2]].range, down = args.table[at[3]].range, across = args.table[at[4]].range;
  for (u64 i = deep.first; i < deep.end; i++)
    for (u64 j = down.first; j < down.end; j++) {
      const auto z = args.table[i].tap, y = args.table[j].tap;
      const i64 line = at[1] + z.input * args.strides[0] + y.input * args.strides[1];
      for (u64 k = across.first; k < across.end; k++) {
        const auto x = args.table[k].tap;
        Number values[N];
        load_run(args.input, line + x.input * args.strides[2], values);
        UNROLL for (int e = 0; e < N; e++) {
          if (!args.takes_greatest) {
            results[e] += z.weight * y.weight * x.weight * values[e];
          } else if (places[e] < 0 || below(results[e], values[e], type) || values[e] != values[e]) {
            results[e] = values[e];
            places[e] = (z.input * args.height + y.input) * args.width + x.input;
          }
        }
      }
    }
  store_run(args.output, at[0], results);
  if (args.places.at) {
    UNROLL for (int e = 0; e < N; e++) store_index(args.places, at[0] + e, places[e] < 0 ? args.nowhere : places[e]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) resample(const ResampleArgs args) { visit<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) resample_wide(const ResampleArgs args) { visit<WIDE>(args); }
