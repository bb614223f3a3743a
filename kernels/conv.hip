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
//   With AHEAD it is read a step ahead, for chips that hold too few waves to hide the wait.
#include "product.h"

constexpr int BLOCK_HEIGHT = WAVES_DOWN * ROWS;
constexpr int PATCH_WIDTH = TILE_ROWS + KERNEL - 1, PATCH_PIXELS = PATCH_WIDTH * (BLOCK_HEIGHT + KERNEL - 1);

// Four threads stage a pixel, a piece each. The next patch arrives in KERNEL parts, one under each column of taps.
constexpr int PASS_PIXELS = THREADS / 4, PASSES = (PATCH_PIXELS + PASS_PIXELS - 1) / PASS_PIXELS;
constexpr int PART_PASSES = (PASSES + KERNEL - 1) / KERNEL;

// The matrix units take a chunk in one or two steps. FMA takes sixteen, too many to unroll.
constexpr int STEP_UNROLL = CHUNK_STEPS <= 2 ? CHUNK_STEPS : 1 + AHEAD;

// Moves one thread's pieces of the input patch to LDS.
struct Stager {
  const T* corner;
  const float* affine;
  int channels, channel;
  int offsets[PASSES];  // from the corner; negative in the padding

  METHOD Stager(const ProductArgs& args, const Share& share, int block_y, int block_x) {
    const int top = block_y - args.pad_top + share.phase_y, left = block_x - args.pad_left + share.phase_x;
    const Strides& strides = args.input_strides;
    corner = args.input + share.image * strides.image + top * strides.y + left * strides.x;
    affine = args.affine + i64(share.image) * 2 * args.channels;
    channels = args.channels;
    channel = threadIdx.x % 4 * PIECE;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      const int y = pixel(pass) / PATCH_WIDTH, x = pixel(pass) % PATCH_WIDTH;
      const bool inside = pixel(pass) < PATCH_PIXELS && u32(top + y) < u32(args.height) && u32(left + x) < u32(args.width);
      offsets[pass] = inside ? y * int(strides.y) + x * int(strides.x) : -1;
    }
  }

  DEVICE int pixel(int pass) { return pass * PASS_PIXELS + threadIdx.x / 4; }

  METHOD bool has(int pass) const { return offsets[pass] >= 0 && channel < channels; }

  template <int N> METHOD void fetch(Piece (&pieces)[N], int first_pass) const {
    UNROLL for (int i = 0; i < N; i++) {
      const int pass = first_pass + i;
      if (pass < PASSES) pieces[i] = load_now(reinterpret_cast<const Piece*>(corner + channel + offsets[pass]), has(pass));
    }
  }

  // Padding stays zero: it comes after the norm and the activation.
  template <int N> METHOD void deposit(const Piece (&pieces)[N], int first_pass, T* patch) const {
    PieceAffine norm;
    if (NORM >= 0) {
      const float* from = affine + min(channel, channels - PIECE);
      load_values(from, norm.scale);
      load_values(from + channels, norm.shift);
    }
    UNROLL for (int i = 0; i < N; i++) {
      const int pass = first_pass + i;
      if (pass >= PASSES) continue;
      Piece piece = pieces[i];
      if (NORM >= 0) {
        const Piece normed = norm.apply(piece, NORM);
        UNROLL for (int w = 0; w < 4; w++) piece.at[w] = has(pass) ? normed.at[w] : 0;
      }
      if ((pass + 1) * PASS_PIXELS <= PATCH_PIXELS || pixel(pass) < PATCH_PIXELS)
        store_as(patch + pixel(pass) * CHUNK_PITCH + threadIdx.x % 4 * PIECE, piece);
    }
  }
};

// One step of one column of taps.
struct Taps {
  Right at[KERNEL];

  METHOD void load(const T* filter) {
    UNROLL for (int dy = 0; dy < KERNEL; dy++) at[dy] = load_packed<Right>(filter + dy * KERNEL * CHUNK_STEPS * RIGHT_SIZE);
  }
};

DEVICE void multiply_taps(WaveSums& sums, const T* patch, const Taps& taps) {
  UNROLL for (int y = 0; y < ROWS + KERNEL - 1; y++) {
    const Left row = load_left(patch + y * PATCH_WIDTH * CHUNK_PITCH, CHUNK_PITCH);
    UNROLL for (int dy = KERNEL - 1; dy >= 0; dy--)
      if (y - dy >= 0 && y - dy < ROWS) multiply(sums[y - dy][0], row, taps.at[dy]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) conv(const ProductArgs args) {
  alignas(16) __shared__ T patches[2][PATCH_PIXELS * CHUNK_PITCH];

  const Share share(args);
  const int blocks_across = (args.out_width + TILE_ROWS - 1) / TILE_ROWS;
  const int block_y = share.row_block / blocks_across * BLOCK_HEIGHT, block_x = share.row_block % blocks_across * TILE_ROWS;

  Stager stager(args, share, block_y, block_x);
  const T* filter = share.filter(args, 0);
  Taps taps;
  {
    Piece pieces[PASSES];
    stager.fetch(pieces, 0);
    if (AHEAD) taps.load(filter);
    stager.deposit(pieces, 0, patches[0]);
  }
  Piece part[PART_PASSES];
  stager.channel += CHUNK;
  stager.fetch(part, 0);
  WaveSums sums;
  start_from_bias(sums, args, share);

  int chunk = 0;
  _Pragma("unroll 1") do {
    __syncthreads();
    const bool more = chunk + 1 < share.chunks;
    const T* patch = patches[chunk % 2] + share.wave_down * ROWS * PATCH_WIDTH * CHUNK_PITCH;
    const T* next_filter = filter + (more ? KERNEL * KERNEL * CHUNK_STEPS * RIGHT_SIZE : 0);
    UNROLL for (int dx = 0; dx < KERNEL; dx++) {
#pragma unroll STEP_UNROLL
      for (int step = 0; step < CHUNK_STEPS; step++) {
        const int index = dx * CHUNK_STEPS + step;
        Taps next;
        if (AHEAD) next.load(index + 1 < KERNEL * CHUNK_STEPS ? filter + (index + 1) * RIGHT_SIZE : next_filter);
        else taps.load(filter + index * RIGHT_SIZE);
        multiply_taps(sums, patch + dx * CHUNK_PITCH + step * DEPTH, taps);
        if (AHEAD) taps = next;
        keep_order();
      }
      UNROLL for (int i = 0; i < ROWS; i++) settle(sums[i][0]);
      if (more) {
        stager.deposit(part, dx * PART_PASSES, patches[(chunk + 1) % 2]);
        if (dx + 1 == KERNEL) stager.channel += CHUNK;
        stager.fetch(part, (dx + 1) % KERNEL * PART_PASSES);
      }
    }
    filter = next_filter;
  } while (++chunk < share.chunks);

  Pixels pixels = {block_y + share.wave_down * ROWS, block_x + lane_row(0)};
  UNROLL for (int p = 0; p < ROWS * LANE_ROWS; p++) {
    const int y = p / LANE_ROWS, x = lane_row(p % LANE_ROWS) - lane_row(0);
    pixels.at[p] = {y, x, y < args.out_height - pixels.y && x < args.out_width - pixels.x};
  }
  finish(sums, pixels, args, share);
}
