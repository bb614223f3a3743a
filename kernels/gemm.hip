// Every convolution that conv.hip does not take (any filter size, stride, dilation, groups or channel count), as an
// implicit GEMM.
//
// Layouts: the input has any strides; the output is channels last; the filter is packed. Wide loads need ALIGNED, which
// knows no border but zeros.
// Tile: a block makes WAVES_DOWN * ROWS * 16 consecutive pixels of WAVES_ACROSS * COLUMNS * 32 channels.
// Speed: the input is gathered again for each tap and a barrier follows each chunk, so it stays below conv.hip.
// The 1x1 convolutions of a VAE are bound by memory.
#define LEAN 0
#include "results.h"

constexpr int BLOCK_PIXELS = WAVES_DOWN * ROWS * TILE_ROWS;
constexpr int PASS_PIXELS = THREADS / 4, PASSES = BLOCK_PIXELS / PASS_PIXELS;
static_assert(BLOCK_PIXELS % PASS_PIXELS == 0, "every thread stages as many pieces");
constexpr int STEP_UNROLL = CHUNK_STEPS <= 2 ? CHUNK_STEPS : 1 + AHEAD;

// Without AHEAD, a matrix unit holds a round's filter and replaces each step of it once that is done. Loads complete in
// order, so no multiply then waits behind the next input.
constexpr bool IN_PLACE = !AHEAD && CHUNK_STEPS <= 2;
constexpr int HELD_STEPS = IN_PLACE ? CHUNK_STEPS : 1;

DEVICE Pixel output_pixel(const ProductArgs& args, const Share& share, int row) {
  const u32 index = u32(share.row_block) * BLOCK_PIXELS + row, y = args.line.into(index);
  return {int(y), int(index - y * args.out_width), y < u32(args.out_height)};
}

// Walks the taps of each chunk of channels, and moves one thread's pieces of them to LDS.
struct Gatherer {
  const T* corners[PASSES];  // where each window starts, which may be outside the image
  int top[PASSES], left[PASSES];
  Depth depth;
  i64 frame = 0;  // from the first one
  int tap_y = 0, tap_x = 0;
  Piece pieces[PASSES];
  bool inside[PASSES];

