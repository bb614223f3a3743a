// Products of rows of T with small weights (blocks.h), which are widened in registers on their way to the matrix unit.
// Nothing is packed. With PLAIN, both operands are pairs of E4M3 instead, and go to the unit as they are (fp8.h).
//
// Layouts: rows are consecutive and aligned. The weights are the tile's left operand and the rows its right one, so the
// sums are turned as they leave through LDS. A lane takes whole runs of its lines, and reads the same runs of the rows.
// Tile: a wave makes ROW_TILES * 32 rows of LINE_TILES * 16 lines, a round of the depth at a time. WAVES_ACROSS waves share the
// rows through STAGES buffers of LDS. With no stages, WAVES_DEEP waves share the depth, and read their few rows directly.
// Speed: bound by the matrix unit, or with few rows by widening and by reading the weights once.
#include "blocks.h"
#include "tile.h"

constexpr int THREADS = WAVES_ACROSS * WAVES_DEEP * WAVE;

#include "ending.h"
#include "panel.h"
#if ROWS_IN_FP8
#include "fp8.h"
#endif

constexpr int BLOCK_ROWS = ROW_TILES * TILE_COLUMNS, BLOCK_LINES = WAVES_ACROSS * LINE_TILES * TILE_ROWS;
// Consecutive blocks go down this many rows of blocks before they go across, so that they share operands in the cache.
constexpr u32 BAND = 16;

// In a step, a lane holds STEP_WORDS of each of its lines and rows, and GROUPS of lanes make up the depth.
constexpr int STEP_WORDS = Left::WORDS / LANE_ROWS, GROUPS = DEPTH / 2 / STEP_WORDS;
constexpr int OWN_LINES = LINE_TILES * LANE_ROWS, OWN_ROWS = Right::WORDS / STEP_WORDS;
constexpr int ROUND_RUNS = GROUPS == 4 ? 8 : 4, OWN_RUNS = ROUND_RUNS / GROUPS, ROUND = ROUND_RUNS * RUN_VALUES;
// A slice is the words of a run that are read and multiplied together.
constexpr int SLICE_WORDS = STEP_WORDS < 4 ? 4 : STEP_WORDS, SLICES = RUN_VALUES / 2 / SLICE_WORDS;
// A pair lies within a round. Where its runs share no bytes, neighbouring lanes take neighbouring runs.
constexpr int ROUND_BIT = FORMAT == PLAIN || FP8 || FORMAT == Q8_K || PAIR_BIT == 2 ? ROUND_RUNS / 4 : PAIR_BIT;

typedef Panel<BLOCK_ROWS, ROUND, ALONG, true> RowPanel;
typedef Words<SLICE_WORDS> Slice;

// Each eight rows of the sums start further along the banks.
constexpr int SKEW = TILE_ROWS / LANE_ROWS;
DEVICE int sum_index(int row, int line) { return row * BLOCK_LINES + row / RUN * SKEW + line; }

union alignas(16) Lds {
  T stages[STAGES ? STAGES : 1][STAGES ? RowPanel::SIZE : PIECE];
  float sums[WAVES_DEEP][TILE_COLUMNS * BLOCK_LINES + TILE_COLUMNS / RUN * SKEW];
};

// Mirrored by `WidenedArgs` in the runtime.
struct WidenedArgs {
  EndingArgs ending;  // whose batches follow each other in `input`
  const T* input;
  i64 row_stride;
  const u8* weights;
  Scales scales, row_scale;
  u32 line_bytes, rows, runs;
  u32 row_blocks, line_blocks, first_block;
};

// Where a block and one of its waves work.
struct Share {
  u32 row, line, across, deep;

  METHOD Share(const WidenedArgs& args) {
    const u32 block = args.first_block + blockIdx.x, band = block / (BAND * args.line_blocks), at = block % (BAND * args.line_blocks);
    const u32 height = at_most(args.row_blocks - band * BAND, BAND), index = wave();
    row = (band * BAND + at % height) * BLOCK_ROWS, line = at / height * BLOCK_LINES;
    across = index % WAVES_ACROSS, deep = index / WAVES_ACROSS % WAVES_DEEP;
  }

  // The lane's line, counted from the block's first.
  METHOD int own_line(int l) const { return (across * LINE_TILES + l / LANE_ROWS) * TILE_ROWS + lane_row(l % LANE_ROWS); }
};

