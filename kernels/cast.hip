// Converts from any type to any other, with one rounding. Casts within a class are left to `elementwise.hip`.
//
// Layouts: any. Tile: a thread takes one element, or four when both innermost axes are consecutive and aligned.
// Speed: bound by memory, or on consumer cards by their f64 conversions.
#include "walk.h"

// Mirrored by `CastArgs` in the runtime. The walk's operands are the output and the input.
struct CastArgs {
  Walk<2> walk;
  Data output, input;
};

// An integer as an f64 that rounds to a narrower float as the integer itself would.
DEVICE double sticky(u64 size) { return double(size >> 53 && size & 0x7ff ? (size & ~0x7ffull) | 0x800 : size); }

template <int N> DEVICE void visit(const CastArgs& args) {
  i64 offsets[2];
  if (!locate_thread(args.walk, offsets)) return;
  double values[N];
  // The runtime asks only for casts between classes, so no integer becomes another here.
  with_type(args.input.type, [&](auto tag) {
    typedef decltype(tag) E;
    const auto span = load_as<Span<E, N>>(static_cast<const E*>(args.input.at) + offsets[1]);
    UNROLL for (int e = 0; e < N; e++) {
      values[e] = number<double>(span.at[e]);
      if (sizeof(E) == 8 && args.input.type != F64 && args.output.type != F64) {
        const u64 bits = number<u64>(span.at[e]);
        values[e] = values[e] < 0 ? -sticky(-bits) : sticky(bits);
      }
    }
  });
  with_type(args.output.type, [&](auto tag) {
    typedef decltype(tag) E;
    Span<E, N> span;
    UNROLL for (int e = 0; e < N; e++) round_from(values[e], span.at[e]);
    store_as(static_cast<E*>(args.output.at) + offsets[0], span);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) cast(const CastArgs args) { visit<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) cast_wide(const CastArgs args) { visit<4>(args); }
