// What conv.hip and gemm.hip share: their arguments, how blocks divide the work, and the fused steps before the
// product. Those after it are in results.h.
//
// A block is WAVES_DOWN x WAVES_ACROSS waves, and a wave holds ROWS x COLUMNS tiles. Rows are output pixels and
// columns are output channels. ALIGNED promises that channels are consecutive and come in whole, aligned runs.
//
// The kernel defines LEAN first. A lean one follows a GroupNorm and has no registers to spare, so it knows no taps in time,
// parts, borders, scales or slopes.
#pragma once
#include "steps.h"
#include "tile.h"

constexpr int THREADS = WAVES_DOWN * WAVES_ACROSS * WAVE;

// The input passes through two buffers in LDS, each of which holds a chunk of some pixels. CDNA reads 16 bytes a
// lane from four rows of one piece and four of the next at once, so it needs a pitch of twice an odd number of pieces.
// Putting the buffers' rows side by side gives it that in the same space.
constexpr int PIXEL_PITCH = MATRIX == MFMA ? 2 * CHUNK_PITCH : CHUNK_PITCH;
template <int PIXELS> struct alignas(16) Stages {
  T all[2 * PIXELS * CHUNK_PITCH];
  METHOD T* operator[](int buffer) { return all + buffer * (MATRIX == MFMA ? CHUNK : PIXELS * CHUNK_PITCH); }
};

// The second of the launch bounds. On NVIDIA it counts blocks, two of which must share the registers. On AMD it counts a
// SIMD's waves: with room for no more than 256 registers, CDNA's compiler keeps the sums where vector instructions reach them.
#if MATRIX == MMA || (MATRIX == MFMA && !defined(__gfx908__))
constexpr int RESIDENT = 2;
#else
constexpr int RESIDENT = 1;
#endif

// Mirrored by `ProductArgs` in the runtime. Strides count elements; optional pointers may be null.
struct ProductArgs {
  const T* input;
  const T* filter;       // packed: [group or phase][column tile][tap in time][chunk of channels][tap][step]
  const float* bias;     // optional: [output channel]
  const float* affine;   // optional: [image][scale, shift][input channel], applied as the input is read
  const T* residual;     // optional; may be the output itself
  T* output;             // null where only `norm` is wanted
  Moment* moments;       // optional: [image][four output channels][slot]
  float* parts;          // with several parts, their sums go here, by the output's strides
  Strides input_strides, residual_strides, output_strides;
  i64 input_channel_stride;
  int channels, out_channels;  // of one group
  int groups;
  int phase_bits;              // 1 when a 2x upsample is folded in: each of four phases writes every other pixel
  int height, width, out_height, out_width;  // the output's are those of one phase
  int kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
  int input_activation, border;
  u32 column_blocks, row_blocks, first_block, first_column;
  u32 part_count, part_size;  // the blocks that divide one sum's depth, and the step between their results
  Closing closing;
  PixelNorm norm;  // its output is optional
  Clip clip;
};

// A place in the depth of a sum, which runs through the chunks of one frame after another.
struct Depth {
  const T* frame;
  int channel, index, frames_left;

  // Goes on by a chunk, and returns the distance to the next frame if that starts. After the last, `channel` is past the end.
  METHOD i64 advance(const ProductArgs& args) {
    channel += CHUNK;
    if (LEAN || channel < args.channels || frames_left == 0) return 0;
    const T* last = frame;
    frame = args.clip.frame(frame - index * args.clip.frame_stride, index + args.clip.dilation);
    channel = 0, index += args.clip.dilation, frames_left--;
    return frame - last;
  }
};

// One wave's share. Blocks that read the same pixels are neighbours, so that all but the first find them in cache.
struct Share {
  int image, group, row_block, phase_y, phase_x;
  int wave_down, first_column;
  int part, first_chunk, chunks;
  Depth start;
  i64 slot, slots;

