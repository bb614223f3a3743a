// Small weights (blocks.h) with no matrix unit: their products with a few rows, in f32, and their expansion to floats.
//
// Layouts: a row is consecutive elements, aligned to 16 bytes, and is whole pairs of runs. The rows, the output and the
// ending (ending.h) have a type that the kernel is told as it runs.
// Tile: a team of up to a block's threads shares the depth of some lines, for one or two rows. A thread holds a pair of
// runs of the rows in registers, and takes that pair of each line in turn, with the loads of a few more in flight.
// Speed: one row is bound by reading the matrix once, and more by multiply-adds. Expansion is bound by its writes.
#include "blocks.h"
#include "ending.h"

constexpr int THREAD_BITS = 7, THREADS = 1 << THREAD_BITS, EXPANDED_PIECES = 2;

// The blocks that a compute unit's registers must hold. AMD's compiler would spill for more.
#ifdef __CUDA_ARCH__
constexpr int RESIDENT = FORMAT == PLAIN ? 2 : 4;
#else
constexpr int RESIDENT = 2;
#endif

// A thread keeps this many sums in LDS: one for each row of each of its team's lines.
constexpr int MOST_SUMS = 32;

// Keeps the loads so far where they are. The compilers would move them to their first use.
DEVICE void hold_loads() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
  keep_order();
}

template <class Body> DEVICE void with_float_type(int type, Body body) {
  if (FORMAT == PLAIN) body(T());
  else if (type == F32) body(float());
  else if (type == F16) body(f16());
  else body(bf16());
}

// Mirrored by `MatvecArgs` in the runtime.
struct MatvecArgs {
  EndingArgs ending;
  const void* input;
  const u8* matrices;
  const u32* choices;  // for each batch, which matrix; or null, for its own
  Scales scales;
  i64 batch_stride, row_stride, matrix_bytes;
  u32 line_bytes;
  int type;
  u32 batches, pairs;
  u32 row_groups, line_groups;
  u32 team_bits, team_lines;  // at least 2, and a multiple of the lines in flight
  u32 first_block, unused;
};

// The first row and line of a team. Teams past the end have a batch that is too.
template <int ROWS> DEVICE RunPlace place_of(const MatvecArgs& args, u32 team_in_block) {
  const u32 team = (args.first_block + blockIdx.x) * (THREADS >> args.team_bits) + team_in_block;
  const u32 group = ROWS == 1 ? team : team / args.row_groups, batch = group < args.line_groups ? 0 : group / args.line_groups;
  return {batch, ROWS == 1 ? 0 : int(team - group * args.row_groups) * ROWS, int((group - batch * args.line_groups) * args.team_lines)};
}

DEVICE float rounded_to(int type, float value) {
  with_float_type(type, [&](auto tag) { value = rounded<decltype(tag)>(value); });
  return value;
}

// `end_run`, for one value.
DEVICE void end_value(const EndingArgs& args, int type, const RunPlace& place, float value) {
  const auto element = [&](const Matrices& all, auto tag) {
    return reinterpret_cast<decltype(tag)*>(all.start) + place.batch * all.batch_stride + place.row * all.row_stride + place.column;
  };
  float bias = 0.f, gate = 0.f, residual = 0.f;
  with_float_type(type, [&](auto tag) {
    if (args.bias.start) bias = widen(*element(args.bias, tag));
    if (args.gate.start) gate = widen(*element(args.gate, tag));
    if (args.residual.start) residual = widen(*element(args.residual, tag));
  });
  if (args.bias.start) value = rounded_to(type, value) + bias;
  if (args.activation) {
    const float x = rounded_to(type, value);
    value = args.activation == 1 ? relu(x) : args.activation == 2 ? silu(x) : args.activation == 3 ? gelu(x) : gelu_tanh(x);
  }
  if (args.gate.start) value = rounded_to(type, value) * gate;
  if (args.residual.start) value = rounded_to(type, value) + residual;
  with_float_type(type, [&](auto tag) { narrow(settled(value), *element(args.output, tag)); });
}

// Each thread's sum for each line and row. The extra floats keep the threads that add them up out of each other's banks.
constexpr int SHARERS = 4;
typedef float Parts[THREADS + 4 * SHARERS];

