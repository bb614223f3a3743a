// GroupNorm's statistics. The norm itself is a scale and a shift for each channel, which the next convolution or
// elementwise.hip applies.
//
// Layouts: partial moments are [image][unit of channels][slot]. A convolution writes them for units of four channels
// as it finishes; `gather_moments` does for single channels of any tensor.
// Speed: `gather_moments` is bound by memory when its input is channels last. The other two take microseconds.
#include "values.h"

constexpr int THREADS = 256;

// The three structs are mirrored under the same names in the runtime.
struct GatherArgs {
  const T* input;
  Moment* partial;
  i64 image_stride, channel_stride, y_stride, x_stride;
  u32 channels, width, pixels, slots, first_block;
  int wide;  // channels come in whole, aligned pieces
};

struct MergeArgs {
  const Moment* partial;
  const Moment* earlier;  // optional: [image][group], from other parts of the same images
  Moment* merged;         // [image][group]
  u64 group_size;         // in partial moments
};

struct AffineArgs {
  const Moment* moments;
  const float* weight;
  const float* bias;
  float* affine;  // [image][scale, shift][channel]
  u32 count, channels, group_channels;
  float epsilon;
};

// A block takes one slot's pixels for a band of channels. A thread takes N channels of every SHARES-th pixel, so that even
// a small image gives many threads little to do.
constexpr u32 SLOT_PIXELS = 256, SHARES = 16, BAND = THREADS / SHARES;
typedef float Totals[2][PIECE][THREADS];

template <int N> DEVICE void gather(const GatherArgs& args, Totals& totals) {
  const u32 block = args.first_block + blockIdx.x, bands = (args.channels / N + BAND - 1) / BAND;
  const u32 slot = block / bands % args.slots, share = threadIdx.x / BAND;
  const u32 own = (block % bands * BAND + threadIdx.x % BAND) * N, channel = min(own, args.channels - N);
  const i64 image = block / bands / args.slots;
  const u32 first = slot * SLOT_PIXELS, count = min(SLOT_PIXELS, args.pixels - first);
  const T* plane = args.input + image * args.image_stride + channel * args.channel_stride;
  const auto load = [&](u32 pixel, float (&values)[N]) {
    const u32 y = pixel / args.width;
    load_values(plane + y * args.y_stride + (pixel - y * args.width) * args.x_stride, values);
  };

  float pivots[N], sums[N] = {}, squares[N] = {};
  load(first, pivots);
  // In place of a pixel past the end comes the pivot, which adds nothing.
  _Pragma("unroll 8") for (u32 i = 0; i < SLOT_PIXELS; i += SHARES) {
    float values[N];
    load(first + (i + share < count ? i + share : 0), values);
    UNROLL for (int e = 0; e < N; e++) {
      const float distance = values[e] - pivots[e];
      sums[e] += distance;
      squares[e] = fmaf(distance, distance, squares[e]);
    }
  }
  UNROLL for (int e = 0; e < N; e++) totals[0][e][threadIdx.x] = sums[e], totals[1][e][threadIdx.x] = squares[e];
  __syncthreads();
  if (share >= N || own >= args.channels) return;
  float sum = 0.f, square = 0.f;
  for (u32 other = threadIdx.x % BAND; other < THREADS; other += BAND) sum += totals[0][share][other], square += totals[1][share][other];
  float pivot = pivots[0];
  UNROLL for (int e = 1; e < N; e++) pivot = share == e ? pivots[e] : pivot;
  args.partial[(image * args.channels + channel + share) * args.slots + slot] = moment_about(pivot, float(count), sum, square);
}

extern "C" __global__ void __launch_bounds__(THREADS) gather_moments(const GatherArgs args) {
  __shared__ Totals totals;
  if (args.wide) gather<PIECE>(args, totals);
  else gather<1>(args, totals);
}

// The moments of two sets together. The last term is the variance between them.
DEVICE Moment merge(const Moment& a, const Moment& b) {
  const float count = a.count + b.count, share = count > 0.f ? b.count / count : 0.f, gap = b.mean - a.mean;
  return {count, fmaf(gap, share, a.mean), a.squares + b.squares + gap * gap * (a.count * share), 0.f};
}

// A block takes one group of one image. The order of merging is fixed, so results repeat to the bit.
extern "C" __global__ void __launch_bounds__(THREADS) merge_moments(const MergeArgs args) {
  constexpr int IN_FLIGHT = 8;
  __shared__ Moment moments[THREADS];
  const Moment* partial = args.partial + blockIdx.x * args.group_size;
  Moment mine = {};
  for (u64 first = threadIdx.x; first < args.group_size; first += IN_FLIGHT * THREADS) {
    Moment loaded[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      loaded[i] = {};
      if (first + i * THREADS < args.group_size) loaded[i] = partial[first + i * THREADS];
    }
    UNROLL for (int span = IN_FLIGHT / 2; span > 0; span /= 2)
      UNROLL for (int i = 0; i < span; i++) loaded[i] = merge(loaded[i], loaded[i + span]);
    mine = merge(mine, loaded[0]);
  }
  for (int span = THREADS / 2; span > 0; span /= 2) {
    if (threadIdx.x >= span && threadIdx.x < 2 * span) moments[threadIdx.x] = mine;
    __syncthreads();
    if (threadIdx.x < span) mine = merge(mine, moments[threadIdx.x + span]);
  }
  if (threadIdx.x == 0) args.merged[blockIdx.x] = args.earlier ? merge(args.earlier[blockIdx.x], mine) : mine;
}

extern "C" __global__ void __launch_bounds__(THREADS) norm_affine(const AffineArgs args) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  if (index >= args.count) return;
  const u32 image = index / args.channels, channel = index % args.channels;
  const Moment moment = args.moments[index / args.group_channels];
  // An infinite variance would give a scale of zero, and so a finite, wrong picture. Times zero, it is NaN.
  const float variance = relu(moment.squares / moment.count) + moment.squares * 0.f;
  const float scale = args.weight[channel] / sqrtf(variance + args.epsilon);
  float* affine = args.affine + u64(image) * 2 * args.channels + channel;
  affine[0] = scale;
  affine[args.channels] = fmaf(-moment.mean, scale, args.bias[channel]);
}
