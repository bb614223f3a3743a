// Lines of small weights: GGUF's block formats, fp8, or PLAIN elements of T. FORMAT names one, and BLOCK_VALUES and
// BLOCK_BYTES give its block.
//
// A line is consecutive blocks. In every format, 16 consecutive values (a run) share a scale and a shift, and their codes
// come from 16 consecutive bytes. `fetch` only loads, and `decode` only computes, so many loads can be in flight. Two runs
// whose numbers differ in PAIR_BIT have their codes in the same bytes. A thread takes both, and loads those once.
#pragma once
#include "functions.h"

// The codes of `Format` in the runtime. GGUF's are the file's own.
enum { PLAIN = 0, Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q8_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Q8_K, E4M3 = 64, E5M2 };

constexpr int RUN_VALUES = 16, BLOCK_RUNS = BLOCK_VALUES / RUN_VALUES;
constexpr bool FP8 = FORMAT == E4M3 || FORMAT == E5M2, SIGNED_BYTES = FORMAT == Q8_0 || FORMAT == Q8_1 || FORMAT == Q8_K;
constexpr int PAIR_BIT = FORMAT == Q6_K ? 2 : FORMAT >= Q2_K && FORMAT <= Q5_K;

// The code that stands for zero.
constexpr int ZERO = FORMAT == Q4_0 ? 8 : FORMAT == Q5_0 ? 16 : FORMAT == Q3_K ? 4 : FORMAT == Q6_K ? 32 : SIGNED_BYTES ? 128 : 0;

// A run's number in its line. The bit that tells it from the other of its pair is kept apart, so that the compiler sees
// what the two have in common.
struct RunNumber {
  u32 common, own;

  METHOD u32 whole() const { return common + own; }
  METHOD u32 block() const { return common / BLOCK_RUNS + own / BLOCK_RUNS; }
  METHOD u32 operator&(u32 bits) const { return (common & bits) | (own & bits); }
};

template <int BIT> DEVICE RunNumber run_of(u32 pair, u32 which) {
  return {pair >> BIT << (BIT + 1) | (pair & ((1 << BIT) - 1)), which << BIT};
}

DEVICE u32 at_most(u32 value, u32 last) { return value < last ? value : last; }

// Sixteen bytes of a block, which is aligned only as far as its size allows.
constexpr int ALIGNMENT = BLOCK_BYTES % 4 ? 2 : BLOCK_BYTES % 16 ? 4 : 16;
struct alignas(ALIGNMENT) Stored { u16 at[8]; };

#ifdef __CUDA_ARCH__

// NVIDIA loads only aligned words, so bytes that start between two are moved into place afterwards.
struct Bytes {
  Words<4> words;
  u32 last, bits_before;
};
DEVICE Bytes load_bytes(const u8* block, int offset) {
  if (ALIGNMENT == 16) return {load_as<Words<4>>(block + offset)};
  const u32 before = ALIGNMENT == 2 ? (u32(u64(block)) ^ offset) & 2 : 0;
  Bytes bytes = {{}, load_as<u16>(block + offset + 14), 8 * before};
  UNROLL for (int w = 0; w < 4; w++) bytes.words.at[w] = load_as<u32>(block - before + offset + 4 * w);
  return bytes;
}
DEVICE u32 word_of(const Bytes& bytes, int w) {
  return ALIGNMENT > 2 ? bytes.words.at[w] : __funnelshift_r(bytes.words.at[w], w < 3 ? bytes.words.at[w + 1] : bytes.last, bytes.bits_before);
}

// A byte as a float, plus EXCESS. Conversions are slow, but a byte among the right bits is already a float.
constexpr int EXCESS = SIGNED_BYTES ? -ZERO : 128;
DEVICE float byte_value(u32 word, int i) {
  if (SIGNED_BYTES) return bits_as<float>(__byte_perm(word, 0x4b000000u, 0x7440 + i)) - float((1 << 23) + ZERO);
  return bits_as<float>(__byte_perm(word, 0x43000000u, 0x7044 + (i << 8)));
}
DEVICE u32 as_it_is(u32 word) { return word; }
// Two bytes of a word, each as the high byte of a half.
DEVICE u32 two_high_bytes(u32 word, int half) { return __byte_perm(word, 0, half ? 0x3424 : 0x1404); }

#else

typedef Words<4> Bytes;
DEVICE Bytes load_bytes(const u8* block, int offset) { return bits_as<Bytes>(load_as<Stored>(block + offset)); }
DEVICE u32 word_of(const Bytes& bytes, int w) { return bytes.at[w]; }

