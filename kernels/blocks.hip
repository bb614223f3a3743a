// Matrices whose lines are stored as blocks: their products with a few rows, and their expansion to floats. FORMAT is
// one of GGUF's block formats, or PLAIN for lines of T.
//
// Layouts: a line is consecutive blocks, and a row consecutive elements of T, aligned to 16 bytes. In every format, 16
// consecutive values (a run) share a scale and a shift, and their codes come from 16 consecutive bytes.
// Tile: a team of up to a wave's lanes shares the runs of LINES lines, for one or four rows. Expansion takes a thread
// for each run.
// Speed: bound by reading the matrix once. Each load from a row serves LINES lines, which keeps it within the cache's
// bandwidth.
#include "values.h"

constexpr int THREADS = 128, LINES = 4, RUN = 16;

// GGUF's own type numbers, which `BlockFormat` in the runtime has too.
enum { PLAIN = 0, Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K };

// A value is `codes[i] * scale + shift`.
struct Run { float codes[RUN], scale, shift; };
constexpr bool SHIFTS = FORMAT == Q4_1 || FORMAT == Q5_1 || FORMAT == Q2_K || FORMAT == Q4_K || FORMAT == Q5_K;

// Sixteen bytes of a block, which is aligned only as far as its size allows.
template <class Unit> struct alignas(BLOCK_BYTES % 16 ? sizeof(Unit) : 16) Bytes { Unit at[16 / sizeof(Unit)]; };

// The `bits` bits from `first` on, of each of 16 bytes.
DEVICE Words<4> fields(const u8* from, int first, int bits) {
  Words<4> words = BLOCK_BYTES % 4 ? bits_as<Words<4>>(load_as<Bytes<u16>>(from)) : bits_as<Words<4>>(load_as<Bytes<u32>>(from));
  UNROLL for (int w = 0; w < 4; w++) words.at[w] = words.at[w] >> first & 0x01010101u * ((1 << bits) - 1);
  return words;
}

// Each of 16 bits, in a byte of its own.
DEVICE Words<4> flags(const u8* from) {
  const u32 bits = load_as<u16>(from);
  Words<4> words;
  UNROLL for (int w = 0; w < 4; w++) words.at[w] = (bits >> 4 * w & 15) * 0x00204081u & 0x01010101u;
  return words;
}

DEVICE Words<4> joined(Words<4> low, const Words<4>& high, int low_bits) {
  UNROLL for (int w = 0; w < 4; w++) low.at[w] |= high.at[w] << low_bits;
  return low;
}

// Signed bytes, counted from -128.
DEVICE Words<4> raised(const u8* from) {
  Words<4> words = fields(from, 0, 8);
  UNROLL for (int w = 0; w < 4; w++) words.at[w] ^= 0x80808080u;
  return words;
}

DEVICE float half_at(const u8* from) { return widen(load_as<f16>(from)); }

// Each byte less `zero`. A byte in the last bits of 2^23 is already a float, and conversions are slower than sums.
DEVICE Run make_run(const Words<4>& bytes, int zero, float scale, float shift = 0.f) {
  Run run;
  UNROLL for (int i = 0; i < RUN; i++)
    run.codes[i] = bits_as<float>(0x4b000000u | (bytes.at[i / 4] >> i % 4 * 8 & 0xff)) - float((1 << 23) + zero);
  run.scale = scale;
  run.shift = shift;
  return run;
}

// Q4_K and Q5_K hold a 6-bit scale and minimum for each eighth of a block. The last four borrow the top bits of the rest.
DEVICE Run make_eighth_run(const Words<4>& bytes, const u8* block, int eighth) {
  const u8* packed = block + 4 + eighth % 4;
  const int a = packed[0], b = packed[4], both = packed[8];
  const int scale = eighth < 4 ? a & 63 : (both & 15) | a >> 6 << 4, least = eighth < 4 ? b & 63 : both >> 4 | b >> 6 << 4;
  return make_run(bytes, 0, half_at(block) * scale, -half_at(block + 2) * least);
}

DEVICE Run read_run(const u8* line, u64 index) {
  constexpr u32 RUNS = BLOCK_VALUES / RUN;
  const u8* block = line + index / RUNS * BLOCK_BYTES;
  // Blocks of 256 values are laid out in pairs of runs, and `side` is this run's place among a pair's 32 bytes.
  const int r = index % RUNS, pair = r / 2, side = r % 2 * 16;
  if constexpr (FORMAT == Q4_0) {
    return make_run(fields(block + 2, 4 * r, 4), 8, half_at(block));
  } else if constexpr (FORMAT == Q4_1) {
    return make_run(fields(block + 4, 4 * r, 4), 0, half_at(block), half_at(block + 2));
  } else if constexpr (FORMAT == Q5_0) {
    return make_run(joined(fields(block + 6, 4 * r, 4), flags(block + 2 + 2 * r), 4), 16, half_at(block));
  } else if constexpr (FORMAT == Q5_1) {
    const Words<4> bytes = joined(fields(block + 8, 4 * r, 4), flags(block + 4 + 2 * r), 4);
    return make_run(bytes, 0, half_at(block), half_at(block + 2));
  } else if constexpr (FORMAT == Q8_0 || FORMAT == Q8_1) {
    return make_run(raised(block + BLOCK_BYTES - 32 + side), 128, half_at(block));
  } else if constexpr (FORMAT == Q2_K) {
    const Words<4> bytes = fields(block + 16 + pair / 4 * 32 + side, pair % 4 * 2, 2);
    return make_run(bytes, 0, half_at(block + 80) * (block[r] & 15), -half_at(block + 82) * (block[r] >> 4));
  } else if constexpr (FORMAT == Q3_K) {
    const Words<4> low = fields(block + 32 + pair / 4 * 32 + side, pair % 4 * 2, 2);
    const int scale = (block[96 + r % 8] >> r / 8 * 4 & 15) | (block[104 + r % 4] >> r / 4 * 2 & 3) << 4;
    return make_run(joined(low, fields(block + side, pair, 1), 2), 4, half_at(block + 108) * (scale - 32));
  } else if constexpr (FORMAT == Q4_K) {
    return make_eighth_run(fields(block + 16 + pair / 2 * 32 + side, pair % 2 * 4, 4), block, pair);
  } else if constexpr (FORMAT == Q5_K) {
    const Words<4> low = fields(block + 48 + pair / 2 * 32 + side, pair % 2 * 4, 4);
    return make_eighth_run(joined(low, fields(block + 16 + side, pair, 1), 4), block, pair);
  } else if constexpr (FORMAT == Q6_K) {
    const Words<4> low = fields(block + pair / 4 * 64 + pair % 2 * 32 + side, pair / 2 % 2 * 4, 4);
    const Words<4> high = fields(block + 128 + pair / 4 * 32 + side, pair % 4 * 2, 2);
    return make_run(joined(low, high, 4), 32, half_at(block + 208) * load_as<signed char>(block + 192 + r));
  } else if constexpr (FORMAT == Q8_K) {
    return make_run(raised(block + 4 + r * 16), 128, load_as<float>(block));
  } else {
    Run run = {{}, 1.f, 0.f};
    load_values(reinterpret_cast<const T*>(block), run.codes);
    return run;
  }
}

