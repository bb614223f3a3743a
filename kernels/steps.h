// What lies around a convolution's product, whichever algorithm runs it: where its frames are, what its padding holds,
// and what becomes of its sums. The structs are mirrored under the same names in the runtime.
#pragma once
#include "values.h"

struct Strides { i64 image, y, x; };

// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery, 1994). Unlike a division, that is quick, and
// leaves a value that the whole wave shares in a scalar register.
struct Divisor {
  u32 value, reciprocal, shift;

  METHOD u32 into(u32 number) const { return (u32(u64(number) * reciprocal >> 32) + number) >> shift; }
  // Takes the lowest digit of a mixed-radix number.
  METHOD u32 take(u32& number) const {
    const u32 rest = into(number), digit = number - rest * value;
    number = rest;
    return digit;
  }
};

// The codes of `Border` in the runtime.
#define ZEROS 0
#define REFLECT 1
#define REPLICATE 2

// The row or column whose value a place in the padding takes. With zeros, that is the place itself. A side of one pixel
// has nothing to reflect, and is repeated.
template <class I> DEVICE I source_of(I place, I size, int border) {
  const I nearest = place < 0 ? 0 : place >= size ? size - 1 : place;
  return border == ZEROS ? place : border == REFLECT && size > 1 ? 2 * nearest - place : nearest;
}

constexpr int LISTED_FRAMES = 24;

// A filter's taps in time. Each image of the input is a clip, and gives `outputs` images of the result. Tap t of output o
// reads frame `o * stride + t * dilation - before`, or zeros where there is none.
struct Clip {
  enum Kind { STILL, STRIDED, LISTED };
  Divisor outputs, dilation;
  int kind, frames, taps, stride, before, unused;
  i64 frame_stride;
  const T* list[LISTED_FRAMES];

  METHOD const T* frame(const T* clip, int index) const { return kind == LISTED ? list[index] : clip + index * frame_stride; }
  // From a frame to that of the next tap. Listed frames have no dilation.
  METHOD i64 step(int index) const { return kind == LISTED ? list[index + 1] - list[index] : dilation.value * frame_stride; }
};

#define LEAKY_RELU 4

// `activation(scale * (sum + bias) + residual)`, where the activation is IDENTITY, RELU or LEAKY_RELU.
struct Closing {
  const float* slopes;  // optional: [output channel], in place of `slope`
  float scale, slope;
  int activation, unused;

  // Channels past `last` take its slope.
  template <int N> METHOD void load_slopes(int channel, int last, float (&to)[N]) const {
    UNROLL for (int e = 0; e < N; e++) to[e] = slope;
    if (!slopes) return;
    UNROLL for (int e = 0; e < N; e++) to[e] = slopes[min(channel + e, last)];
  }

  // All of it, for consecutive channels. `bias` may be null.
  template <int N> METHOD void apply(float (&sums)[N], const float* bias, const float (&residual)[N], int channel) const {
    UNROLL for (int e = 0; e < N; e++) sums[e] = fmaf(sums[e] + (bias ? bias[channel + e] : 0.f), scale, residual[e]);
    if (activation != LEAKY_RELU) return activate(activation == RELU ? RELU : IDENTITY, sums);
    float own[N];
    load_slopes(channel, channel + N - 1, own);
    UNROLL for (int e = 0; e < N; e++) sums[e] = sums[e] < 0.f ? sums[e] * own[e] : sums[e];
  }
};

// The RMS norm of each pixel's channels, and where it goes.
struct PixelNorm {
  T* output;
  const float* weight;  // optional: [channel]
  Strides strides;
  float epsilon;
  int silu;

  // An infinite sum would give a factor of zero, and so a finite, wrong picture. Times zero, it is NaN.
  METHOD float factor(float squares, float per_channel) const {
    return rsqrtf(fmaf(squares, per_channel, epsilon)) + squares * 0.f;
  }

  template <int N> METHOD void load_weights(int channel, float (&to)[N]) const {
    UNROLL for (int e = 0; e < N; e++) to[e] = 1.f;
    if (weight) load_values(weight + channel, to);
  }

  template <int N> METHOD void apply(float (&values)[N], float factor, const float (&weights)[N]) const {
    UNROLL for (int e = 0; e < N; e++) values[e] *= factor * weights[e];
    if (silu) activate(SILU, values);
  }
};