constexpr int EXCESS = 0;
DEVICE float byte_value(u32 word, int i) { return float(word >> 8 * i & 0xff); }
// AMD converts a whole byte in one instruction. Its compiler would take a word's mask apart, and need two.
DEVICE u32 as_it_is(u32 word) { return bits_as<u32>(settled(bits_as<float>(word))); }
DEVICE u32 two_high_bytes(u32 word, int half) { return __builtin_amdgcn_perm(0, word, half ? 0x03040204u : 0x01040004u); }

#endif

// What a run needs of its block: the low bits of its codes, their high bits, and the words that hold its scales.
struct Fetched {
  Bytes low, high;
  Words<4> head;
  Span<T, RUN_VALUES> plain;
};

// In blocks of 256 values, the bits of a run's number pick bytes (1: the second 16 of 32) or fields of them.
DEVICE Fetched fetch(const u8* block, RunNumber r) {
  const auto half = [&](int offset) -> u32 { return load_as<u16>(block + offset); };
  const int side = (r & 1) * 16;
  if constexpr (FORMAT == Q4_0 || FORMAT == Q4_1) {
    return {load_bytes(block, BLOCK_BYTES - 16), {}, {half(0), half(2)}};
  } else if constexpr (FORMAT == Q5_0 || FORMAT == Q5_1) {
    return {load_bytes(block, BLOCK_BYTES - 16), {}, {half(0), half(2), half(BLOCK_BYTES - 20 + 2 * (r & 1))}};
  } else if constexpr (FORMAT == Q8_0 || FORMAT == Q8_1) {
    return {load_bytes(block, BLOCK_BYTES - 32 + side), {}, {half(0)}};
  } else if constexpr (FORMAT == Q2_K) {
    return {load_bytes(block, 16 + (r & 8) * 4 + side), {}, {half(80), half(82), block[r & 15]}};
  } else if constexpr (FORMAT == Q3_K) {
    return {load_bytes(block, 32 + (r & 8) * 4 + side), load_bytes(block, side), {half(108), block[96 + (r & 7)], block[104 + (r & 3)]}};
  } else if constexpr (FORMAT == Q4_K || FORMAT == Q5_K) {
    return {load_bytes(block, (FORMAT == Q4_K ? 16 : 48) + (r & 12) * 8 + side), load_bytes(block, 16 + side), load_as<Words<4>>(block)};
  } else if constexpr (FORMAT == Q6_K) {
    return {load_bytes(block, (r & 8) * 8 + (r & 3) * 16), load_bytes(block, 128 + (r & 8) * 4 + side), {half(208), block[192 + (r & 15)]}};
  } else if constexpr (FORMAT == Q8_K) {
    return {load_bytes(block, 4 + (r & 15) * 16), {}, {load_as<u32>(block)}};
  } else if constexpr (FP8) {
    return {load_bytes(block, 0)};
  } else {
    return {{}, {}, {}, load_as<Span<T, RUN_VALUES>>(block)};
  }
}

// What was fetched for the second run of a pair, with all that the first has too taken from there. Its own loads of
// those are then unused, and the compiler drops them.
template <int BIT> DEVICE Fetched second_of(const Fetched& first, Fetched second) {
  if (FP8 || FORMAT == PLAIN) return second;
  if (BIT == PAIR_BIT && !SIGNED_BYTES) second.low = first.low;
  second.high = first.high;
  constexpr int COMMON_WORDS = FORMAT == Q4_K || FORMAT == Q5_K ? 4 : FORMAT == Q3_K || FORMAT == Q6_K ? 1 : 2;
  UNROLL for (int w = 0; w < COMMON_WORDS; w++) second.head.at[w] = first.head.at[w];
  return second;
}

// A value is `(byte_value(code) - OFFSET) * scale + shift`.
struct Run {
  Words<4> codes;
  float scale, shift;
};

constexpr u32 EACH_BYTE = 0x01010101u;
// Codes that are small, or centred on zero, move up in their bytes. The excess would cost their sums too many bits.
constexpr int LIFT = !EXCESS ? 0 : FORMAT == Q2_K || FORMAT == Q3_K ? 4 : FORMAT == Q4_0 ? 3 : FORMAT == Q5_0 ? 2 : 0;
// What `byte_value` gives for a code that stands for zero.
constexpr float OFFSET = (ZERO << LIFT) + EXCESS;

// Q4_K and Q5_K hold a 6-bit scale and minimum for each eighth of a block. The last four borrow the top bits of the rest.
DEVICE float six_bits(u32 first_four, u32 nibbles, RunNumber r) {
  const bool late = r & 8;
  const u32 four = (first_four >> (late ? 2 : 0) & EACH_BYTE * (late ? 0x30 : 0x3f)) | (nibbles & EACH_BYTE * (late ? 0x0f : 0));
  return float(u8(four >> (r.common & 6) * 4 >> (r.own & 6) * 4));
}