template <int ROWS> DEVICE void finish(const MatvecArgs& args, const Parts* parts) {
  const u32 team = 1 << args.team_bits, owner_bits = THREAD_BITS - args.team_bits, sums = args.team_lines * ROWS << owner_bits;
  _Pragma("unroll 1") for (u32 first = 0; first < sums; first += THREADS / SHARERS) {
    const u32 index = first + threadIdx.x / SHARERS, owner = index & ((1 << owner_bits) - 1), which = index >> owner_bits;
    float sum = 0.f, four[4];
    _Pragma("unroll 4") for (u32 member = threadIdx.x % SHARERS * 4; member < team && index < sums; member += SHARERS * 4) {
      load_values(parts[which] + owner * team + member, four);
      sum += (four[0] + four[1]) + (four[2] + four[3]);
    }
    UNROLL for (int span = SHARERS / 2; span > 0; span /= 2) sum += shuffle_xor(sum, span);
    if (threadIdx.x % SHARERS || index >= sums) continue;
    RunPlace place = place_of<ROWS>(args, owner);
    place.row += which % ROWS, place.column += which / ROWS;
    if (place.batch < args.batches && place.row < args.ending.rows && place.column < args.ending.columns)
      end_value(args.ending, args.type, place, sum);
  }
}

// One run of each row.
template <int ROWS> struct RowRuns {
  float values[ROWS][RUN_VALUES], totals[ROWS];

  // The scale and the shift apply to the run's sum, and not to each value.
  METHOD void add_codes(float (&sums)[ROWS], const Run& run) const {
    float dots[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) dots[r] = 0.f;
    UNROLL for (int i = 0; i < RUN_VALUES; i++)
      UNROLL for (int r = 0; r < ROWS; r++) dots[r] = fmaf(byte_value(run.codes.at[i / 4], i % 4), values[r][i], dots[r]);
    const float shift = fmaf(-OFFSET, run.scale, run.shift);
    UNROLL for (int r = 0; r < ROWS; r++) sums[r] = fmaf(run.scale, dots[r], fmaf(shift, totals[r], sums[r]));
  }

  METHOD void add_values(float (&sums)[ROWS], const float (&weights)[RUN_VALUES]) const {
    UNROLL for (int i = 0; i < RUN_VALUES; i++)
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] = fmaf(weights[i], values[r][i], sums[r]);
  }
};

template <int ROWS>
DEVICE void add_pair(float (&sums)[ROWS], const MatvecArgs& args, const RowRuns<ROWS> (&rows)[2], const Fetched (&fetched)[2],
                     const RunNumber (&numbers)[2], float scale) {
  UNROLL for (int n = 0; n < 2; n++) {
    const Run run = decode(n ? second_of<PAIR_BIT>(fetched[0], fetched[1]) : fetched[0], numbers[n], args.scales.start ? scale : 1.f);
    float weights[RUN_VALUES];
    if constexpr (FORMAT == PLAIN) {
      UNROLL for (int i = 0; i < RUN_VALUES; i++) weights[i] = widen(fetched[n].plain.at[i]);
    } else if constexpr (FP8) {
      UNROLL for (int w = 0; w < 4; w++) values_of<true>(run, w, weights + 4 * w);
      // Every type holds an fp8 value that has no scale.
      with_float_type(args.scales.start ? args.type : F32, [&](auto tag) {
        UNROLL for (float& weight : weights) weight = rounded<decltype(tag)>(weight);
      });
    }
    FORMAT == PLAIN || FP8 ? rows[n].add_values(sums, weights) : rows[n].add_codes(sums, run);
  }
}

