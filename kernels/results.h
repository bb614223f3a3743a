// How the sums of conv.hip and gemm.hip start and end: the bias, the steps of `Closing`, the stores and the moments.
#pragma once
#include "product.h"

// A layer that follows a GroupNorm has neither a scale nor slopes.
#if defined(NORM) && NORM >= 0
constexpr bool SLOPES = false;
#else
constexpr bool SLOPES = true;
#endif

// A lane's output pixels in one phase, as steps from an origin. Constant steps cost almost no address arithmetic.
struct Pixel { int y, x; bool inside; };
struct Pixels {
  int y, x;
  Pixel at[ROWS * LANE_ROWS];

  // Points at `column` of each pixel in turn.
  template <class E> struct Cursor {
    E* origin;
    i64 down, across;
    METHOD E* operator()(const Pixel& pixel) const { return origin + u32(pixel.y) * down + u32(pixel.x) * across; }
  };

  template <class E>
  METHOD Cursor<E> in(E* tensor, const Strides& strides, int column, const ProductArgs& args, const Share& share) const {
    const int bits = args.phase_bits;
    return {tensor + share.image * strides.image + ((y << bits) + share.phase_y) * strides.y +
                ((x << bits) + share.phase_x) * strides.x + share.group * args.out_channels + column,
            strides.y << bits, strides.x << bits};
  }
};

typedef Sums WaveSums[ROWS][COLUMNS];

// Columns past the end, which are never stored, start from the last ones' bias.
DEVICE void start_from_bias(WaveSums& sums, const ProductArgs& args, const Share& share) {
  UNROLL for (int j = 0; j < COLUMNS; j++)
    UNROLL for (int c = 0; c < LANE_RUNS; c++) {
      const int column = share.first_column + j * TILE_COLUMNS + lane_column(c), end = args.out_channels;
      float bias[RUN] = {};
      if (args.bias) {
        const float* from = args.bias + share.group * end + (ALIGNED ? min(column, end - RUN) : 0);
        UNROLL for (int e = 0; e < RUN; e++) bias[e] = from[ALIGNED ? e : min(column + e, end - 1)];
      }
      UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
        UNROLL for (int e = 0; e < RUN; e++) sums[p / LANE_ROWS][j].set(p % LANE_ROWS, c, e, bias[e]);
    }
}

// The sums of the runs that start at one column, over all of a lane's pixels.
typedef float Runs[ROWS * LANE_ROWS][RUN];
typedef Words<RUN / PER_WORD> RunWords;

// All loads come before the first store: the two tensors may be one, so the compiler could not reorder them itself.
DEVICE void add_residual(Runs& runs, const Pixels& pixels, int column, const ProductArgs& args, const Share& share) {
  const auto residual = pixels.in(args.residual, args.residual_strides, column, args, share);
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
    const T* from = residual(pixels.at[p]);
    const int room = pixels.at[p].inside ? args.out_channels - column : 0;
    float values[RUN];
    if (ALIGNED) {
      RunWords words = {};
      if (READS_SPARE) words = load_as<RunWords>(room > 0 ? from : args.residual);
      else if (room > 0) words = load_as<RunWords>(from);
      unpack(words, values);
    } else {
      UNROLL for (int e = 0; e < RUN; e++) values[e] = e < room ? widen(from[e]) : 0.f;
    }
    UNROLL for (int e = 0; e < RUN; e++) runs[p][e] += values[e];
  }
}