// `scale` is that of an fp8 line.
DEVICE Run decode(const Fetched& from, RunNumber r, float scale) {
  const u32(&head)[4] = from.head.at;
  const float first = f16_value(u16(head[0])), second = f16_value(u16(head[1]));
  Run run = {{}, first / (1 << LIFT), 0.f};
  UNROLL for (int w = 0; w < 4; w++) {
    const auto low = [&](u32 bit, int bits) { return word_of(from.low, w) >> bit & EACH_BYTE * ((1 << bits) - 1); };
    const auto high = [&](u32 bit, int bits) { return word_of(from.high, w) >> bit & EACH_BYTE * ((1 << bits) - 1); };
    u32 codes = word_of(from.low, w) ^ (SIGNED_BYTES ? EACH_BYTE * 0x80 : 0);
    if (FORMAT == Q4_0 || FORMAT == Q4_1) codes = low((r & 1) * 4, 4);
    if (FORMAT == Q5_0 || FORMAT == Q5_1) codes = low((r & 1) * 4, 4) | ((head[2] >> 4 * w & 15) * 0x02040810u & EACH_BYTE * 16);
    if (FORMAT == Q2_K) codes = low(r & 6, 2);
    if (FORMAT == Q3_K) codes = low(r & 6, 2) | high((r & 14) / 2, 1) << 2;
    if (FORMAT == Q4_K) codes = low((r & 2) * 2, 4);
    if (FORMAT == Q5_K) codes = low((r & 2) * 2, 4) | high((r & 14) / 2, 1) << 4;
    if (FORMAT == Q6_K) codes = low(r & 4, 4) | high(r & 6, 2) << 4;
    run.codes.at[w] = as_it_is(codes << LIFT);
  }
  if (FORMAT == Q4_1 || FORMAT == Q5_1) run.shift = second;
  if (FORMAT == Q2_K) run.scale *= float(head[2] & 15), run.shift = -second * float(head[2] >> 4);
  if (FORMAT == Q3_K) run.scale *= float(int((head[1] >> (r & 8) / 2 & 15) | (head[2] >> (r & 12) / 2 & 3) << 4) - 32);
  if (FORMAT == Q4_K || FORMAT == Q5_K) {
    run.scale *= six_bits(head[1], head[3], r);
    run.shift = -f16_value(u16(head[0] >> 16)) * six_bits(head[2], head[3] >> 4, r);
  }
  if (FORMAT == Q6_K) run.scale *= float(i8(head[1]));
  if (FORMAT == Q8_K) run.scale = bits_as<float>(head[0]);
  if (FP8) run.scale = scale;
  return run;
}

// Two fp8 codes of a word as two of f16, which are FP8_UNIT times too small.
#if __CUDA_ARCH__ >= 890
constexpr float FP8_UNIT = 1.f;
DEVICE u32 fp8_pair(u32 word, int half) {
  u32 pair = two_high_bytes(word, half);
  if (FORMAT == E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(word >> 16 * half)));
  return pair;
}
#else
constexpr float FP8_UNIT = FORMAT == E4M3 ? 256.f : 1.f;
DEVICE u32 fp8_pair(u32 word, int half) {
  const u32 pair = two_high_bytes(word, half), magnitudes = pair >> 1 & 0x3f803f80u;
  // Only E4M3's NaN carries into the exponent's first bit.
  return FORMAT == E5M2 ? pair : (pair & 0x80008000u) | magnitudes | ((magnitudes + 0x00800080u) & 0x40004000u);
}
#endif

// The four values of one word of a run's codes. Unless EXACT they cost a sum less, and are off by up to 2^-16 of a step.
template <bool EXACT> DEVICE void values_of(const Run& run, int w, float* values) {
  const u32 word = run.codes.at[w];
  UNROLL for (int i = 0; i < 4; i++) {
    if (FP8) values[i] = settled(f16_value(u16(fp8_pair(word, i / 2) >> i % 2 * 16)) * (run.scale * FP8_UNIT));
    else if (EXACT) values[i] = settled(fmaf(byte_value(word, i) - OFFSET, run.scale, run.shift));
    else values[i] = fmaf(byte_value(word, i), run.scale, fmaf(-OFFSET, run.scale, run.shift));
  }
}

// Mirrored by `Scales` in the runtime: one for each line, one for all, or none.
struct Scales {
  const float* start;
  i64 stride;

  METHOD float of(u32 line) const { return start ? start[line * stride] : 1.f; }
};