template <int ROWS> DEVICE void matvec(const MatvecArgs& args) {
  constexpr u32 TURN_BYTES = 2 * THREADS / BLOCK_RUNS * BLOCK_BYTES, APART = RUN_VALUES << PAIR_BIT;
  constexpr int AHEAD = 4 / ROWS;
  __shared__ __align__(16) Parts parts[MOST_SUMS];
  const RunPlace first = place_of<ROWS>(args, threadIdx.x >> args.team_bits);
  const u32 batch = at_most(first.batch, args.batches - 1), member = threadIdx.x & ((1 << args.team_bits) - 1);
  const RunNumber numbers[2] = {run_of<PAIR_BIT>(at_most(member, args.pairs - 1), 0), run_of<PAIR_BIT>(at_most(member, args.pairs - 1), 1)};
  const u8* blocks = args.matrices + (args.choices ? args.choices[batch] : batch) * args.matrix_bytes + numbers[0].block() * BLOCK_BYTES;

  // No load is conditional, since AMD's compiler would wait for it at once.
  const float* line_scales = args.scales.start ? args.scales.start : reinterpret_cast<const float*>(args.matrices);
  Fetched fetched[AHEAD][2];
  float scales[AHEAD];
  const auto fetch_line = [&](int slot, u32 team_line) {
    const u32 line = at_most(first.column + team_line, args.ending.columns - 1);
    UNROLL for (int n = 0; n < 2; n++) fetched[slot][n] = fetch(blocks + u64(line) * args.line_bytes + n / BLOCK_RUNS * BLOCK_BYTES, numbers[n]);
    scales[slot] = FP8 ? line_scales[line * args.scales.stride] : 1.f;
    hold_loads();
  };
  UNROLL for (int slot = 0; slot < AHEAD; slot++) fetch_line(slot, slot);
  _Pragma("unroll 1") for (u32 line = 0; line < args.team_lines; line += AHEAD)
    UNROLL for (int i = 0; i < AHEAD * ROWS; i++) parts[line * ROWS + i][threadIdx.x] = 0.f;

  // A team that is smaller than its block has one turn. A wave stays together, and its spare lanes keep their sums.
  _Pragma("unroll 1") for (u32 pair = member; pair - member % WAVE < args.pairs; pair += THREADS) {
    const u32 k = run_of<PAIR_BIT>(at_most(pair, args.pairs - 1), 0).whole() * RUN_VALUES;
    RowRuns<ROWS> rows[2];
    with_float_type(args.type, [&](auto tag) {
      const auto* start = static_cast<const decltype(tag)*>(args.input) + batch * args.batch_stride + k;
      UNROLL for (int i = 0; i < 2 * ROWS; i++)
        load_values(start + at_most(first.row + i / 2, args.ending.rows - 1) * args.row_stride + i % 2 * APART, rows[i % 2].values[i / 2]);
    });
    UNROLL for (int i = 0; i < 2 * ROWS; i++) {
      float total = 0.f;
      UNROLL for (float value : rows[i % 2].values[i / 2]) total += value;
      rows[i % 2].totals[i / 2] = total;
    }
    _Pragma("unroll 1") for (u32 line = 0; line < args.team_lines; line += AHEAD) {
      // After a turn's last lines come the next turn's first. After the last turn's, they are fetched again for nothing.
      const bool last = line + AHEAD == args.team_lines, turns = last && pair + THREADS < args.pairs;
      const u32 next = turns ? 0 : last ? line : line + AHEAD;
      blocks += turns ? TURN_BYTES : 0;
      UNROLL for (int slot = 0; slot < AHEAD; slot++) {
        float sums[ROWS] = {};
        add_pair(sums, args, rows, fetched[slot], numbers, scales[slot]);
        UNROLL for (int r = 0; r < ROWS; r++) parts[(line + slot) * ROWS + r][threadIdx.x] += pair < args.pairs ? sums[r] : 0.f;
        fetch_line(slot, next + slot);
      }
    }
  }
  lds_barrier();
  finish<ROWS>(args, parts);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) matvec_one(const MatvecArgs args) { matvec<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) matvec_two(const MatvecArgs args) { matvec<2>(args); }

#if FORMAT

// Mirrored by `ExpandArgs` in the runtime. A piece is half of a run.
struct ExpandArgs {
  const u8* blocks;
  void* output;
  Scales scales;
  u32 pieces, line_pieces;
  int type;
  u32 gap;  // the pieces of the output between one line and the next
};

extern "C" __global__ void __launch_bounds__(THREADS) expand(const ExpandArgs args) {
  const auto piece_of = [&](int i) { return (blockIdx.x * EXPANDED_PIECES + i) * THREADS + threadIdx.x; };
  Fetched fetched[EXPANDED_PIECES];
  UNROLL for (int i = 0; i < EXPANDED_PIECES; i++) {
    const u32 run = at_most(piece_of(i), args.pieces - 1) / 2;
    fetched[i] = fetch(args.blocks + u64(run / BLOCK_RUNS) * BLOCK_BYTES, {run});
  }
  UNROLL for (int i = 0; i < EXPANDED_PIECES; i++) {
    const u32 piece = piece_of(i);
    if (piece >= args.pieces) return;
    Run run = decode(fetched[i], {piece / 2}, FP8 ? args.scales.of(piece / args.line_pieces) : 1.f);
    const u32 late = -(piece % 2);
    UNROLL for (int w = 0; w < 2; w++) run.codes.at[w] = (run.codes.at[w + 2] & late) | (run.codes.at[w] & ~late);
    float values[8];
    UNROLL for (int w = 0; w < 2; w++) values_of<true>(run, w, values + 4 * w);
    const u64 place = args.gap ? piece + u64(piece / args.line_pieces) * args.gap : piece;
    with_float_type(args.type, [&](auto tag) { store_values(static_cast<decltype(tag)*>(args.output) + place * 8, values); });
  }
}

#endif