// Leaves the next GroupNorm the moments of each four channels over the wave's pixels, so it need not read the output.
// They are those of the rounded values: on a flat image, the norm would magnify the rounding into the whole signal.
DEVICE void write_moments(const RunWords (&stored)[ROWS * LANE_ROWS], const Pixels& pixels, int column,
                          const ProductArgs& args, const Share& share) {
  constexpr int QUADS = RUN / 4;
  float count = 0.f, pivots[QUADS], sums[QUADS] = {}, squares[QUADS] = {};
  // The wave's first pixel is inside the image if any is.
  UNROLL for (int q = 0; q < QUADS; q++)
    pivots[q] = shuffle(word_value(stored[0].at[4 * q / PER_WORD], 0), lane() & COLUMN_LANE_BITS);
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
    if (!pixels.at[p].inside) continue;
    float values[RUN];
    unpack(stored[p], values);
    count += 4.f;
    UNROLL for (int e = 0; e < RUN; e++) {
      const float distance = values[e] - pivots[e / 4];
      sums[e / 4] += distance;
      squares[e / 4] = fmaf(distance, distance, squares[e / 4]);
    }
  }
  count = sum_across<ROW_LANE_BITS>(count);
  UNROLL for (int q = 0; q < QUADS; q++)
    sums[q] = sum_across<ROW_LANE_BITS>(sums[q]), squares[q] = sum_across<ROW_LANE_BITS>(squares[q]);
  if ((lane() & ROW_LANE_BITS) != 0 || column >= args.out_channels) return;
  const i64 quad = (i64(share.image) * args.groups.value + share.group) * (args.out_channels >> 2) + (column >> 2);
  UNROLL for (int q = 0; q < QUADS; q++)
    args.moments[(quad + q) * share.slots + share.slot] = moment_about(pivots[q], count, sums[q], squares[q]);
}

// Leaves one part's sums as they are, for `join_parts`.
DEVICE void store_part(const Runs& runs, const Pixels& pixels, int column, const ProductArgs& args, const Share& share) {
  const auto part = pixels.in(args.parts + share.part * args.part_size, args.output_strides, column, args, share);
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
    if (pixels.at[p].inside && column < args.out_channels) store_values(part(pixels.at[p]), runs[p]);
}

DEVICE void close(Runs& runs, const Pixels& pixels, int column, const ProductArgs& args, const Share& share) {
  const Closing& closing = args.closing;
  if (SLOPES && closing.scale != 1.f) {
    UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
      UNROLL for (int e = 0; e < RUN; e++) runs[p][e] *= closing.scale;
  }
  if (args.residual) add_residual(runs, pixels, column, args, share);
  if (closing.activation == RELU) {
    UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) activate(RELU, runs[p]);
  } else if (SLOPES && closing.activation == LEAKY_RELU) {
    float slopes[RUN];
    const int first = share.group * args.out_channels;
    closing.load_slopes(first + column, first + args.out_channels - 1, slopes);
    UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
      UNROLL for (int e = 0; e < RUN; e++) runs[p][e] = runs[p][e] < 0.f ? runs[p][e] * slopes[e] : runs[p][e];
  }
}

// A lane's results, rounded.
typedef RunWords Results[COLUMNS * LANE_RUNS][ROWS * LANE_ROWS];

// Closes the sums, stores them, and gathers moments. With USED, only the first so many columns exist, and the compiler
// drops the multiplies of the rest.
template <int USED = TILE_COLUMNS>
DEVICE void finish(const WaveSums& sums, Results& results, const Pixels& pixels, const ProductArgs& args, const Share& share) {
  UNROLL for (int j = 0; j < COLUMNS; j++)
    UNROLL for (int c = 0; c < (USED <= RUN ? 1 : LANE_RUNS); c++) {
      const int column = share.first_column + j * TILE_COLUMNS + lane_column(c);
      Runs runs;
      UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
        UNROLL for (int e = 0; e < RUN; e++) runs[p][e] = e < USED ? sums[p / LANE_ROWS][j].get(p % LANE_ROWS, c, e) : 0.f;
      if (!LEAN && ALIGNED && args.parts) {
        store_part(runs, pixels, column, args, share);
        continue;
      }
      close(runs, pixels, column, args, share);
      const auto output = pixels.in(args.output, args.output_strides, column, args, share);
      RunWords(&stored)[ROWS * LANE_ROWS] = results[j * LANE_RUNS + c];
      const int end = LEAN || args.output ? min(args.out_channels, USED < TILE_COLUMNS ? USED : args.out_channels) : 0;
      UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
        const int room = pixels.at[p].inside ? end - column : 0;
        stored[p] = pack(runs[p]);
        if (!ALIGNED) store_run<false>(output(pixels.at[p]), runs[p], room);
        else if (room > 0) store_as(output(pixels.at[p]), stored[p]);
      }
      if (ALIGNED && args.moments) write_moments(stored, pixels, column, args, share);
    }
}
