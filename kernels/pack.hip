// Puts matrices and filters in the order in which a wave's lanes hold them (tile.h), padded with zeros.
//
// Layouts: the source has any strides. The result is [matrix][tile of lines][tap in time][chunk of depth][tap][step], where
// lines are a left operand's rows or a right operand's columns.
// Tile: a thread writes one word.
// Speed: bound by its scattered reads. Filters are packed once, and attention's operands are small beside its work.
#include "tile.h"

// Mirrored by `PackArgs` in the runtime.
struct PackArgs {
  const T* source;
  u32* packed;
  i64 matrix_stride, line_stride, depth_stride, tap_y_stride, tap_x_stride, time_stride;
  u64 chunk_count;  // of all tiles and taps
  int lines, depth, tiles, chunks, kernel_height, kernel_width;
  int fold_upsample;  // the matrices are the four 2x2 phases of a 3x3 filter that follows a nearest 2x upsample
  int time_taps;
};

// The source's taps that fall on one input pixel: after an upsample, two of every three share theirs.
struct Range { int first, last; };
DEVICE Range merged_taps(int phase, int tap) { return tap == 0 ? Range{0, phase} : Range{phase + 1, 2}; }

template <class Side, int LINES> DEVICE void pack_side(const PackArgs& args) {
  constexpr int WIDTH = LOAD_WORDS<Side>, TILE_WORDS = Side::WORDS * Side::SLOTS, CHUNK_WORDS = TILE_WORDS * CHUNK_STEPS;
  for (u64 at = blockIdx.x; at < args.chunk_count; at += gridDim.x) {
    u32 rest = u32(at);
    const int tap_x = rest % args.kernel_width;
    rest /= args.kernel_width;
    const int tap_y = rest % args.kernel_height;
    rest /= args.kernel_height;
    const int chunk = rest % args.chunks;
    rest /= args.chunks;
    const int time = rest % args.time_taps;
    rest /= args.time_taps;
    const int tile = rest % args.tiles, matrix = rest / args.tiles;
    const Range ys = args.fold_upsample ? merged_taps(matrix / 2, tap_y) : Range{tap_y, tap_y};
    const Range xs = args.fold_upsample ? merged_taps(matrix % 2, tap_x) : Range{tap_x, tap_x};

    for (int word = threadIdx.x; word < CHUNK_WORDS; word += blockDim.x) {
      const int step = word / TILE_WORDS, load = word % TILE_WORDS / (WIDTH * Side::SLOTS);
      float values[PER_WORD];
      UNROLL for (int i = 0; i < PER_WORD; i++) {
        const Place place = Side::place(word / WIDTH % Side::SLOTS, (load * WIDTH + word % WIDTH) * PER_WORD + i);
        const int line = tile * LINES + place.line, k = chunk * CHUNK + step * DEPTH + place.k;
        values[i] = 0.f;
        if (line >= args.lines || k >= args.depth) continue;
        values[i] = -0.f;  // which adds nothing, not even to -0, so that unpack.hip gives the same bits back
        const T* taps = args.source + matrix * args.matrix_stride + line * args.line_stride + k * args.depth_stride +
                        time * args.time_stride;
        for (int y = ys.first; y <= ys.last; y++)
          for (int x = xs.first; x <= xs.last; x++) values[i] += widen(taps[y * args.tap_y_stride + x * args.tap_x_stride]);
      }
      args.packed[at * CHUNK_WORDS + word] = pack(values).at[0];
    }
  }
}

extern "C" __global__ void __launch_bounds__(256) pack_left(const PackArgs args) { pack_side<Left, TILE_ROWS>(args); }
extern "C" __global__ void __launch_bounds__(256) pack_right(const PackArgs args) { pack_side<Right, TILE_COLUMNS>(args); }