  METHOD Gatherer(const ProductArgs& args, const Share& share) : depth(share.start) {
    const Strides& strides = args.input_strides;
    const T* image = share.input + share.group * args.channels * args.input_channel_stride;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const Pixel pixel = output_pixel(args, share, pass * PASS_PIXELS + threadIdx.x / 4);
      top[pass] = pixel.inside ? pixel.y * args.stride_y - args.pad_top + share.phase_y : args.height;
      left[pass] = pixel.x * args.stride_x - args.pad_left + share.phase_x;
      corners[pass] = image + top[pass] * strides.y + left[pass] * strides.x + (ALIGNED ? threadIdx.x % 4 * PIECE : 0);
    }
  }

  METHOD int own_channel() const { return depth.channel + threadIdx.x % 4 * PIECE; }

  METHOD void fetch(const ProductArgs& args) {
    const int channel = own_channel(), down = tap_y * args.dilation_y, across = tap_x * args.dilation_x;
    const i64 tap = frame + down * args.input_strides.y + across * args.input_strides.x + (ALIGNED ? depth.channel : 0);
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int border = ALIGNED ? ZEROS : args.border, row = top[pass] + down, column = left[pass] + across;
      const int y = source_of(row, args.height, border), x = source_of(column, args.width, border);
      inside[pass] = (u32(y) < u32(args.height)) & (u32(x) < u32(args.width)) & (channel < args.channels);
      const T* pixel = corners[pass] + tap + (y - row) * args.input_strides.y + (x - column) * args.input_strides.x;
      pieces[pass] = {};
      if (ALIGNED && READS_SPARE) {
        pieces[pass] = load_as<Piece>(inside[pass] ? pixel : args.input);
      } else if (ALIGNED) {
        pieces[pass] = load_input(reinterpret_cast<const Piece*>(pixel), inside[pass]);
      } else if (inside[pass]) {
        float values[PIECE];
        UNROLL for (int e = 0; e < PIECE; e++)
          values[e] = channel + e < args.channels ? widen(pixel[(channel + e) * args.input_channel_stride]) : 0.f;
        pieces[pass] = pack(values);
      }
    }
  }

  // Channels past the end get a scale and a shift of zero, which every activation keeps at zero.
  METHOD void normalize(const ProductArgs& args, const Share& share) {
    const int channel = own_channel(), all_channels = args.groups.value * args.channels;
    const float* from = args.affine + i64(share.image) * 2 * all_channels + share.group * args.channels + channel;
    PieceAffine norm;
    if (ALIGNED) {
      if (channel >= args.channels && !READS_SPARE) return;
      if (channel >= args.channels) from = args.affine;
      load_values(from, norm.scale);
      load_values(from + all_channels, norm.shift);
    } else {
      UNROLL for (int e = 0; e < PIECE; e++) {
        norm.scale[e] = channel + e < args.channels ? from[e] : 0.f;
        norm.shift[e] = channel + e < args.channels ? from[all_channels + e] : 0.f;
      }
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++)
      if (inside[pass] || (ALIGNED && READS_SPARE)) pieces[pass] = norm.apply(pieces[pass], args.input_activation);
  }

  METHOD void deposit(const ProductArgs& args, const Share& share, T* rows) {
    if (args.affine) normalize(args, share);
    UNROLL for (int pass = 0; pass < PASSES; pass++)
      store_as(rows + (pass * PASS_PIXELS + threadIdx.x / 4) * PIXEL_PITCH + threadIdx.x % 4 * PIECE,
               ALIGNED ? padded(pieces[pass], inside[pass], false) : pieces[pass]);
    if (++tap_x < args.kernel_width) return;
    tap_x = 0;
    if (++tap_y < args.kernel_height) return;
    tap_y = 0;
    frame += depth.advance(args);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm(const ProductArgs args) {
  __shared__ Stages<BLOCK_PIXELS> stages;

  const Share share(args);
  Gatherer gatherer(args, share);
  gatherer.fetch(args);
  const T* filters[COLUMNS];
  Right held[HELD_STEPS][COLUMNS];
  UNROLL for (int j = 0; j < COLUMNS; j++) {
    filters[j] = share.filter(args, j);
    UNROLL for (int step = 0; step < HELD_STEPS; step++)
      if (AHEAD || IN_PLACE) held[step][j] = load_packed<Right>(filters[j] + step * RIGHT_SIZE);
  }
  gatherer.deposit(args, share, stages[0]);
  WaveSums sums;
  start_from_bias(sums, args, share);

  const int rounds = share.chunks * args.kernel_height * args.kernel_width;
  _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
    lds_barrier();
    const bool more = round + 1 < rounds;
    gatherer.fetch(args);
    keep_order();
    const T* rows = stages[round % 2] + share.wave_down * ROWS * TILE_ROWS * PIXEL_PITCH;
#pragma unroll STEP_UNROLL
    for (int step = 0; step < CHUNK_STEPS; step++) {
      Right(&right)[COLUMNS] = held[step % HELD_STEPS];
      Right next[COLUMNS];
      // The last round reads its own filter again.
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        if (!AHEAD && !IN_PLACE) right[j] = load_packed<Right>(filters[j]);
        if (IN_PLACE ? more && step == 0 : more || step + 1 < CHUNK_STEPS) filters[j] += HELD_STEPS * RIGHT_SIZE;
        if (AHEAD) next[j] = load_packed<Right>(filters[j]);
      }
      if (AHEAD) keep_order();
      UNROLL for (int i = 0; i < ROWS; i++) {
        const Left left = load_left(rows + i * TILE_ROWS * PIXEL_PITCH + step * DEPTH, PIXEL_PITCH);
        UNROLL for (int j = 0; j < COLUMNS; j++) multiply(sums[i][j], left, right[j]);
      }
      if (IN_PLACE) keep_order();
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        if (AHEAD) right[j] = next[j];
        if (IN_PLACE) right[j] = load_packed<Right>(filters[j] + step * RIGHT_SIZE);
      }
      if (IN_PLACE) keep_order();
    }
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int j = 0; j < COLUMNS; j++) settle(sums[i][j]);
    if (more) gatherer.deposit(args, share, stages[(round + 1) % 2]);
  }

  Pixels pixels = {};
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
    pixels.at[p] = output_pixel(args, share, (share.wave_down * ROWS + p / LANE_ROWS) * TILE_ROWS + lane_row(p % LANE_ROWS));
  Results results;
  finish(sums, results, pixels, args, share);
}