// Mirrored by `MatvecArgs` in the runtime.
struct MatvecArgs {
  const T* input;
  const u8* matrices;
  const u32* choices;  // for each batch, which matrix; or null, for its own
  T* output;           // [batch][row][line]
  i64 batch_stride, row_stride;
  i64 matrix_bytes, line_bytes;
  u32 batches, rows, lines, runs;
  u32 team;  // a power of two
  u32 first_block;
};

DEVICE u32 at_most(u32 value, u32 last) { return value < last ? value : last; }

// Teams past the end repeat the last one's reads, since every lane takes part in the shuffles.
template <int ROWS> DEVICE void matvec(const MatvecArgs& args) {
  const u32 row_groups = (args.rows + ROWS - 1) / ROWS, line_groups = (args.lines + LINES - 1) / LINES;
  const u32 team = (args.first_block + blockIdx.x) * (THREADS / args.team) + threadIdx.x / args.team;
  const u32 member = threadIdx.x % args.team, first_row = team % row_groups * ROWS;
  const u32 first_line = team / row_groups % line_groups * LINES, own_batch = team / row_groups / line_groups;
  const u32 batch = at_most(own_batch, args.batches - 1), matrix = args.choices ? args.choices[batch] : batch;

  const u8* lines[LINES];
  const T* rows[ROWS];
  UNROLL for (int l = 0; l < LINES; l++)
    lines[l] = args.matrices + matrix * args.matrix_bytes + at_most(first_line + l, args.lines - 1) * args.line_bytes;
  UNROLL for (int r = 0; r < ROWS; r++)
    rows[r] = args.input + batch * args.batch_stride + at_most(first_row + r, args.rows - 1) * args.row_stride;

  float sums[ROWS][LINES] = {};
  _Pragma("unroll 1") for (u32 index = member; index < args.runs; index += args.team) {
    Run runs[LINES];
    UNROLL for (int l = 0; l < LINES; l++) runs[l] = read_run(lines[l], index);
    UNROLL for (int r = 0; r < ROWS; r++) {
      float values[RUN], total = 0.f;
      load_values(rows[r] + index * RUN, values);
      UNROLL for (int i = 0; i < RUN; i++) total += values[i];
      UNROLL for (int l = 0; l < LINES; l++) {
        float dot = 0.f;
        UNROLL for (int i = 0; i < RUN; i++) dot = fmaf(runs[l].codes[i], values[i], dot);
        sums[r][l] = fmaf(runs[l].scale, dot, SHIFTS ? fmaf(runs[l].shift, total, sums[r][l]) : sums[r][l]);
      }
    }
  }
  for (int span = args.team / 2; span > 0; span /= 2)
    UNROLL for (int i = 0; i < ROWS * LINES; i++) sums[i / LINES][i % LINES] += shuffle_xor(sums[i / LINES][i % LINES], span);

  if (member != 0 || own_batch != batch) return;
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int l = 0; l < LINES; l++)
      if (first_row + r < args.rows && first_line + l < args.lines)
        narrow(sums[r][l], args.output[(i64(batch) * args.rows + first_row + r) * args.lines + first_line + l]);
}

extern "C" __global__ void __launch_bounds__(THREADS) matvec_one(const MatvecArgs args) { matvec<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) matvec_four(const MatvecArgs args) { matvec<4>(args); }

// Mirrored by `ExpandArgs` in the runtime.
struct ExpandArgs {
  const u8* blocks;
  void* output;
  u64 runs;
  u32 type, first_block;
};

extern "C" __global__ void __launch_bounds__(THREADS) expand(const ExpandArgs args) {
  const u64 index = (u64(args.first_block) + blockIdx.x) * THREADS + threadIdx.x;
  if (index >= args.runs) return;
  Run run = read_run(args.blocks, index);
  UNROLL for (int i = 0; i < RUN; i++) run.codes[i] = SHIFTS ? fmaf(run.codes[i], run.scale, run.shift) : run.codes[i] * run.scale;
  if (args.type == F32) store_values(static_cast<float*>(args.output) + index * RUN, run.codes);
  else if (args.type == F16) store_values(static_cast<f16*>(args.output) + index * RUN, run.codes);
  else store_values(static_cast<bf16*>(args.output) + index * RUN, run.codes);
}