  METHOD explicit Share(const ProductArgs& args) {
    u32 block = args.first_block + blockIdx.x;
    const int phases = 1 << 2 * args.phase_bits;
    const int column_block = block % args.column_blocks;
    block /= args.column_blocks;
    part = 0;
    if (!LEAN && args.part_count > 1) part = block % args.part_count, block /= args.part_count;
    const int phase = block & (phases - 1);
    block >>= 2 * args.phase_bits;
    group = block % args.groups;
    block /= args.groups;
    row_block = block % args.row_blocks;
    image = block / args.row_blocks;
    phase_y = phase / 2, phase_x = phase % 2;
    const int index = wave();
    wave_down = index / WAVES_ACROSS;
    first_column = args.first_column + (column_block * WAVES_ACROSS + index % WAVES_ACROSS) * COLUMNS * TILE_COLUMNS;
    slot = (i64(row_block) * phases + phase) * WAVES_DOWN + wave_down;
    slots = i64(args.row_blocks) * phases * WAVES_DOWN;
    find_depth(args);
  }

  // Taps in time that read zeros are left out. If all do, the sum runs over channels past the end, which are zeros too.
  METHOD void find_depth(const ProductArgs& args) {
    const Clip& clip = args.clip;
    const u32 frame_chunks = (args.channels + CHUNK - 1) / CHUNK;
    start = {args.input + image * args.input_strides.image, 0, 0, 0};
    first_chunk = 0, chunks = frame_chunks;
    const bool moves = !LEAN && clip.kind != Clip::STILL;
    int first_tap = 0, taps = 1, position = 0;
    if (moves) {
      const auto taps_within = [&](int frames) { return int(u32(max(frames, 0) + clip.dilation - 1) / u32(clip.dilation)); };
      const int number = u32(image) / u32(clip.outputs);
      position = (image - number * clip.outputs) * clip.stride - clip.before;
      first_tap = taps_within(-position);
      taps = min(clip.taps, taps_within(clip.frames - position)) - first_tap;
      start.frame = args.input + number * args.input_strides.image;
      chunks *= max(taps, 1);
    }
    if (!LEAN && args.part_count > 1) {
      first_chunk = u32(chunks * part) / args.part_count;
      chunks = u32(chunks * (part + 1)) / args.part_count - first_chunk;
    }
    start.channel = first_chunk * CHUNK;
    if (!moves) return;
    if (taps <= 0) {
      start.channel = frame_chunks * CHUNK;
      return;
    }
    const int passed = u32(first_chunk) / frame_chunks, index = position + (first_tap + passed) * clip.dilation;
    start = {clip.frame(start.frame, index), int(first_chunk - passed * frame_chunks) * CHUNK, index, taps - 1 - passed};
    first_chunk += first_tap * frame_chunks;
  }

  // This lane's start in the filter for the wave's j-th column tile. A tile past the end repeats the last one.
  METHOD const T* filter(const ProductArgs& args, int j) const {
    const int tiles = (args.out_channels + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const int tile = min(first_column / TILE_COLUMNS + j, tiles - 1), matrix = group + 2 * phase_y + phase_x;
    const int tile_chunks = (args.channels + CHUNK - 1) / CHUNK * (LEAN ? 1 : args.clip.taps);
    const i64 chunk = (i64(matrix) * tiles + tile) * tile_chunks + first_chunk;
    return args.filter + chunk * args.kernel_height * args.kernel_width * CHUNK * TILE_COLUMNS + packed_offset<Right>();
  }
};

// A piece of the input as it was loaded, or zeros outside the image. Padding comes after the norm and the activation.
DEVICE Piece padded(Piece piece, bool inside, bool normed) {
  UNROLL for (int w = 0; w < 4; w++) piece.at[w] = inside || !(READS_SPARE || normed) ? piece.at[w] : 0;
  return piece;
}

// A norm's scale and shift for one piece of channels.
struct PieceAffine {
  float scale[PIECE], shift[PIECE];

  METHOD Piece apply(const Piece& piece, int activation) const {
    float values[PIECE];
    unpack(piece, values);
    UNROLL for (int e = 0; e < PIECE; e++) values[e] = fmaf(values[e], scale[e], shift[e]);
    if (activation == SILU) activate(SILU, values);
    else if (activation == RELU) activate(RELU, values);
    return pack_operands(values);
  }
};
