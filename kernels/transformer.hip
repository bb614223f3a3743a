// The steps between a transformer's products, each in place and in one pass.
//
// Layouts: a token's channels, or a head's, are consecutive. The residual stream and all vectors are f32.
// Tile: a team (team.h) takes a token or a head, and each member a run of it.
// Speed: bound by memory.
#include "rows.h"

// The two structs are mirrored under the same names in the runtime.
struct StreamArgs {
  float* stream;
  T* branch;
  const float *scale, *weight;
  Teams teams;
  u32 first_row, rows, width;
  float epsilon;
};

struct Heads {
  T* start;
  i64 token_stride, head_stride;
};

struct TurnArgs {
  Heads queries, keys;
  const float *cosines, *sines;  // [position][pair]
  Teams teams;
  u32 first_row, rows, heads, positions, width, pairs;
  float epsilon;
  u32 unused;
};

// An infinite sum would give zero, and so a finite, wrong result. Times zero, it is NaN.
DEVICE float reciprocal_root(const Member& me, int round, float squares, u32 width, float epsilon) {
  const float total = share_total(me, round, squares, [](float a, float b) { return a + b; });
  return 1.f / sqrtf(total / float(width) + epsilon) + total * 0.f;
}

// Adds the scaled branch to the stream, and leaves the stream's RMS norm in the branch's place.
extern "C" __global__ void __launch_bounds__(THREADS) add_and_norm(const StreamArgs args) {
  const Member me = join(args.teams);
  const u32 row = args.first_row + me.row, width = row < args.rows ? args.width : 0, gap = me.size * WIDE;
  float* stream = args.stream + u64(row) * width;
  T* branch = args.branch + u64(row) * width;
  float values[WIDE], others[WIDE], factors[WIDE], squares = 0.f;
  _Pragma("unroll 1") for (u32 at = me.rank * WIDE; at < width; at += gap) {
    load_values(stream + at, values);
    load_values(branch + at, others);
    load_values(args.scale + at, factors);
    UNROLL for (int e = 0; e < WIDE; e++) {
      values[e] = fmaf(others[e], factors[e], values[e]);
      squares = fmaf(values[e], values[e], squares);
    }
    store_values(stream + at, values);
  }
  const float factor = reciprocal_root(me, 0, squares, args.width, args.epsilon);
  _Pragma("unroll 1") for (u32 at = me.rank * WIDE; at < width; at += gap) {
    if (width > gap) load_values(stream + at, values);
    load_values(args.weight + at, factors);
    UNROLL for (int e = 0; e < WIDE; e++) values[e] = settled(values[e] * factor * factors[e]);
    store_as(branch + at, pack(values));
  }
}

// A member holds a run of a query and of its key, and the runs that those turn with.
template <int N> DEVICE void turn(const TurnArgs& args) {
  const Member me = join(args.teams);
  const u32 row = args.first_row + me.row, token = row / args.heads, head = row - token * args.heads, at = me.rank * N;
  const bool present = row < args.rows && at < args.width, first = at < args.pairs;
  const auto place = [&](int side) {
    const Heads& heads = side ? args.keys : args.queries;
    return heads.start + token * heads.token_stride + head * heads.head_stride;
  };
  float own[2][N] = {};
  if (present) {
    UNROLL for (int side = 0; side < 2; side++) load_values(place(side) + at, own[side]);
  }
  float turned[2][N], factors[2];
  UNROLL for (int i = 0; i < 2 * N; i++) turned[i / N][i % N] = own[i / N][i % N];
  if (present && at < 2 * args.pairs) {
    const u64 angle = u64(token % args.positions) * args.pairs + (first ? at : at - args.pairs);
    float cosines[N], sines[N], others[N];
    load_values(args.cosines + angle, cosines);
    load_values(args.sines + angle, sines);
    UNROLL for (int side = 0; side < 2; side++) {
      load_values(place(side) + (first ? at + args.pairs : at - args.pairs), others);
      UNROLL for (int e = 0; e < N; e++)
        turned[side][e] = fmaf(first ? -others[e] : others[e], sines[e], own[side][e] * cosines[e]);
    }
  }
  UNROLL for (int side = 0; side < 2; side++) {
    float squares = 0.f;
    UNROLL for (int e = 0; e < N; e++) squares = fmaf(own[side][e], own[side][e], squares);
    factors[side] = reciprocal_root(me, side, squares, args.width, args.epsilon);
  }
  // Every member has read its partner's run before any is overwritten.
  __syncthreads();
  if (!present) return;
  UNROLL for (int side = 0; side < 2; side++) {
    UNROLL for (int e = 0; e < N; e++) turned[side][e] = settled(turned[side][e] * factors[side]);
    if constexpr (N > 1) store_as(place(side) + at, pack(turned[side]));
    else store_values(place(side) + at, turned[side]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) norm_and_turn(const TurnArgs args) { turn<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) norm_and_turn_wide(const TurnArgs args) { turn<WIDE>(args); }
