// Moves a piece of an image into and out of the dense form that a library takes. `im2col` writes, for each output
// pixel, the input pixels under the filter; with a filter of one tap, that is the piece with its padding written out.
// `finish` takes the library's sums to the output, through the steps that conv.hip fuses.
//
// Layouts: the input has any strides, and the output and the residual have consecutive channels. What `im2col` writes
// is [image][y][x][group][tap][channel] or, if it is planar, [image][group][tap][channel][y][x]. Its channels run through
// one tap in time after another, so a library sees a 2-D convolution.
// Tile: a thread moves 16 bytes of one pixel's channels, or one element where those are not aligned. Neighbouring
// threads follow the dense side.
// Speed: bound by memory. `im2col` writes as many times the input as the filter has taps.
#include "steps.h"

// Mirrored by `Im2colArgs` in the runtime. The result has fewer than 2^31 elements.
struct Im2colArgs {
  const T* input;
  const float* affine;  // [image][scale, shift][channel], or null
  T* output;
  i64 image_stride, channel_stride, y_stride, x_stride;
  i64 top, left;  // the first tap's place in the input, which may be in the padding
  u32 count, first_block;
  u32 first_image, images;  // of the result
  u32 groups, channels, height, width;  // of the input; the channels are one group's
  u32 out_height, out_width, kernel_height, kernel_width, step_y, step_x, dilation_y, dilation_x;
  int activation, planar, border, unused;
  Clip clip;
};

// Takes the lowest digit of a mixed-radix number.
DEVICE u32 take(u32& number, u32 radix) {
  const u32 rest = number / radix, digit = number - rest * radix;
  number = rest;
  return digit;
}

template <int N> DEVICE void im2col_run(const Im2colArgs& args) {
  const u32 index = (args.first_block + blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= args.count) return;
  const u32 pixels = args.out_height * args.out_width;
  u32 rest = index, pixel = args.planar ? take(rest, pixels) : 0;
  const u32 line = rest, run = take(rest, args.channels / N), time = take(rest, args.clip.taps);
  const u32 tap_x = take(rest, args.kernel_width), tap_y = take(rest, args.kernel_height);
  const u32 channel = take(rest, args.groups) * args.channels + run * N;
  if (!args.planar) pixel = take(rest, pixels);
  const u32 image = args.first_image + rest;
  u32 clip = image;
  const i64 frame = i64(args.clip.outputs.take(clip)) * args.clip.stride + time * args.clip.dilation.value - args.clip.before;
  const i64 row = args.top + i64(pixel / args.out_width) * args.step_y + tap_y * args.dilation_y;
  const i64 column = args.left + i64(pixel % args.out_width) * args.step_x + tap_x * args.dilation_x;
  const i64 y = source_of<i64>(row, args.height, args.border), x = source_of<i64>(column, args.width, args.border);

  float values[N] = {};
  if (image < args.images && u64(frame) < u32(args.clip.frames) && u64(y) < args.height && u64(x) < args.width) {
    const T* input = args.clip.frame(args.input + clip * args.image_stride, int(frame));
    load_values(input + channel * args.channel_stride + y * args.y_stride + x * args.x_stride, values);
    if (args.affine) {
      const i64 all_channels = args.groups * args.channels;
      const float* scales = args.affine + image * 2 * all_channels + channel;
      UNROLL for (int i = 0; i < N; i++) values[i] = fmaf(values[i], scales[i], scales[all_channels + i]);
      activate(args.activation, values);
    }
  }
  if (args.planar) {
    UNROLL for (int i = 0; i < N; i++) narrow(values[i], args.output[(line * N + i) * pixels + pixel]);
  } else {
    store_values(args.output + index * N, values);
  }
}

// Mirrored by `FinishArgs` in the runtime. The piece has fewer than 2^31 elements.
struct FinishArgs {
  const T* sums;
  const float* bias;  // or null
  const T* residual;  // or null; it may be the output, and so may the sums
  T* output;
  Strides sum_strides, residual_strides, output_strides;
  i64 sum_channel_stride;
  u32 count, first_block, channels, height, width;
  int phase_bits;  // 1 after an upsample, whose four phases lie side by side, the later ones a position further on
  int planar, unused;
  Closing closing;
};

template <int N> DEVICE void finish_run(const FinishArgs& args) {
  u32 rest = (args.first_block + blockIdx.x) * blockDim.x + threadIdx.x;
  if (rest >= args.count) return;
  u32 run = args.planar ? 0 : take(rest, args.channels / N);
  const u32 x = take(rest, args.width), y = take(rest, args.height);
  if (args.planar) run = take(rest, args.channels / N);
  const u32 image = rest, channel = run * N, phase_y = y & args.phase_bits, phase_x = x & args.phase_bits;
  const auto offset = [&](const Strides& strides, u32 row, u32 column) { return image * strides.image + row * strides.y + column * strides.x; };

  const T* sums = args.sums + offset(args.sum_strides, (y >> args.phase_bits) + phase_y, (x >> args.phase_bits) + phase_x) +
                  ((2 * phase_y + phase_x) * args.channels + channel) * args.sum_channel_stride;
  float values[N], terms[N] = {};
  if (args.planar) {
    UNROLL for (int i = 0; i < N; i++) values[i] = widen(sums[i * args.sum_channel_stride]);
  } else {
    load_values(sums, values);
  }
  if (args.residual) load_values(args.residual + offset(args.residual_strides, y, x) + channel, terms);
  args.closing.apply(values, args.bias, terms, channel);
  store_values(args.output + offset(args.output_strides, y, x) + channel, values);
}

extern "C" __global__ void __launch_bounds__(256) im2col(const Im2colArgs args) { im2col_run<1>(args); }
extern "C" __global__ void __launch_bounds__(256) im2col_wide(const Im2colArgs args) { im2col_run<PIECE>(args); }
extern "C" __global__ void __launch_bounds__(256) finish(const FinishArgs args) { finish_run<1>(args); }
extern "C" __global__ void __launch_bounds__(256) finish_wide(const FinishArgs args) { finish_run<PIECE>(args); }
