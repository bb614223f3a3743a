// Two passes over the pixels of a convolution's result: `join_parts` ends one whose depth was divided among blocks, and
// `pixel_norm` is the norm that conv.hip fuses where a block holds every channel.
//
// Layouts: parts are dense f32, [part][image][y][x][channel]. The rest have consecutive channels and any pixel strides.
// Speed: bound by memory, or for `join_parts` by the last cache, in which its parts still lie.
#include "steps.h"

constexpr int THREADS = 256;

// The two structs are mirrored under the same names in the runtime.
struct JoinArgs {
  const float* parts;
  const float* bias;  // optional
  const T* residual;  // optional; may be the output itself
  T* output;
  Moment* moments;    // optional: [image][four channels][slot]
  Strides residual_strides, output_strides;
  Closing closing;
  u32 part_count, part_size, count;  // the last, of threads that have work
  u32 channels, width, pixels, slots, unused;
};

struct PixelNormArgs {
  const T* input;  // may be the output itself
  Strides input_strides;
  PixelNorm norm;
  u32 channels, width, height, pixels;  // the last, of all images
  u32 team_bits, first_block;
};

// A wave takes a slot of eight pixels, and a lane four channels of one. Parts are added in order, so results repeat to the bit.
extern "C" __global__ void __launch_bounds__(THREADS) join_parts(const JoinArgs args) {
  constexpr u32 SLOT = 8, ACROSS = WAVE / SLOT;
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.count) return;
  const u32 bands = (args.channels / 4 + ACROSS - 1) / ACROSS, band = index / WAVE % bands;
  const u32 slot = index / WAVE / bands % args.slots, image = index / WAVE / bands / args.slots;
  const u32 channel = (band * ACROSS + lane() % ACROSS) * 4, pixel = slot * SLOT + lane() / ACROSS;
  const bool inside = channel < args.channels && pixel < args.pixels;
  float values[4] = {};
  if (inside) {
    const float* from = args.parts + (image * args.pixels + pixel) * args.channels + channel;
    _Pragma("unroll 4") for (u32 part = 0; part < args.part_count; part++) {
      float terms[4];
      load_values(from + part * args.part_size, terms);
      UNROLL for (int e = 0; e < 4; e++) values[e] += terms[e];
    }
    const u32 y = pixel / args.width, x = pixel - y * args.width;
    const auto offset = [&](const Strides& strides) { return image * strides.image + y * strides.y + x * strides.x + channel; };
    float residual[4] = {};
    if (args.residual) load_values(args.residual + offset(args.residual_strides), residual);
    args.closing.apply(values, args.bias, residual, channel);
    const auto stored = pack(values);
    store_as(args.output + offset(args.output_strides), stored);
    unpack(stored, values);
  }
  if (!args.moments) return;
  const float pivot = shuffle(values[0], lane() % ACROSS);
  float sum = 0.f, squares = 0.f;
  UNROLL for (int e = 0; e < 4; e++) {
    const float distance = inside ? values[e] - pivot : 0.f;
    sum += distance;
    squares = fmaf(distance, distance, squares);
  }
  UNROLL for (int bit = ACROSS; bit < WAVE; bit *= 2) sum += shuffle_xor(sum, bit), squares += shuffle_xor(squares, bit);
  if (!inside || u32(lane()) >= ACROSS) return;
  const float count = 4.f * min(SLOT, args.pixels - slot * SLOT);
  args.moments[(image * (args.channels / 4) + channel / 4) * args.slots + slot] = moment_about(pivot, count, sum, squares);
}

// A team of lanes takes a pixel. Each holds its first runs of N channels, and reads any others twice.
template <int N> DEVICE void normalize_pixels(const PixelNormArgs& args) {
  constexpr int HELD = 4;
  const u32 team = 1u << args.team_bits, gap = team * N, first = (threadIdx.x & (team - 1)) * N;
  const u32 pixel = (args.first_block + blockIdx.x) * (THREADS >> args.team_bits) + (threadIdx.x >> args.team_bits);
  const u32 row = pixel / args.width, x = pixel - row * args.width, image = row / args.height, y = row - image * args.height;
  const auto offset = [&](const Strides& strides) { return image * strides.image + y * strides.y + x * strides.x; };
  const u32 channels = pixel < args.pixels ? args.channels : 0;
  const T* input = args.input + (channels ? offset(args.input_strides) : 0);

  Span<T, N> held[HELD];
  UNROLL for (int r = 0; r < HELD; r++) held[r] = load_as<Span<T, N>>(input + (first + r * gap < channels ? first + r * gap : 0));
  const auto each_run = [&](auto visit) {
    float values[N];
    UNROLL for (int r = 0; r < HELD; r++) {
      UNROLL for (int e = 0; e < N; e++) values[e] = widen(held[r].at[e]);
      if (first + r * gap < channels) visit(first + r * gap, values);
    }
    _Pragma("unroll 1") for (u32 channel = first + HELD * gap; channel < channels; channel += gap) {
      load_values(input + channel, values);
      visit(channel, values);
    }
  };
  float squares = 0.f;
  each_run([&](u32, float (&values)[N]) { UNROLL for (int e = 0; e < N; e++) squares = fmaf(values[e], values[e], squares); });
  _Pragma("unroll 1") for (u32 bit = 1; bit < team; bit *= 2) squares += shuffle_xor(squares, bit);
  const float factor = args.norm.factor(squares, 1.f / args.channels);
  T* output = args.norm.output + offset(args.norm.strides);
  each_run([&](u32 channel, float (&values)[N]) {
    float weights[N];
    args.norm.load_weights(channel, weights);
    args.norm.apply(values, factor, weights);
    if constexpr (N == 1) narrow(values[0], output[channel]);
    else store_as(output + channel, pack(values));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS) pixel_norm(const PixelNormArgs args) { normalize_pixels<1>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) pixel_norm_wide(const PixelNormArgs args) { normalize_pixels<PIECE>(args); }
