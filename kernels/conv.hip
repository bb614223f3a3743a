// Dense convolution with stride 1 and a KERNEL x KERNEL filter (3, or 2 for the phases of a folded upsample), as an
// implicit GEMM.
//
// Layouts: input and output are channels last, with any pixel strides; the filter is packed.
// Tile: a block makes 16 x (WAVES_DOWN * ROWS) pixels of WAVES_ACROSS * 32 channels. A matrix tile's rows are 16
// pixels of one image row.
// Speed: bound by the matrix unit, because little else is left to do.
// - The input patch, halo included, enters LDS once for each chunk of channels and serves every tap. So the norm and
//   activation before the convolution (NORM, an activation's code, or -1) are cheap to apply on the way in.
// - A row read from LDS serves all the vertical taps from registers.
// - The filter goes from cache to registers, each wave reading only its own columns. That leaves one barrier a chunk.
//   With AHEAD it is read a step ahead.
// - Taps in time only lengthen the run of chunks: the patch goes on from the next frame's address.
// - With at most LIVE outputs, half of a tile's multiplies are dropped.
#include "results.h"

static_assert(LEAN || NORM < 0, "only a lean kernel has the registers for a GroupNorm");

constexpr int BLOCK_HEIGHT = WAVES_DOWN * ROWS, WAVE_ROWS = ROWS + KERNEL - 1;
constexpr int PATCH_WIDTH = TILE_ROWS + KERNEL - 1, PATCH_HEIGHT = BLOCK_HEIGHT + KERNEL - 1;
constexpr int PATCH_PITCH = PATCH_WIDTH * PIXEL_PITCH;

// Four threads stage a pixel, a piece each. A pass takes 16 pixels of each of a few rows, so that its addresses are a
// constant step from the last one's. One more pass takes the columns on the right.
constexpr int PASS_ROWS = THREADS / 4 / TILE_ROWS, EDGE_PASS = (PATCH_HEIGHT + PASS_ROWS - 1) / PASS_ROWS;
constexpr int PASSES = EDGE_PASS + 1;
static_assert(PATCH_HEIGHT * (KERNEL - 1) <= THREADS / 4, "one pass holds the columns on the right");

// The next patch arrives in KERNEL parts, one under each column of taps.
constexpr int PART_PASSES = (PASSES + KERNEL - 1) / KERNEL;

// The matrix units take a chunk in one or two steps. FMA takes eight, too many to unroll.
constexpr int STEP_UNROLL = CHUNK_STEPS <= 2 ? CHUNK_STEPS : 1 + AHEAD;

// Unrolled, each column of taps stages passes that are known in advance. That gains NVIDIA's wider blocks a twentieth.
constexpr int COLUMN_UNROLL = MATRIX == MMA && KERNEL == 3 && WAVES_ACROSS > 1 ? KERNEL : 1;

// RDNA3's operands take twice the registers, which leaves no room for a second set of taps. So each tap is replaced as
// soon as its last row is done.
constexpr bool IN_PLACE = AHEAD && MATRIX == WMMA_RDNA3, SECOND_SET = AHEAD && !IN_PLACE;

// Loads complete in order, so a wait for the filter is also a wait for whatever was asked for before it. Where steps are
// short and few waves hide that, a step starts its loads, the patch's included, once it has had all of its own taps.
constexpr bool INTERLEAVED = SECOND_SET && CHUNK_STEPS <= 2;
constexpr int EARLY_ROWS = INTERLEAVED ? KERNEL : 0;

// Moves one thread's pieces of the input patch to LDS, a chunk of channels at a time.
struct Stager {
  // With READS_SPARE, the block shares a pointer to the first pixel that it reads, and a thread adds 32 bits to it.
  const T* base;
  u32 first;
  int down, edge;  // from the first piece to that of the next pass, and of the edge pass
  int lowest, highest, mirror;  // the steps that reach the image's first and last rows, and all ones to reflect there
  Depth depth;
  u32 inside;  // a bit for each pass whose piece is no zero padding, and 16 bits higher the same for any chunk that is whole

