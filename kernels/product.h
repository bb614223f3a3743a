// What conv.hip and gemm.hip share: their arguments, how blocks divide the work, and the fused steps before the
// product. Those after it are in results.h.
//
// A block is WAVES_DOWN x WAVES_ACROSS waves, and a wave holds ROWS x COLUMNS tiles. Rows are output pixels and
// columns are output channels. ALIGNED promises that channels are consecutive and come in whole, aligned runs.
//
// A LEAN kernel knows no taps in time, parts, borders or per-pixel norms, which cost the others a twentieth of their speed.
// RESIDENT is the second of the launch bounds.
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
  int phase_bits;              // 1 when a 2x upsample is folded in: each of four phases writes every other pixel
  int height, width, out_height, out_width;  // the output's are those of one phase
  int kernel_height, kernel_width, stride_y, stride_x, dilation_y, dilation_x, pad_top, pad_left;
  int input_activation, border;
  Divisor groups, column_blocks, row_blocks, frame_chunks;
  Divisor line;        // the blocks across an image in conv.hip, and its width in gemm.hip
  Divisor part_count;  // the blocks that divide one sum's depth
  u32 part_size, first_block, first_column;
  Closing closing;
  PixelNorm norm;  // its output is optional
  Clip clip;
};

// A place in the depth of a sum, which runs through the chunks of one frame after another.
struct Depth {
  int channel, frame, last_frame;

  // Goes on by a chunk, and returns the distance to the next frame if that starts. After the last, `channel` is past the end.
  METHOD i64 advance(const ProductArgs& args) {
    channel += CHUNK;
    if (LEAN || channel < args.channels || frame == last_frame) return 0;
    const i64 step = args.clip.step(frame);
    channel = 0, frame += args.clip.dilation.value;
    return step;
  }
};

// One wave's share. Blocks that read the same pixels are neighbours, so that all but the first find them in cache.
struct Share {
  int image, group, row_block, phase_y, phase_x;
  int wave_down, first_column;
  int part, first_chunk, chunks;
  const T* input;  // the frame in which its depth starts
  Depth start;
  i64 slot, slots;

  METHOD explicit Share(const ProductArgs& args) {
    u32 block = args.first_block + blockIdx.x;
    const int phases = 1 << 2 * args.phase_bits;
    const int column_block = args.column_blocks.take(block);
    part = LEAN ? 0 : args.part_count.take(block);
    const int phase = block & (phases - 1);
    block >>= 2 * args.phase_bits;
    group = args.groups.take(block), row_block = args.row_blocks.take(block), image = block;
    phase_y = phase / 2, phase_x = phase % 2;
    const int index = wave();
    wave_down = index / WAVES_ACROSS;
    first_column = args.first_column + (column_block * WAVES_ACROSS + index % WAVES_ACROSS) * COLUMNS * TILE_COLUMNS;
    slot = (i64(row_block) * phases + phase) * WAVES_DOWN + wave_down;
    slots = i64(args.row_blocks.value) * phases * WAVES_DOWN;
    find_depth(args);
  }

  // Taps in time that read zeros are left out. If all do, the sum runs over channels past the end, which are zeros too.
  METHOD void find_depth(const ProductArgs& args) {
    const Clip& clip = args.clip;
    const int frame_chunks = args.frame_chunks.value;
    const auto divide = [&](int all) {
      first_chunk = LEAN ? 0 : args.part_count.into(all * part);
      chunks = LEAN ? all : args.part_count.into(all * (part + 1)) - first_chunk;
    };
    if (LEAN || clip.kind == Clip::STILL) {
      divide(frame_chunks);
      input = args.input + image * args.input_strides.image, start = {first_chunk * CHUNK, 0, 0};
      return;
    }
    u32 number = image;
    const int dilation = clip.dilation.value, position = int(clip.outputs.take(number)) * clip.stride - clip.before;
    const auto taps_within = [&](int frames) { return int(clip.dilation.into(max(frames, 0) + dilation - 1)); };
    const int first_tap = taps_within(-position), end_tap = min(clip.taps, taps_within(clip.frames - position));
    divide(max(end_tap - first_tap, 1) * frame_chunks);
    input = args.input, start = {frame_chunks * CHUNK, 0, 0};
    if (end_tap <= first_tap) return;
    u32 tap = first_chunk += first_tap * frame_chunks;
    start.channel = args.frame_chunks.take(tap) * CHUNK;
    start.frame = position + int(tap) * dilation, start.last_frame = position + (end_tap - 1) * dilation;
    input = clip.frame(args.input + number * args.input_strides.image, start.frame);
  }

  // This lane's start in the filter for the wave's j-th column tile. A tile past the end repeats the last one.
  METHOD const T* filter(const ProductArgs& args, int j) const {
    const int tiles = (args.out_channels + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const int tile = min(first_column / TILE_COLUMNS + j, tiles - 1), matrix = group + 2 * phase_y + phase_x;
    const int tile_chunks = args.frame_chunks.value * (LEAN ? 1 : args.clip.taps);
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
