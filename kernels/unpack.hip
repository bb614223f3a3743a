// Undoes pack.hip for a filter, so that a library can read weights that are stored only in packed form.
//
// Layouts: the source is [matrix][tile of lines][tap in time][chunk of depth][tap][step]. The result has any strides, and
// its depth runs through one tap in time after another.
// Tile: a block takes one chunk of one tap, and a thread one element.
// Speed: bound by its scattered writes. A filter is small beside the image that it is for.
#include "tile.h"

// Mirrored by `UnpackArgs` in the runtime.
struct UnpackArgs {
  const T* packed;
  T* plain;
  i64 line_stride, depth_stride, tap_stride;
  u32 chunk_count;  // of all tiles and taps
  int lines, depth, tiles, chunks, taps, time_taps, unused;
};

extern "C" __global__ void __launch_bounds__(256) unpack_filter(const UnpackArgs args) {
  constexpr int LOAD = LOAD_WORDS<Right> * PER_WORD, CHUNK_SIZE = RIGHT_SIZE * CHUNK_STEPS;
  for (u32 at = blockIdx.x; at < args.chunk_count; at += gridDim.x) {
    const int tap = at % args.taps, chunk = at / args.taps % args.chunks;
    const u32 frames = at / args.taps / args.chunks, tiles = frames / args.time_taps;
    const int time = frames % args.time_taps, tile = tiles % args.tiles, matrix = tiles / args.tiles;
    for (int element = threadIdx.x; element < CHUNK_SIZE; element += blockDim.x) {
      const int load = element % RIGHT_SIZE / (LOAD * Right::SLOTS);
      const Place place = Right::place(element / LOAD % Right::SLOTS, load * LOAD + element % LOAD);
      const int line = tile * TILE_COLUMNS + place.line, k = chunk * CHUNK + element / RIGHT_SIZE * DEPTH + place.k;
      if (line >= args.lines || k >= args.depth) continue;
      T* taps = args.plain + (i64(matrix) * args.lines + line) * args.line_stride + (time * args.depth + k) * args.depth_stride;
      taps[tap * args.tap_stride] = args.packed[u64(at) * CHUNK_SIZE + element];
    }
  }
}