  DEVICE int pixel() { return threadIdx.x / 4; }
  DEVICE int channel() { return threadIdx.x % 4 * PIECE; }
  DEVICE int y(int pass) { return pass < EDGE_PASS ? pass * PASS_ROWS + pixel() / TILE_ROWS : pixel() / (KERNEL - 1); }
  DEVICE int x(int pass) { return pass < EDGE_PASS ? pixel() % TILE_ROWS : TILE_ROWS + pixel() % (KERNEL - 1); }

  // A border that is not zeros is at most one pixel wide.
  METHOD Stager(const ProductArgs& args, const Share& share, int block_y, int block_x) : depth(share.start) {
    const int top = block_y - args.pad_top + share.phase_y, left = block_x - args.pad_left + share.phase_x;
    const int border = LEAN ? ZEROS : args.border, rim = border != ZEROS;
    const int first_y = top + y(0), first_x = source_of(left + x(0), args.width, border);
    const Strides& strides = args.input_strides;
    const int base_y = READS_SPARE ? min(max(top, 0), args.height - 1) : first_y;
    const int base_x = READS_SPARE ? min(max(left, 0), args.width - 1) : first_x;
    base = share.input + base_y * strides.y + base_x * strides.x + (READS_SPARE ? 0 : depth.channel + channel());
    first = (first_y - base_y) * u32(strides.y) + (first_x - base_x) * u32(strides.x) + depth.channel + channel();
    down = PASS_ROWS * int(strides.y);
    edge = (source_of(top + y(EDGE_PASS), args.height, border) - first_y) * u32(strides.y) +
           (source_of(left + x(EDGE_PASS), args.width, border) - first_x) * u32(strides.x);
    // A wave stages part of one row, so these steps take no vector registers.
    const int wave_y = top + wave() * WAVE / (4 * TILE_ROWS);
    const auto step_to = [&](int row) { return min(max(row - wave_y, -1), PATCH_HEIGHT) * int(strides.y); };
    lowest = step_to(0), highest = step_to(args.height - 1), mirror = border == REFLECT && args.height > 1 ? -1 : 0;
    u32 present = 0;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const bool in_rows = u32(top + y(pass) + rim) < u32(args.height + 2 * rim);
      present |= u32(in_rows & (u32(left + x(pass) + rim) < u32(args.width + 2 * rim)) & (y(pass) < PATCH_HEIGHT)) << pass;
    }
    inside = (LEAN ? 0 : present << 16) | (has_channels(args) ? present : 0);
  }

  METHOD bool has_channels(const ProductArgs& args) const { return channel() < args.channels - depth.channel; }

  METHOD void advance(const ProductArgs& args) {
    const int last_channel = depth.channel;
    base += depth.advance(args);
    if (READS_SPARE) first += depth.channel - last_channel;
    else base += depth.channel - last_channel;
    if (!LEAN) inside |= inside >> 16;
    if (!has_channels(args)) inside &= LEAN ? 0 : ~0xffffu;
  }

  METHOD int step_down(int pass) const {
    const int step = pass * down, nearest = min(max(step, lowest), highest);
    return LEAN ? step : nearest + ((nearest - step) & mirror);
  }

  template <int N> METHOD void fetch(Piece (&pieces)[N], int first_pass) const {
    UNROLL for (int i = 0; i < N; i++) {
      const int pass = first_pass + i, step = pass < EDGE_PASS ? step_down(pass) : edge;
      const bool wanted = inside >> pass & 1;
      const u32 bytes = wanted ? (first + step) * u32(sizeof(T)) : 0;
      if (READS_SPARE) pieces[i] = load_as<Piece>(reinterpret_cast<const u8*>(base) + bytes);
      else pieces[i] = load_input(reinterpret_cast<const Piece*>(base + step), wanted);
    }
  }

  template <int N>
  METHOD void deposit(const Piece (&pieces)[N], int first_pass, const float* scales, const float* shifts, T* patch) const {
    PieceAffine norm;
    if (NORM >= 0) {
      load_values(scales, norm.scale);
      load_values(shifts, norm.shift);
    }
    UNROLL for (int i = 0; i < N; i++) {
      const int pass = first_pass + i;
      const Piece piece = padded(NORM >= 0 ? norm.apply(pieces[i], NORM) : pieces[i], inside >> pass & 1, NORM >= 0);
      if (pass < PASSES && y(pass) < PATCH_HEIGHT)
        store_as(patch + y(pass) * PATCH_PITCH + x(pass) * PIXEL_PITCH + channel(), piece);
    }
  }
};

