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
  u64 count;  // of threads that have work
  u32 channels, width, pixels, slot_pixels, slots;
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

// A thread takes N channels of one slot's pixels.
template <int N> DEVICE void gather(const GatherArgs& args) {
  const u64 index = u64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= args.count) return;
  const u32 units = args.channels / N, channel = index % units * N, slot = index / units % args.slots;
  const i64 image = index / units / args.slots;
  const u32 first = slot * args.slot_pixels, count = min(args.slot_pixels, args.pixels - first);
  const T* plane = args.input + image * args.image_stride + channel * args.channel_stride;

  u32 y = first / args.width, x = first % args.width;
  float pivots[N], sums[N] = {}, squares[N] = {};
  load_values(plane + y * args.y_stride + x * args.x_stride, pivots);
  _Pragma("unroll 4") for (u32 i = 0; i < count; i++) {
    float values[N];
    load_values(plane + y * args.y_stride + x * args.x_stride, values);
    UNROLL for (int e = 0; e < N; e++) {
      const float distance = values[e] - pivots[e];
      sums[e] += distance;
      squares[e] = fmaf(distance, distance, squares[e]);
    }
    if (++x == args.width) x = 0, y++;
  }
  UNROLL for (int e = 0; e < N; e++)
    args.partial[(image * args.channels + channel + e) * args.slots + slot] =
        moment_about(pivots[e], float(count), sums[e], squares[e]);
}

extern "C" __global__ void __launch_bounds__(THREADS) gather_moments(const GatherArgs args) {
  if (args.wide) gather<PIECE>(args);
  else gather<1>(args);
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
