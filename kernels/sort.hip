// Sorts rows of any type and length with a bitonic network (Batcher, 1968). Ties go by place, so the sort is stable.
//
// Layout: contiguous rows, each padded to a power of two and laid end to end as pairs of a key and a place.
// Tile: a block takes 1024 pairs through every step that stays within them, in LDS. A step that reaches further is a
// launch of its own.
// Speed: bound by LDS for rows up to 1024, and by memory beyond.
#include "numbers.h"

constexpr int TILE = 1024;

// Mirrored by `SortArgs` in the runtime.
struct SortArgs {
  Data input, output;
  u64* keys;  // absent, like the places, when a row fits a tile
  u32* places;
  u64 rows, length, first_block;
  u32 padded_log2, descending;
  u32 first_stage, last_stage;  // stage s merges runs into ones of 2^s
  u32 step, unused;             // for `sort_step`: pairs are 2^step apart
};

// Keys are in the order of their values. NaN is above all, and the two zeros are equal.
DEVICE u64 key_at(const Data& input, u64 offset) {
  constexpr u64 TOP = 1ull << 63;
  if (input.type == U64 || input.type == I64) return static_cast<const u64*>(input.at)[offset] ^ (input.type == I64 ? TOP : 0);
  double value;
  with_type(input.type, [&](auto tag) { value = number<double>(static_cast<const decltype(tag)*>(input.at)[offset]); });
  const u64 bits = bits_as<u64>(value);
  return value != value ? ~0ull : value < 0 ? ~bits : bits | TOP;
}

// Orders pair number `pair` of a step. `first` is where `keys` begins among all the rows.
DEVICE void exchange(const SortArgs& args, u64* keys, u32* places, u64 first, u64 pair, u32 stage, u32 step) {
  const u64 reach = 1ull << step, low = 2 * pair - (pair & (reach - 1)), high = low + reach;
  const bool falling = stage < args.padded_log2 && (first + low) >> stage & 1;
  const u64 low_key = keys[low], high_key = keys[high];
  const u32 low_place = places[low], high_place = places[high];
  if ((low_key == high_key ? low_place > high_place : low_key > high_key) == falling) return;
  keys[low] = high_key, keys[high] = low_key;
  places[low] = high_place, places[high] = low_place;
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_tiles(const SortArgs args) {
  __shared__ u64 keys[TILE];
  __shared__ u32 places[TILE];
  const u64 first = (args.first_block + blockIdx.x) * TILE, mask = (1ull << args.padded_log2) - 1;
  for (int i = threadIdx.x; i < TILE; i += THREADS) {
    const u64 row = (first + i) >> args.padded_log2, place = (first + i) & mask;
    if (args.first_stage > 1) {
      keys[i] = args.keys[first + i], places[i] = args.places[first + i];
    } else {
      const bool real = row < args.rows && place < args.length;
      keys[i] = real ? key_at(args.input, row * args.length + place) ^ -u64(args.descending) : ~0ull;
      places[i] = u32(place);
    }
  }
  __syncthreads();
  for (u32 stage = args.first_stage; stage <= args.last_stage; stage++)
    for (int step = min(stage, 10u) - 1; step >= 0; step--) {
      for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS) exchange(args, keys, places, first, pair, stage, step);
      __syncthreads();
    }
  for (int i = threadIdx.x; i < TILE; i += THREADS) {
    const u64 row = (first + i) >> args.padded_log2, place = (first + i) & mask;
    if (args.last_stage < args.padded_log2) args.keys[first + i] = keys[i], args.places[first + i] = places[i];
    else if (row < args.rows && place < args.length) store_index(args.output, row * args.length + place, places[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) sort_step(const SortArgs args) {
  const u64 first = (args.first_block + blockIdx.x) * (TILE / 2);
  for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS)
    exchange(args, args.keys, args.places, 0, first + pair, args.last_stage, args.step);
}
