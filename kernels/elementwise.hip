// output = activation(affine(input) * scale + shift, plus or times other), from any type to any other.
// Copies, casts, changes of layout, upsampling and a norm's last pass are all this.
//
// Layouts: any, broadcasts included. The runtime orders the dimensions by the output's strides and merges what it can.
// Tile: a thread takes one element (or eight, in `elementwise_wide`, when every operand's innermost dimension is
// consecutive and aligned).
// Speed: bound by memory when wide, and by index arithmetic when not.
#include "values.h"

constexpr int THREADS = 256, MAX_RANK = 6;

// Mirrored by `ElementwiseArgs` in the runtime. Dimension 0 is the innermost, and counts threads.
struct ElementwiseArgs {
  void* output;
  const void* input;
  const void* other;    // optional; of the output's type
  const float* scales;  // optional
  const float* shifts;  // optional; laid out as the scales are
  u64 count, first_block;
  u64 sizes[MAX_RANK];
  i64 strides[4][MAX_RANK];  // of output, input, other and the affine pair
  int output_type, input_type;
  int copies;  // the bits move as they are
  int rank, multiplies, activation, rescales, unused;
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

template <int N> DEVICE void load_typed(int type, const void* tensor, i64 offset, float (&values)[N]) {
  with_type(type, [&](auto tag) { load_values(static_cast<const decltype(tag)*>(tensor) + offset, values); });
}

template <int N> DEVICE void compute(const ElementwiseArgs& args, const i64 (&offsets)[4]) {
  float values[N], others[N];
  load_typed(args.input_type, args.input, offsets[1], values);
  if (args.scales) {
    load_values(args.scales + offsets[3], others);
    UNROLL for (int e = 0; e < N; e++) values[e] *= others[e];
  }
  if (args.shifts) {
    load_values(args.shifts + offsets[3], others);
    UNROLL for (int e = 0; e < N; e++) values[e] += others[e];
  }
  if (args.rescales) {
    UNROLL for (int e = 0; e < N; e++) values[e] = fmaf(values[e], args.scale, args.shift);
  }
  if (args.other) {
    load_typed(args.output_type, args.other, offsets[2], others);
    UNROLL for (int e = 0; e < N; e++) values[e] = args.multiplies ? values[e] * others[e] : values[e] + others[e];
  }
  activate(args.activation, values);
  with_type(args.output_type, [&](auto tag) { store_values(static_cast<decltype(tag)*>(args.output) + offsets[0], values); });
}

template <int N> DEVICE void visit(const ElementwiseArgs& args) {
  const u64 index = (args.first_block + blockIdx.x) * THREADS + threadIdx.x;
  if (index >= args.count) return;
  i64 offsets[4] = {};
  // 64-bit division is many times slower.
  if (args.count >> 32) locate<u64>(args, index, offsets);
  else locate<u32>(args, u32(index), offsets);
  if (!args.copies) return compute<N>(args, offsets);
  with_type(args.output_type, [&](auto tag) {
    typedef decltype(tag) E;
    store_as(static_cast<E*>(args.output) + offsets[0], load_as<Span<E, N>>(static_cast<const E*>(args.input) + offsets[1]));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) elementwise(const ElementwiseArgs args) { visit<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) elementwise_wide(const ElementwiseArgs args) { visit<8>(args); }
