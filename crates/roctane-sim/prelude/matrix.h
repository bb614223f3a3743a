// AMD's matrix and dot-product builtins, each defined only for the chips that have it.
//
// With r = lane % 16, g = lane / 16 and e an index into a lane's vector, a lane holds A[r][k], B[k][r] and D[i][r]:
//
//   RDNA3         k = e (lanes 16-31 repeat 0-15)   i = 2e + g
//   RDNA4         k = 8(e / 4) + 4g + e % 4         i = 8g + e
//   CDNA, K = 16  k = 4g + e                        i = 4g + e
//   CDNA, K = 8   k = 2g + e                        i = 4g + e
//   fp8           k = 8g + e                        i as for the chip's other types
//
// A and B map (g, e) to k alike, so the product is a sum over (g, e). Only RDNA3's rounding depends on the order of k.

#if defined(__aarch64__) && !defined(__clang__) && __GNUC__ < 13
#define _Float16 __fp16
#endif

namespace __sim {

template <class T, int n>
struct VectorOf { typedef T type __attribute__((vector_size(n * sizeof(T)))); };
template <class T, int n>
using Vector = typename VectorOf<T, n>::type;

// Wider vectors than the CPU's own would be compiled to scalar code.
#if defined(__AVX512F__)
constexpr int WIDTH = 16;
#elif defined(__AVX2__)
constexpr int WIDTH = 8;
#else
constexpr int WIDTH = 4;
#endif
typedef Vector<int, WIDTH> Ints;
typedef Vector<u32, WIDTH> Bits;
typedef Vector<float, WIDTH> Floats;

constexpr int SIGN = ~0x7fffffff, EXPONENT = 0x7f800000;

// Widens the 16-bit float in the upper half of each word.
template <bool bf16>
SIM_INLINE Floats widen(Ints word) {
  if constexpr (bf16) return (Floats)(word & ~0xffff);
  const Ints magnitude = (word & 0x7fff0000) >> 3, exponent = magnitude & 0x0f800000;
  const Ints normal = magnitude + (112 << 23) + ((exponent == 0x0f800000) & (112 << 23));
  const Ints subnormal = (Ints)((Floats)(magnitude + (113 << 23)) - 0x1p-14f);
  return (Floats)((exponent == 0 ? subnormal : normal) | (word & SIGN));
}

SIM_INLINE Ints larger(Ints x, Ints y) { return x > y ? x : y; }

SIM_INLINE Floats flushed(Floats x) { return (Floats)(((Ints)x & EXPONENT) == 0 ? (Ints)x & SIGN : (Ints)x); }

// The power of two by which RDNA3 aligns a factor. It does not normalise a subnormal f16.
template <bool bf16>
SIM_INLINE Floats alignment(Floats factor) {
  const Ints power = (Ints)factor & EXPONENT;
  if constexpr (bf16) return (Floats)power;
  return (Floats)(power == 0 ? power : larger(power, (Ints)(Floats{} + 0x1p-14f)));
}

// Cuts to a whole number. A negative term, even -0, enters RDNA3's adder as its ones' complement, and so is one short.
SIM_INLINE Bits complemented(Floats units) {
  return (Bits)__builtin_convertvector(units, Ints) + (Bits)((Ints)units >> 31);
}

// Adds two products to `sum` as RDNA3 does (github.com/ROCm/rocm-systems/issues/12056). Each term is cut to a whole
// number of units, with signs taken relative to that of `sum`, and the total is rounded once. The unit is 2^-24 of
// `top`, the larger of the products' alignments, or 2^-26 of the leading bit of `sum` if that is more.
// Terms that are all below 2^-102 give 0.
SIM_INLINE Floats add_two(Floats sum, Floats first, Floats second, Ints top) {
  top = larger(larger(top, Ints{} + (24 << 23)), ((Ints)sum & EXPONENT) - (2 << 23));
  const Bits unit = (Bits)(top | ((Ints)sum & SIGN)) - (24u << 23);
  const Floats per_unit = (Floats)((254u << 23) - unit);
  const Bits products = complemented(first * per_unit) + complemented(second * per_unit);
  const Bits total = (Bits)__builtin_convertvector(sum * per_unit, Ints) + products;
  return __builtin_convertvector((Ints)total, Floats) * (Floats)unit + 0.f;
}

// Adds the product to `sums` in RDNA3's eight steps. The plain `product` serves where a result is not finite, or too
// small for `add_two`.
template <bool bf16, int parts>
SIM_INLINE void add_as_rdna3(Floats* sums, Floats (&a)[2][8 * parts], Floats (&b)[2][8 * parts], const Floats* product) {
  Floats a_powers[2][8 * parts], b_powers[2][8 * parts], plain[16 * parts];
  for (int half = 0; half < 2; half++)
    for (int i = 0; i < 8 * parts; i++)
      a_powers[half][i] = alignment<bf16>(a[half][i]), b_powers[half][i] = alignment<bf16>(b[half][i]);
  for (int i = 0; i < 16 * parts; i++) plain[i] = sums[i] + product[i];

  for (int pair = 0; pair < 8; pair++)
    for (int part = 0; part < parts; part++)
      for (int r = 0; r < 16; r++) {
        const auto times = [&](const Floats* left, const Floats* right) __attribute__((always_inline)) {
          return left[pair * parts + part] * reinterpret_cast<const float*>(right)[r * 8 + pair];
        };
        const Ints top = larger((Ints)times(a_powers[0], b_powers[0]), (Ints)times(a_powers[1], b_powers[1]));
        sums[r * parts + part] = add_two(sums[r * parts + part], times(a[0], b[0]), times(a[1], b[1]), top);
      }

  for (int i = 0; i < 16 * parts; i++) {
    const Ints power = (Ints)plain[i] & EXPONENT;
    const Ints tiny = (sums[i] == 0) & (power > 0) & (power < (29 << 23));
    sums[i] = (tiny | (power == EXPONENT)) ? plain[i] : sums[i];
  }
}

// Adds the transposed product to `d`, whose rows are ordered by (g, e), so that a lane's part is in one piece.
template <bool bf16, int lanes, int words>
static Verdict multiply(Group* group) {
  constexpr bool rdna3 = words == 8;
  constexpr int pairs = rdna3 ? 8 : lanes / 16 * words, parts = 16 / WIDTH;
  if (group->live != ~0ull >> (64 - lanes)) return PARTIAL_WAVE;
  if (rdna3 && (__builtin_memcmp(group->a, group->a + 128, 512) || __builtin_memcmp(group->b, group->b + 128, 512)))
    return HALVES_DIFFER;

  Ints columns[pairs * parts];
  for (int place = 0; place < 16; place++) {
    const int row = (rdna3 ? place % 8 * 2 + place / 8 : place) ^ group->foreign_layout;
#pragma GCC unroll 8
    for (int pair = 0; pair < pairs; pair++)
      reinterpret_cast<u32*>(columns)[pair * 16 + place] = group->a[(pair / words * 16 + row) * words + pair % words];
  }

  Floats a[2][pairs * parts], b[2][pairs * parts];
  for (int i = 0; i < pairs * parts; i++) {
    const Ints of_a = columns[i], of_b = reinterpret_cast<const Ints*>(group->b)[i];
    a[0][i] = widen<bf16>(of_a << 16), a[1][i] = widen<bf16>(of_a);
    b[0][i] = widen<bf16>(of_b << 16), b[1][i] = widen<bf16>(of_b);
    if constexpr (rdna3 && bf16)
      for (int half = 0; half < 2; half++) a[half][i] = flushed(a[half][i]), b[half][i] = flushed(b[half][i]);
  }

  Floats product[16 * parts];
  for (int part = 0; part < parts; part++)
    for (int first = 0; first < 16; first += 8) {
      Floats sums[8] = {};
      for (int half = 0; half < 2; half++)
        for (int pair = 0; pair < pairs; pair++) {
          const float* factors = reinterpret_cast<const float*>(b[half]) + (pair / words * 16 + first) * words + pair % words;
#pragma GCC unroll 8
          for (int r = 0; r < 8; r++) sums[r] += a[half][pair * parts + part] * factors[r * words];
        }
#pragma GCC unroll 8
      for (int r = 0; r < 8; r++) product[(first + r) * parts + part] = sums[r];
    }

  Floats* sums = reinterpret_cast<Floats*>(group->d);
  if constexpr (rdna3) add_as_rdna3<bf16, parts>(sums, a, b, product);
  else
    for (int i = 0; i < 16 * parts; i++) sums[i] += product[i];
  return DONE;
}

// The standard E4M3 has a bias of 7 and a NaN of each sign. CDNA3's, FNUZ, has a bias of 8 and its NaN in the place of -0
// (rocm.docs.amd.com/projects/HIP/en/docs-6.2.0/reference/fp8_numbers.html).
SIM_INLINE float e4m3_value(unsigned char code) {
#ifdef SIM_HAS_FNUZ
  const float step = code == 0x80 ? __builtin_nanf("") : 0x1p-10f;
#else
  const float step = (code & 0x7f) == 0x7f ? __builtin_nanf("") : 0x1p-9f;
#endif
  const int exponent = code >> 3 & 15, steps = exponent ? (8 + code % 8) << (exponent - 1) : code % 8;
  return (code & 0x80 ? -step : step) * steps;
}

template <int lanes>
static Verdict multiply_fp8(Group* group) {
  if (group->live != ~0ull >> (64 - lanes)) return PARTIAL_WAVE;
  float a[lanes / 2][16], b[lanes / 2][16];
  for (int i = 0; i < lanes * 8; i++) {
    const int k = i / 128 * 8 + i % 8, r = i / 8 % 16;
    a[k][r ^ group->foreign_layout] = e4m3_value(reinterpret_cast<const unsigned char*>(group->a)[i]);
    b[k][r] = e4m3_value(reinterpret_cast<const unsigned char*>(group->b)[i]);
  }
  for (int r = 0; r < 16; r++)
    for (int k = 0; k < lanes / 2; k++)
      for (int i = 0; i < 16; i++) group->d[r * 16 + i] += a[k][i] * b[k][r];
  return DONE;
}

template <class Operand, class Sums>
SIM_INLINE Sums offer(const Operand& a, const Operand& b, const Sums& c, u32 line, WaveOp op) {
  constexpr int each = sizeof(Sums) / 4, lanes = 256 / each;
  Lane* me = lane();
  Group* group = me->group;
  const u32 index = me->in_wave % lanes;
  reinterpret_cast<Operand*>(group->a)[index] = a;
  reinterpret_cast<Operand*>(group->b)[index] = b;
  Sums* sums = reinterpret_cast<Sums*>(group->d) + index % 16 * (16 / each) + index / 16;
  *sums = c;
  meet(me, MATRIX, line, op);
  return *sums;
}

template <bool bf16, class Operand, class Sums>
SIM_INLINE Sums matrix(const Operand& a, const Operand& b, const Sums& c, u32 line) {
  return offer(a, b, c, line, multiply<bf16, 1024 / sizeof(Sums), sizeof(Operand) / 4>);
}

}  // namespace __sim

