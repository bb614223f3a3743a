// Folds rows: to one value each, to the place of the extreme, or cumulatively.
//
// Layouts: any. One walk finds the rows and another the elements of a row.
// Tile: a team (team.h) takes one part of a row; the grid's y counts the parts. Each member has RUNS loads in flight,
// of WIDE elements each where the layout allows: along its row, or across as many neighbouring rows. The runtime folds
// the parts in a second launch, so no atomic is used and the order of every sum is fixed.
// Speed: bound by memory.
#include "team.h"

constexpr int RUNS = 4, WIDE = 4;

// Mirrored by `ReduceArgs` in the runtime.
struct ReduceArgs {
  Walk<2> rows;      // in the output and the input
  Walk<2> elements;  // in the input, and as a place in the row
  Data output, input;
  Data places;                // optional: where the extreme lies
  const i64* earlier_places;  // optional: those that go with the input, when it is parts
  i64 part_stride;            // in the output
  u64 divisor;
  Teams teams;
  u32 part_length;
  int fold;
};

// Calls `body` with each batch of this member's values, their offsets, and the number of runs that lie in the row.
template <int N, bool ONE_AXIS, class Body> DEVICE void each_batch(const ReduceArgs& args, const Member& me, i64 row, Body body) {
  const u32 begin = blockIdx.y * args.part_length, end = min(begin + args.part_length, args.elements.count);
  if (me.row >= args.rows.count) return;
  for (u32 first = begin + me.rank; first < end; first += RUNS * me.size) {
    i64 offsets[RUNS], places[RUNS];
    int runs = 0;
    UNROLL for (int r = 0; r < RUNS; r++) {
      const bool inside = first + r * me.size < end;
      i64 at[2];
      const u32 index = inside ? first + r * me.size : first;
      UNROLL for (int k = 0; k < 2; k++) at[k] = args.elements.starts[k] + index * args.elements.strides[0][k];
      if (!ONE_AXIS) locate(args.elements, index, at);
      offsets[r] = row + at[0], places[r] = at[1], runs += inside;
    }
    Number values[RUNS * N];
    load_runs<N>(args.input, offsets, values);
    body(values, offsets, places, runs);
  }
}

DEVICE Number divided(Number total, u64 divisor, int type) {
#if CLASS == INTEGER
  if (divisor == 1) return total;
  const bool negative = below(total, 0, type);
  const Number size = (negative ? -total : total) / divisor;
  return negative ? -size : size;
#else
  return total / Number(divisor);
#endif
}