// The lane's n-th run of a round. On NVIDIA half of the lanes start with a pair's second, or they would meet in LDS's banks.
DEVICE RunNumber own_run(u32 round, int n) {
  const u32 group = MATRIX == MMA ? lane() % 4 : Left::slot() / 16, swapped = MATRIX == MMA && STAGES && ROUND_BIT < 2 ? group / 2 : 0;
  return run_of<ROUND_BIT>(round * (ROUND_RUNS / 2) + group * (OWN_RUNS / 2) + n / 2, n % 2 ^ swapped);
}

// Two weights in one word. Those of fp8 round to nearest even, as a cast does. Their NaNs have no low bits to carry.
DEVICE u32 round_two(float low, float high) {
  if (!FP8 || DTYPE == F16 || MATRIX == MMA) return round_operands(low, high);
  const auto raised = [](float x) { return bits_as<u32>(x) + 0x7fffu + (bits_as<u32>(x) >> 16 & 1); };
  return high_halves(raised(low), raised(high));
}

// A lane's part of its wave's lines.
struct Weights {
  const u8* corner;
  u32 offsets[OWN_LINES];
  float scales[OWN_LINES];
  Fetched fetched[OWN_RUNS][OWN_LINES];
  Run runs[OWN_LINES];
  Words<RUN_VALUES / 2> pairs[OWN_LINES];

  METHOD Weights(const WidenedArgs& args, const Share& share) : corner(args.weights + u64(share.line) * args.line_bytes) {
    UNROLL for (int l = 0; l < OWN_LINES; l++) {
      const u32 line = at_most(share.own_line(l), args.ending.columns - 1 - share.line);
      const float scale = FP8 ? args.scales.of(share.line + line) : 1.f;
      offsets[l] = line * args.line_bytes, scales[l] = scale == scale ? scale : bits_as<float>(0x7fc00000u);
    }
  }

  // Runs past the end of a line repeat its last block.
  METHOD void fetch_round(const WidenedArgs& args, u32 round) {
    UNROLL for (int n = 0; n < OWN_RUNS; n++) {
      const RunNumber run = own_run(round, n);
      const u32 block = at_most(run.block(), args.runs / BLOCK_RUNS - 1);
      UNROLL for (int l = 0; l < OWN_LINES; l++) fetched[n][l] = fetch(corner + (offsets[l] + block * BLOCK_BYTES), run);
    }
  }

  // Makes the n-th run the current one. After the last, the next round may be fetched.
  METHOD void take(u32 round, int n) {
    UNROLL for (int l = 0; l < OWN_LINES; l++) {
      const Fetched own = n % 2 ? second_of<ROUND_BIT>(fetched[n & ~1][l], fetched[n][l]) : fetched[n][l];
      if constexpr (ROWS_IN_FP8) pairs[l] = bits_as<Words<RUN_VALUES / 2>>(own.plain);
      else runs[l] = decode(own, own_run(round, n), scales[l]);
    }
  }

  METHOD Slice slice(int l, int s) const {
    Slice slice;
    UNROLL for (int w = 0; w < SLICE_WORDS; w += 2) {
#if ROWS_IN_FP8
      UNROLL for (int i = 0; i < 2; i++) slice.at[w + i] = native_fp8(pairs[l].at[s * SLICE_WORDS + w + i]);
#else
      float values[4];
      values_of<false>(runs[l], (s * SLICE_WORDS + w) / 2, values);
      UNROLL for (int i = 0; i < 2; i++) slice.at[w + i] = round_two(values[2 * i], values[2 * i + 1]);
#endif
    }
    return slice;
  }

