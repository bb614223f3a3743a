// output = activation(affine(input) * scale + shift, plus or times other), converted from INPUT's type to T.
// Copies, casts, changes of layout, upsampling and a norm's last pass are all this.
//
// Layouts: any, broadcasts included. The runtime orders the dimensions by the output's strides and merges what it can.
// Tile: a thread takes WIDTH elements (1, or 8 when every operand's innermost dimension is consecutive and aligned).
// Speed: bound by memory at width 8, by index arithmetic at width 1.
#include "values.h"

typedef Element<INPUT>::Type Input;
constexpr int THREADS = 256, MAX_RANK = 6;

// Mirrored by `ElementwiseArgs` in the runtime. Dimension 0 is the innermost, and counts threads.
struct ElementwiseArgs {
  T* output;
  const Input* input;
  const T* other;       // optional
  const float* scales;  // optional
  const float* shifts;  // optional; laid out as the scales are
  u64 count;
  u64 sizes[MAX_RANK];
  i64 strides[4][MAX_RANK];  // of output, input, other and the affine pair
  int rank, multiplies, activation, rescales;
  float scale, shift;
};

template <class Index> DEVICE void locate(const ElementwiseArgs& args, Index index, i64 (&offsets)[4]) {
  UNROLL for (int d = 0; d < MAX_RANK; d++)
    if (d < args.rank) {
      const Index outer = d + 1 < args.rank ? index / Index(args.sizes[d]) : 0, at = index - outer * Index(args.sizes[d]);
      UNROLL for (int operand = 0; operand < 4; operand++) offsets[operand] += at * args.strides[operand][d];
      index = outer;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const ElementwiseArgs args) {
  for (u64 index = u64(blockIdx.x) * THREADS + threadIdx.x; index < args.count; index += u64(gridDim.x) * THREADS) {
    i64 offsets[4] = {};
    // 64-bit division is many times slower.
    if (args.count >> 32) locate<u64>(args, index, offsets);
    else locate<u32>(args, u32(index), offsets);

#if INPUT == DTYPE && DTYPE > BF16
    store_as(args.output + offsets[0], load_as<Span<T, WIDTH>>(args.input + offsets[1]));
#else
    float values[WIDTH], others[WIDTH];
    load_values(args.input + offsets[1], values);
    if (args.scales) {
      load_values(args.scales + offsets[3], others);
      UNROLL for (int e = 0; e < WIDTH; e++) values[e] *= others[e];
    }
    if (args.shifts) {
      load_values(args.shifts + offsets[3], others);
      UNROLL for (int e = 0; e < WIDTH; e++) values[e] += others[e];
    }
    if (args.rescales) {
      UNROLL for (int e = 0; e < WIDTH; e++) values[e] = fmaf(values[e], args.scale, args.shift);
    }
    if (args.other) {
      load_values(args.other + offsets[2], others);
      UNROLL for (int e = 0; e < WIDTH; e++) values[e] = args.multiplies ? values[e] * others[e] : values[e] + others[e];
    }
    activate(args.activation, values);
    store_values(args.output + offsets[0], values);
#endif
  }
}