// Templates, so that a kernel that calls none of them compiles none of this.
#define SIM_WMMA(name, T, n, bf16)                                                                       \
  template <bool brain = bf16>                                                                           \
  SIM_INLINE __sim::Vector<float, 8> __builtin_amdgcn_##name(                                            \
      const __sim::Vector<T, n>& a, const __sim::Vector<T, n>& b, const __sim::Vector<float, 8>& c, SIM_LINE) { \
    return __sim::matrix<brain>(a, b, c, line);                                                          \
  }
// The broadcast controls (cbsz, abid, blgp) are not simulated: only a literal 0 converts to their type.
#define SIM_MFMA(name, T, n, bf16)                                                                       \
  template <bool brain = bf16>                                                                           \
  SIM_INLINE __sim::Vector<float, 4> __builtin_amdgcn_##name(                                            \
      const __sim::Vector<T, n>& a, const __sim::Vector<T, n>& b, const __sim::Vector<float, 4>& c,      \
      decltype(nullptr), decltype(nullptr), decltype(nullptr), SIM_LINE) {                               \
    return __sim::matrix<brain>(a, b, c, line);                                                          \
  }

#ifdef SIM_HAS_WMMA_RDNA3
SIM_WMMA(wmma_f32_16x16x16_f16_w32, _Float16, 16, false)
SIM_WMMA(wmma_f32_16x16x16_bf16_w32, short, 16, true)
#endif
#ifdef SIM_HAS_WMMA_RDNA4
SIM_WMMA(wmma_f32_16x16x16_f16_w32_gfx12, _Float16, 8, false)
SIM_WMMA(wmma_f32_16x16x16_bf16_w32_gfx12, short, 8, true)
template <int lanes = 32>
SIM_INLINE __sim::Vector<float, 8> __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(
    const __sim::Vector<int, 2>& a, const __sim::Vector<int, 2>& b, const __sim::Vector<float, 8>& c, SIM_LINE) {
  return __sim::offer(a, b, c, line, __sim::multiply_fp8<lanes>);
}
#endif
#ifdef SIM_HAS_MFMA
SIM_MFMA(mfma_f32_16x16x16f16, _Float16, 4, false)
#endif
#ifdef SIM_HAS_MFMA_BF16_K16
SIM_MFMA(mfma_f32_16x16x16bf16_1k, short, 4, true)
#endif
#ifdef SIM_HAS_MFMA_FP8
template <int lanes = 64>
SIM_INLINE __sim::Vector<float, 4> __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(
    long long a, long long b, const __sim::Vector<float, 4>& c, decltype(nullptr), decltype(nullptr), decltype(nullptr), SIM_LINE) {
  return __sim::offer(a, b, c, line, __sim::multiply_fp8<lanes>);
}
#endif
#ifdef SIM_HAS_MFMA_BF16_K8
SIM_MFMA(mfma_f32_16x16x8bf16, short, 2, true)
#endif

#ifdef SIM_HAS_DOT2
SIM_INLINE float __builtin_amdgcn_fdot2(__sim::Vector<_Float16, 2> a, __sim::Vector<_Float16, 2> b, float c, bool clamp) {
  const float sum = float(a[0]) * float(b[0]) + float(a[1]) * float(b[1]) + c;
  return clamp ? fminf(fmaxf(sum, 0), 1) : sum;
}
#endif