// Brings the norm's scales and shifts to LDS a chunk before the patch needs them. A thread carries one number.
struct Factors {
  const float* all;
  int channels;
  float held;

  METHOD void fetch(int chunk) {
    if (NORM >= 0) held = all[threadIdx.x / CHUNK % 2 * channels + min(chunk * CHUNK + int(threadIdx.x % CHUNK), channels - 1)];
  }

  METHOD void deposit(float* to) const {
    if (NORM >= 0 && threadIdx.x < 2 * CHUNK) to[threadIdx.x] = held;
  }
};

// One step of one column of taps.
struct Taps {
  Right at[KERNEL];

  METHOD void load(const T* filter, int dy) { at[dy] = load_packed<Right>(filter + dy * KERNEL * CHUNK_STEPS * RIGHT_SIZE); }
  METHOD void load(const T* filter) {
    UNROLL for (int dy = 0; dy < KERNEL; dy++) load(filter, dy);
  }
};

template <int FIRST, int END> DEVICE void multiply_rows(WaveSums& sums, const T* rows, Taps& taps, const T* next) {
  UNROLL for (int y = FIRST; y < END; y++) {
    const Left row = load_left(rows + y * PATCH_PITCH, PIXEL_PITCH);
    UNROLL for (int dy = KERNEL - 1; dy >= 0; dy--)
      if (y - dy >= 0 && y - dy < ROWS) multiply(sums[y - dy][0], row, taps.at[dy]);
    if (IN_PLACE && y >= ROWS - 1) {
      keep_order();
      taps.load(next, y - (ROWS - 1));
      keep_order();
    }
  }
  if (FIRST < END) keep_order();
}