// A load of N elements feeds ROWS rows.
template <int N, int ROWS> DEVICE void reduce_rows(const ReduceArgs& args) {
  const Member me = join(args.teams);
  const int type = args.input.type;
  i64 row[2];
  locate(args.rows, me.row, row);
  const Number none = neutral(args.fold, type);
  Number totals[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) totals[r] = none;
  each_batch<N, false>(args, me, row[1], [&](Number (&values)[RUNS * N], const i64*, const i64*, int runs) {
    with_fold(args.fold, type, [&](auto combine) {
      UNROLL for (int i = ROWS; i < RUNS * N; i++) values[i % ROWS] = combine(values[i % ROWS], i / N < runs ? values[i] : none);
      UNROLL for (int r = 0; r < ROWS; r++) totals[r] = combine(totals[r], values[r]);
    });
  });
  UNROLL for (int r = 0; r < ROWS; r++)
    totals[r] = share(me, totals[r], [&](Number a, Number b) { return folded(args.fold, type, a, b); });
  if (me.rank || me.row >= args.rows.count) return;
  UNROLL for (int r = 0; r < ROWS; r++) totals[r] = divided(totals[r], args.divisor, type);
  store_run(args.output, row[0] + blockIdx.y * args.part_stride, totals);
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce(const ReduceArgs args) { reduce_rows<1, 1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) reduce_along(const ReduceArgs args) { reduce_rows<WIDE, 1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) reduce_across(const ReduceArgs args) { reduce_rows<WIDE, WIDE>(args); }

struct Candidate {
  Number value;
  u32 low, high;  // its place, in halves so that the struct has no padding
  METHOD u64 place() const { return u64(high) << 32 | low; }
};

// NaN beats every number, and the earlier place wins a tie.
DEVICE Candidate better(const Candidate& a, const Candidate& b, int fold, int type) {
  const bool a_nan = a.value != a.value, b_nan = b.value != b.value;
  const bool beats = fold == MINIMUM ? below(b.value, a.value, type) : below(a.value, b.value, type);
  const bool wins = a.value == b.value || (a_nan && b_nan) ? b.place() < a.place() : b_nan || beats;
  return {wins ? b.value : a.value, wins ? b.low : a.low, wins ? b.high : a.high};
}

extern "C" __global__ void __launch_bounds__(THREADS) find_extreme(const ReduceArgs args) {
  const Member me = join(args.teams);
  const int type = args.input.type;
  i64 row[2];
  locate(args.rows, me.row, row);
  Candidate best = {neutral(args.fold, type), ~0u, ~0u};
  // A run past the row's end repeats an earlier one, which changes nothing.
  each_batch<1, true>(args, me, row[1], [&](Number (&values)[RUNS], const i64 (&offsets)[RUNS], const i64 (&places)[RUNS], int) {
    UNROLL for (int r = 0; r < RUNS; r++) {
      const u64 place = args.earlier_places ? args.earlier_places[offsets[r]] : places[r];
      best = better(best, {values[r], u32(place), u32(place >> 32)}, args.fold, type);
    }
  });
  best = share(me, best, [&](const Candidate& a, const Candidate& b) { return better(a, b, args.fold, type); });
  if (me.rank || me.row >= args.rows.count) return;
  const i64 offset = row[0] + blockIdx.y * args.part_stride;
  if (args.output.at) store_one(args.output, offset, best.value);
  store_index(args.places, offset, best.place());
}

// Mirrored by `ScanArgs` in the runtime.
struct ScanArgs {
  Walk<3> rows;  // in the output, the input and the carries
  Data output, input;
  const Number* carries;  // optional: for each part, the fold of the row up to its end
  i64 length, part_length, output_stride, input_stride, carry_stride;
  Teams teams;
  int fold, unused;
};

// Each member folds RUNS consecutive elements, and the team then passes the totals along.
extern "C" __global__ void __launch_bounds__(THREADS) scan(const ScanArgs args) {
  __shared__ Number totals[THREADS];
  const Member me = join(args.teams);
  const int type = args.input.type;
  const auto combine = [&](Number a, Number b) { return folded(args.fold, type, a, b); };
  const bool idle = me.row >= args.rows.count;
  i64 row[3];
  locate(args.rows, idle ? 0 : me.row, row);
  const i64 begin = blockIdx.y * args.part_length, end = min(begin + args.part_length, args.length);
  Number carry = blockIdx.y ? args.carries[row[2] + (blockIdx.y - 1) * args.carry_stride] : neutral(args.fold, type);
  for (i64 start = begin; start < end; start += RUNS * me.size) {
    // Only the last round runs past the end, and what lies there reaches no element that is stored.
    const i64 first = start + RUNS * me.rank;
    i64 offsets[RUNS];
    UNROLL for (int r = 0; r < RUNS; r++) offsets[r] = row[1] + min(first + r, end - 1) * args.input_stride;
    Number values[RUNS];
    load_runs<1>(args.input, offsets, values);
    UNROLL for (int r = 1; r < RUNS; r++) values[r] = combine(values[r - 1], values[r]);
    Number before = carry, total = values[RUNS - 1];
    for (u32 reach = 1; me.size > 1; reach *= 2) {
      __syncthreads();
      totals[threadIdx.x] = total;
      __syncthreads();
      if (reach == me.size) {
        if (me.rank) before = combine(carry, totals[threadIdx.x - me.step]);
        total = totals[threadIdx.x + (me.size - 1 - me.rank) * me.step];
        break;
      }
      if (me.rank >= reach) total = combine(totals[threadIdx.x - reach * me.step], total);
    }
    carry = combine(carry, total);
    UNROLL for (int r = 0; r < RUNS; r++)
      if (!idle && first + r < end) store_one(args.output, row[0] + (first + r) * args.output_stride, combine(before, values[r]));
  }
}
