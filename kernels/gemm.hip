// Matrix products, and every convolution that conv.hip does not take (any filter size, stride, dilation, groups or
// channel count), as an implicit GEMM. A matrix product is a 1x1 convolution of an image with one row.
//
// Layouts: the input has any strides (wide loads need ALIGNED); the output is channels last; the filter, or right
// operand, is packed.
// Tile: a block makes WAVES_DOWN * ROWS * 16 consecutive pixels of WAVES_ACROSS * COLUMNS * 32 channels.
// Speed: the input is gathered again for each tap and a barrier follows each chunk, so it stays below conv.hip.
// The 1x1 convolutions of a VAE are bound by memory.
#include "product.h"

constexpr int BLOCK_PIXELS = WAVES_DOWN * ROWS * TILE_ROWS;
constexpr int PASS_PIXELS = THREADS / 4, PASSES = BLOCK_PIXELS / PASS_PIXELS;
static_assert(BLOCK_PIXELS % PASS_PIXELS == 0, "every thread stages as many pieces");
constexpr int STEP_UNROLL = CHUNK_STEPS <= 2 ? CHUNK_STEPS : 1 + AHEAD;

DEVICE Pixel output_pixel(const ProductArgs& args, const Share& share, int row) {
  const u32 index = u32(share.row_block) * BLOCK_PIXELS + row, y = index / args.out_width;
  return {int(y), int(index - y * args.out_width), y < u32(args.out_height)};
}

// Walks the taps of each chunk of channels, and moves one thread's pieces of them to LDS.
struct Gatherer {
  const T* image;
  int top[PASSES], left[PASSES];
  int channel, tap_y, tap_x;
  Piece pieces[PASSES];
  bool inside[PASSES];

  METHOD Gatherer(const ProductArgs& args, const Share& share) : channel(threadIdx.x % 4 * PIECE), tap_y(0), tap_x(0) {
    image = args.input + share.image * args.input_strides.image + share.group * args.channels * args.input_channel_stride;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const Pixel pixel = output_pixel(args, share, pass * PASS_PIXELS + threadIdx.x / 4);
      top[pass] = pixel.inside ? pixel.y * args.stride_y - args.pad_top + share.phase_y : args.height;
      left[pass] = pixel.x * args.stride_x - args.pad_left + share.phase_x;
    }
  }

  METHOD void fetch(const ProductArgs& args) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int y = top[pass] + tap_y * args.dilation_y, x = left[pass] + tap_x * args.dilation_x;
      inside[pass] = u32(y) < u32(args.height) && u32(x) < u32(args.width) && channel < args.channels;
      const T* pixel = image + y * args.input_strides.y + x * args.input_strides.x;
      pieces[pass] = {};
      if (ALIGNED) {
        pieces[pass] = load_input(reinterpret_cast<const Piece*>(pixel + channel), inside[pass]);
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
    const int all_channels = args.groups * args.channels;
    const float* from = args.affine + i64(share.image) * 2 * all_channels + share.group * args.channels + channel;
    PieceAffine norm;
    if (ALIGNED) {
      if (channel >= args.channels) return;
      load_values(from, norm.scale);
      load_values(from + all_channels, norm.shift);
    } else {
      UNROLL for (int e = 0; e < PIECE; e++) {
        norm.scale[e] = channel + e < args.channels ? from[e] : 0.f;
        norm.shift[e] = channel + e < args.channels ? from[all_channels + e] : 0.f;
      }
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++)
      if (inside[pass]) pieces[pass] = norm.apply(pieces[pass], args.input_activation);
  }

  METHOD void deposit(const ProductArgs& args, const Share& share, T* rows) {
    if (args.affine) normalize(args, share);
    UNROLL for (int pass = 0; pass < PASSES; pass++)
      store_as(rows + (pass * PASS_PIXELS + threadIdx.x / 4) * CHUNK_PITCH + threadIdx.x % 4 * PIECE, pieces[pass]);
    if (++tap_x < args.kernel_width) return;
    tap_x = 0;
    if (++tap_y < args.kernel_height) return;
    tap_y = 0;
    channel += CHUNK;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) gemm(const ProductArgs args) {
  alignas(16) __shared__ T stages[2][BLOCK_PIXELS * CHUNK_PITCH];

  const Share share(args);
  Gatherer gatherer(args, share);
  gatherer.fetch(args);
  const T* filters[COLUMNS];
  Right right[COLUMNS];
  UNROLL for (int j = 0; j < COLUMNS; j++) {
    filters[j] = share.filter(args, j);
    if (AHEAD) right[j] = load_packed<Right>(filters[j]);
  }
  gatherer.deposit(args, share, stages[0]);
  WaveSums sums;
  start_from_bias(sums, args, share);

  const int rounds = share.chunks * args.kernel_height * args.kernel_width;
  _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
    __syncthreads();
    const bool more = round + 1 < rounds;
    gatherer.fetch(args);
    const T* rows = stages[round % 2] + share.wave_down * ROWS * TILE_ROWS * CHUNK_PITCH;
#pragma unroll STEP_UNROLL
    for (int step = 0; step < CHUNK_STEPS; step++) {
      Right next[COLUMNS];
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        if (!AHEAD) right[j] = load_packed<Right>(filters[j]);
        if (more || step + 1 < CHUNK_STEPS) filters[j] += RIGHT_SIZE;
        if (AHEAD) next[j] = load_packed<Right>(filters[j]);
      }
      UNROLL for (int i = 0; i < ROWS; i++) {
        const Left left = load_left(rows + i * TILE_ROWS * CHUNK_PITCH + step * DEPTH, CHUNK_PITCH);
        UNROLL for (int j = 0; j < COLUMNS; j++) multiply(sums[i][j], left, right[j]);
      }
      if (AHEAD) {
        UNROLL for (int j = 0; j < COLUMNS; j++) right[j] = next[j];
      }
    }
    if (more) gatherer.deposit(args, share, stages[(round + 1) % 2]);
  }

  Pixels pixels = {};
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++)
    pixels.at[p] = output_pixel(args, share, (share.wave_down * ROWS + p / LANE_ROWS) * TILE_ROWS + lane_row(p % LANE_ROWS));
  finish(sums, pixels, args, share);
}
