// What differs by chip in multiplying E4M3 by E4M3, with sums in f32.
//
// Two codes travel as one element of T. Each chip's instruction then takes the very words of tile.h's operands.
#pragma once
#include "tile.h"

// CDNA3 reads its own E4M3, called FNUZ. Its exponent's bias is one more, so every code stands for half as much. It has
// no -0: that code is its NaN, and the standard's NaNs are numbers.
#if defined(__gfx940__) || defined(__gfx941__) || defined(__gfx942__)
constexpr float FP8_PRODUCT_UNIT = 4.f;
DEVICE u32 native_fp8(u32 codes) {
  const u32 magnitudes = codes & 0x7f7f7f7fu, nans = (magnitudes + 0x01010101u) & 0x80808080u;
  return (codes & ((magnitudes + 0x7f7f7f7fu) | 0x7f7f7f7fu) & ~(nans - (nans >> 7))) | nans;
}
#else
constexpr float FP8_PRODUCT_UNIT = 1.f;
DEVICE u32 native_fp8(u32 codes) { return codes; }
#endif

DEVICE void multiply_fp8(Sums& sums, const Left& left, const Right& right) {
  const u32 *a = left.words.at, *b = right.words.at;
#if MATRIX == MMA
  UNROLL for (int j = 0; j < 4; j++) {
    float(&c)[4] = sums.parts[j];
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * j]), "r"(b[2 * j + 1]));
  }
#else
  UNROLL for (int w = 0; w < Left::WORDS; w += 2)
    UNROLL for (int half = 0; half < 2; half++) {
      const Words<2> columns = {b[half * Left::WORDS + w], b[half * Left::WORDS + w + 1]}, rows = {a[w], a[w + 1]};
      HalfSums& c = sums.halves[half];
#if MATRIX == WMMA_RDNA4
      typedef int Codes __attribute__((vector_size(8)));
      c = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(bits_as<Codes>(columns), bits_as<Codes>(rows), c);
#else
      c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bits_as<i64>(columns), bits_as<i64>(rows), c, 0, 0, 0);
#endif
    }
#endif
}