  // Adds the current run. `read(tile, i, s)` gives a slice of the lane's i-th row of a tile.
  template <class Read> METHOD void add_to(Sums (&sums)[ROW_TILES][LINE_TILES], Read read) const {
    UNROLL for (int s = 0; s < SLICES; s++) {
      Slice lines[OWN_LINES], next[OWN_ROWS];
      UNROLL for (int i = 0; i < OWN_ROWS; i++) next[i] = read(0, i, s);
      UNROLL for (int l = 0; l < OWN_LINES; l++) lines[l] = slice(l, s);
      UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
        Slice rows[OWN_ROWS];
        UNROLL for (int i = 0; i < OWN_ROWS; i++) {
          rows[i] = next[i];
          if (tile + 1 < ROW_TILES) next[i] = read(tile + 1, i, s);
        }
        UNROLL for (int first = 0; first < SLICE_WORDS; first += STEP_WORDS)
          UNROLL for (int j = 0; j < LINE_TILES; j++) {
            Left left;
            Right right;
            UNROLL for (int w = 0; w < Left::WORDS; w++) left.words.at[w] = lines[j * LANE_ROWS + w % LANE_ROWS].at[first + w / LANE_ROWS];
            UNROLL for (int w = 0; w < Right::WORDS; w++) right.words.at[w] = rows[w / STEP_WORDS].at[first + w % STEP_WORDS];
#if ROWS_IN_FP8
            multiply_fp8(sums[tile][j], left, right);
#else
            multiply(sums[tile][j], left, right);
#endif
          }
        if (STAGES) keep_order();
      }
    }
  }
};

// The last round, which may be ragged, goes first. The loop then stages only whole ones.
DEVICE void add_staged(Sums (&sums)[ROW_TILES][LINE_TILES], Lds& lds, const WidenedArgs& args, const Share& share) {
  constexpr int LEAD = larger(STAGES - 1, 1), APART = TILE_COLUMNS / OWN_ROWS;
  const int depth = args.runs * RUN_VALUES, rounds = (depth + ROUND - 1) / ROUND, ragged = (rounds - 1) * ROUND;
  const auto rows_from = [&](int k, int deep, bool wanted) -> Remainder {
    return {whole(args.input + share.row * args.row_stride) + k, args.row_stride, 1, int(args.rows - share.row), deep, wanted};
  };
  const auto rows_of = [&](int turn) { return rows_from(turn < rounds ? (turn - 1) * ROUND : 0, min(depth, ROUND), turn < rounds); };
  Weights weights(args, share);
  RowPanel panel;
  weights.fetch_round(args, rounds - 1);
  panel.start<true>(lds.stages[0], rows_from(ragged, depth - ragged, true));
  send_panels();
  panel.finish<true>(lds.stages[0], rows_from(ragged, depth - ragged, true));
  UNROLL for (int turn = 1; turn < LEAD; turn++) {
    panel.start<false>(lds.stages[turn], rows_of(turn));
    send_panels();
    panel.finish<false>(lds.stages[turn], rows_of(turn));
  }

  int reading = 0, writing = LEAD % larger(STAGES, 1), round = rounds - 1;
  _Pragma("unroll 1") for (int turn = 0; turn < rounds; round = turn++) {
    await_panels<LEAD - 1>();
    UNROLL for (int n = 0; n < OWN_RUNS; n++) {
      weights.take(round, n);
      if (n == 0) panel.start<false>(lds.stages[writing], rows_of(turn + LEAD)), send_panels();
      if (n == OWN_RUNS - 1) weights.fetch_round(args, turn), keep_order();
      const Place own = {MATRIX == MMA ? lane() / 4 : lane() % 16, int(own_run(0, n).whole()) * RUN_VALUES};
      weights.add_to(sums, [&](int tile, int i, int s) {
        return load_as<Slice>(RowPanel::In::at(lds.stages[reading], own, {tile * TILE_COLUMNS + i * APART, 2 * s * SLICE_WORDS}));
      });
      UNROLL for (int i = 0; i < ROW_TILES * LINE_TILES; i++) settle(sums[i / LINE_TILES][i % LINE_TILES]);
    }
    if (STAGES == 1) lds_barrier();
    panel.finish<false>(lds.stages[writing], rows_of(turn + LEAD));
    writing = reading, reading = reading + 1 >= STAGES ? 0 : reading + 1;
  }
}