// The norm of each pixel, for a block that holds all of its channels. It is that of the rounded values, as a pass of its
// own would find it.
DEVICE void write_normed(const Results& results, const Pixels& pixels, const ProductArgs& args, const Share& share) {
  __shared__ float totals[WAVES_ACROSS][BLOCK_HEIGHT * TILE_ROWS];
  const auto place = [&](int p) { return (share.wave_down * ROWS + p / LANE_ROWS) * TILE_ROWS + lane_row(p % LANE_ROWS); };
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
    float squares = 0.f;
    UNROLL for (int c = 0; c < LANE_RUNS; c++) {
      float values[RUN], sum = 0.f;
      unpack(results[c][p], values);
      UNROLL for (int e = 0; e < RUN; e++) sum = fmaf(values[e], values[e], sum);
      squares += share.first_column + lane_column(c) < args.out_channels ? sum : 0.f;
    }
    squares = sum_across<COLUMN_LANE_BITS>(squares);
    if ((lane() & COLUMN_LANE_BITS) == 0) totals[share.first_column / TILE_COLUMNS][place(p)] = squares;
  }
  lds_barrier();
  float factors[ROWS * LANE_ROWS];
  const float per_channel = fast_reciprocal(float(args.out_channels));
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
    float squares = 0.f;
    UNROLL for (int across = 0; across < WAVES_ACROSS; across++) squares += totals[across][place(p)];
    factors[p] = args.norm.factor(squares, per_channel);
  }
  UNROLL for (int c = 0; c < LANE_RUNS; c++) {
    const int column = share.first_column + lane_column(c);
    float weights[RUN];
    args.norm.load_weights(min(column, args.out_channels - RUN), weights);
    const auto output = pixels.in(args.norm.output, args.norm.strides, column, args, share);
    UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
      float values[RUN];
      unpack(results[c][p], values);
      args.norm.apply(values, factors[p], weights);
      if (pixels.at[p].inside && column < args.out_channels) store_as(output(pixels.at[p]), pack(values));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) conv(const ProductArgs args) {
  __shared__ Stages<PATCH_HEIGHT * PATCH_WIDTH> patches;
  alignas(16) __shared__ float affines[2][2 * CHUNK];

  const Share share(args);
  u32 block = share.row_block;
  const int block_x = args.line.take(block) * TILE_ROWS, block_y = block * BLOCK_HEIGHT;

  Stager stager(args, share, block_y, block_x);
  Factors factors = {args.affine + i64(share.image) * 2 * args.channels, args.channels};
  const T* filter = share.filter(args, 0);
  Taps taps;
  {
    Piece pieces[PASSES];
    stager.fetch(pieces, 0);
    factors.fetch(1);
    if (AHEAD) taps.load(filter);
    const float* scales = factors.all + min(Stager::channel(), args.channels - PIECE);
    stager.deposit(pieces, 0, scales, scales + args.channels, patches[0]);
    factors.deposit(affines[1]);
  }
  Piece part[PART_PASSES];
  stager.advance(args);
  stager.fetch(part, 0);
  factors.fetch(2);
  WaveSums sums;
  start_from_bias(sums, args, share);

  int chunk = 0;
  _Pragma("unroll 1") do {
    lds_barrier();
    const bool more = chunk + 1 < share.chunks;
    const int now = chunk % 2, next = 1 - now;
#pragma unroll COLUMN_UNROLL
    for (int dx = 0; dx < KERNEL; dx++) {
      const bool last_column = dx == KERNEL - 1;
      const auto stage_part = [&]() {
        UNROLL for (int i = 0; i < ROWS; i++)
          if (LIVE == TILE_COLUMNS) settle(sums[i][0]);
        if (!more) return;
        const float* scales = affines[next] + Stager::channel();
        stager.deposit(part, dx * PART_PASSES, scales, scales + CHUNK, patches[next]);
        if (last_column) {
          stager.advance(args);
          factors.deposit(affines[now]);
          factors.fetch(chunk + 3);
        }
        stager.fetch(part, last_column ? 0 : (dx + 1) * PART_PASSES);
      };
#pragma unroll STEP_UNROLL
      for (int step = 0; step < CHUNK_STEPS; step++) {
        const bool last_step = step == CHUNK_STEPS - 1;
        const T* rows = patches[now] + share.wave_down * ROWS * PATCH_PITCH + dx * PIXEL_PITCH + step * DEPTH;
        if (!AHEAD) taps.load(filter);
        // The chunk's other rows of taps lie between its first row and the next chunk's.
        filter += !(last_column && last_step) ? RIGHT_SIZE : more ? ((KERNEL - 1) * KERNEL * CHUNK_STEPS + 1) * RIGHT_SIZE : 0;
        multiply_rows<0, EARLY_ROWS>(sums, rows, taps, filter);
        Taps next_taps;
        if (SECOND_SET) next_taps.load(filter);
        if (INTERLEAVED && last_step) stage_part();
        multiply_rows<EARLY_ROWS, WAVE_ROWS>(sums, rows, taps, filter);
        if (SECOND_SET) taps = next_taps;
      }
      if (!INTERLEAVED) stage_part();
    }
  } while (++chunk < share.chunks);

  Pixels pixels = {block_y + share.wave_down * ROWS, block_x + lane_row(0)};
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
    const int y = p / LANE_ROWS, x = lane_row(p % LANE_ROWS) - lane_row(0);
    pixels.at[p] = {y, x, y < args.out_height - pixels.y && x < args.out_width - pixels.x};
  }
  Results results;
  finish<LIVE>(sums, results, pixels, args, share);
  if (!LEAN && ALIGNED && args.norm.output) write_normed(results, pixels, args, share);
}