DEVICE void add_directly(Sums (&sums)[ROW_TILES][LINE_TILES], const WidenedArgs& args, const Share& share) {
  const T* corner = args.input + share.row * args.row_stride;
  u32 offsets[ROW_TILES][OWN_ROWS];
  UNROLL for (int i = 0; i < ROW_TILES * OWN_ROWS; i++) {
    const int row = i / OWN_ROWS * TILE_COLUMNS + Right::place(Right::slot(), i % OWN_ROWS * 2 * STEP_WORDS).line;
    offsets[i / OWN_ROWS][i % OWN_ROWS] = at_most(row, args.rows - 1 - share.row) * u32(args.row_stride);
  }
  struct Rows { Slice at[ROW_TILES][OWN_ROWS][SLICES]; };
  const auto load_rows = [&](u32 round, int n) {
    const u32 k = at_most(own_run(round, n).whole(), args.runs - 1) * RUN_VALUES;
    Rows rows;
    UNROLL for (int i = 0; i < ROW_TILES * OWN_ROWS; i++)
      UNROLL for (int s = 0; s < SLICES; s++)
        rows.at[i / OWN_ROWS][i % OWN_ROWS][s] = load_as<Slice>(corner + (offsets[i / OWN_ROWS][i % OWN_ROWS] + k) + 2 * s * SLICE_WORDS);
    return rows;
  };
  Weights weights(args, share);
  weights.fetch_round(args, share.deep);
  Rows next = load_rows(share.deep, 0);
  _Pragma("unroll 1") for (u32 round = share.deep; round * ROUND_RUNS < args.runs; round += WAVES_DEEP)
    UNROLL for (int n = 0; n < OWN_RUNS; n++) {
      const Rows rows = next;
      weights.take(round, n);
      next = n + 1 < OWN_RUNS ? load_rows(round, n + 1) : load_rows(round + WAVES_DEEP, 0);
      if (n + 1 == OWN_RUNS) weights.fetch_round(args, round + WAVES_DEEP);
      keep_order();
      if (BLOCK_RUNS < ROUND_RUNS && own_run(round, n).whole() >= args.runs)
        UNROLL for (Run& past : weights.runs) past.scale = past.shift = 0.f;
      weights.add_to(sums, [&](int tile, int i, int s) { return rows.at[tile][i][s]; });
    }
}

DEVICE void deposit(Lds& lds, const Sums (&sums)[LINE_TILES], const WidenedArgs& args, const Share& share) {
  UNROLL for (int l = 0; l < OWN_LINES; l++) {
    float scale = 1.f;
#if ROWS_IN_FP8
    scale = args.scales.of(at_most(share.line + share.own_line(l), args.ending.columns - 1)) * (args.row_scale.of(0) * FP8_PRODUCT_UNIT);
#endif
    UNROLL for (int c = 0; c < LANE_RUNS; c++) {
      float* first = lds.sums[share.deep] + sum_index(lane_column(c), share.own_line(l));
      UNROLL for (int e = 0; e < RUN; e++) first[e * BLOCK_LINES] = sums[l / LANE_ROWS].get(l % LANE_ROWS, c, e) * scale;
    }
  }
}

DEVICE void end_tile(const Lds& lds, const WidenedArgs& args, const Share& share, int tile) {
  _Pragma("unroll 1") for (u32 index = threadIdx.x; index < TILE_COLUMNS * BLOCK_LINES / RUN; index += THREADS) {
    const u32 row = index / (BLOCK_LINES / RUN), line = index % (BLOCK_LINES / RUN) * RUN;
    const u32 of_all = share.row + tile * TILE_COLUMNS + row, height = args.ending.rows, batch = of_all < height ? 0 : of_all / height;
    const RunPlace place = {batch, int(of_all - batch * height), int(share.line + line)};
    if (of_all >= args.rows || place.column >= args.ending.columns) continue;
    const Terms terms = load_terms(args.ending, place);
    float run[RUN], part[RUN];
    load_values(lds.sums[0] + sum_index(row, line), run);
    UNROLL for (int deep = 1; deep < WAVES_DEEP; deep++) {
      load_values(lds.sums[deep] + sum_index(row, line), part);
      UNROLL for (int e = 0; e < RUN; e++) run[e] += part[e];
    }
    end_run(args.ending, place, terms, pack(run));
  }
}

LDS_SIZE(widened, Lds)
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) widened(const WidenedArgs args) {
  LDS(Lds, lds);
  const Share share(args);
  Sums sums[ROW_TILES][LINE_TILES];
  UNROLL for (int i = 0; i < ROW_TILES * LINE_TILES; i++) clear(sums[i / LINE_TILES][i % LINE_TILES]);
#if STAGES
  add_staged(sums, lds, args, share);
#else
  add_directly(sums, args, share);
#endif
  _Pragma("unroll 1") for (int tile = 0; tile < ROW_TILES; tile++) {
    await_panels<0>();
    UNROLL for (int i = 0; i < ROW_TILES; i++)
      if (i == tile) deposit(lds, sums[i], args, share);
    lds_barrier();
    end_tile(lds, args, share, tile);
  }
}
