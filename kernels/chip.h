// What differs by chip, short of the matrix tile (tile.h): the wave, its shuffles, 16-bit types and fast maths.
//
// Every program is compiled with WAVE (32 or 64) and DTYPE (the element type T) defined. There are no system
// includes, because hiprtc has none and ROCm 7 no longer predefines the fixed-width integers.
#pragma once

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__
#define UNROLL _Pragma("unroll")

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;

struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// The codes of `dtype_code` in the runtime's ops/launch.rs.
#define F32 0
#define F16 1
#define BF16 2
#define F64 3
#define U8 4
#define F8E4M3 5
#define F8E5M2 6
#define I8 7
#define U16 8
#define I16 9
#define U32 10
#define I32 11
#define U64 12
#define I64 13

struct f8e4m3 { u8 bits; };
struct f8e5m2 { u8 bits; };

template <int CODE> struct Element;
template <> struct Element<F32> { typedef float Type; };
template <> struct Element<F16> { typedef f16 Type; };
template <> struct Element<BF16> { typedef bf16 Type; };
typedef Element<DTYPE>::Type T;

// Calls `body` with a value of the type that `code` names. A kernel that waits on memory loses nothing by choosing
// its types as it runs, and one program then serves them all.
template <class Body> DEVICE void with_type(int code, Body body) {
  switch (code) {
    case F32: return body(float());
    case F16: return body(f16());
    case BF16: return body(bf16());
    case F64: return body(double());
    case U8: return body(u8());
    case F8E4M3: return body(f8e4m3());
    case F8E5M2: return body(f8e5m2());
    case I8: return body(i8());
    case U16: return body(u16());
    case I16: return body(i16());
    case U32: return body(u32());
    case I32: return body(i32());
    case U64: return body(u64());
    default: return body(i64());
  }
}

template <class To, class From> DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a reinterpretation keeps the size");
#ifdef __CUDA_ARCH__
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
#else
  return __builtin_bit_cast(To, from);
#endif
}

// N words that move with the widest instructions there are.
template <int N> struct alignas(N >= 4 ? 16 : N * 4) Words { u32 at[N]; };

DEVICE int lane() { return threadIdx.x % WAVE; }

// Rounds to nearest even, in the word's high half. The sum would carry some NaNs into the sign bit, so they are set apart.
DEVICE u32 bf16_in_high_half(float value) {
  const u32 bits = bits_as<u32>(value);
  return value != value ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1);
}

DEVICE u32 round_to_bf16(float value) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(0.f), "f"(value));
  return word;
#else
  return bf16_in_high_half(value) >> 16;
#endif
}

#ifdef __CUDA_ARCH__

DEVICE int wave() { return __shfl_sync(~0u, int(threadIdx.x / WAVE), 0); }
DEVICE float shuffle(float value, int from) { return __shfl_sync(~0u, value, from); }
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// Reads memory that no thread writes, here and not later: the compiler would sink a plain prefetch to its first use.
DEVICE Words<4> load_now(const Words<4>* from) {
  Words<4> to;
  asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3]) : "l"(from));
  return to;
}
template <int N> DEVICE Words<N> load_now(const Words<N>* from) { return *from; }
// The same, or zeros, for data that comes from memory and whose neighbours in the cache line are wanted next.
DEVICE Words<4> load_input(const Words<4>* from, bool wanted) {
  Words<4> to = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4]; }"
               : "+r"(to.at[0]), "+r"(to.at[1]), "+r"(to.at[2]), "+r"(to.at[3]) : "l"(from), "r"(int(wanted)));
  return to;
}
// An unwanted load has a predicate here, and gives zeros.
constexpr bool READS_SPARE = false;
DEVICE void keep_order() {}
DEVICE u32 high_halves(u32 low, u32 high) { return __byte_perm(low, high, 0x7632); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float f16_value(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE u32 round_to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
DEVICE u32 round_to_f16_pair(float low, float high) { return round_to_f16(low) | round_to_f16(high) << 16; }

#else

// Telling the compiler that the value is uniform moves the addresses built on it into scalar registers.
DEVICE int wave() { return __builtin_amdgcn_readfirstlane(int(threadIdx.x / WAVE)); }
DEVICE float shuffle(float value, int from) { return __shfl(value, from); }
DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor(value, mask); }
template <int N> DEVICE Words<N> load_now(const Words<N>* from) { return *from; }
DEVICE Words<4> load_input(const Words<4>* from, bool wanted) {
  Words<4> to = {};
  if (wanted) to = *from;
  return to;
}
// The compiler waits at once for a load under a branch, so where that matters an unwanted one reads a spare address.
constexpr bool READS_SPARE = true;
// Stops the scheduler from hoisting a whole unrolled loop's loads, which spills.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
DEVICE u32 high_halves(u32 low, u32 high) { return __builtin_amdgcn_perm(high, low, 0x07060302u); }
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float f16_value(u16 bits) { return bits_as<_Float16>(bits); }
DEVICE u32 round_to_f16(float value) { return bits_as<u16>(_Float16(value)); }
// As a vector, each half is rounded into its place. Joining their bits would take three more instructions.
DEVICE u32 round_to_f16_pair(float low, float high) {
  typedef _Float16 Pair __attribute__((vector_size(4)));
  return bits_as<u32>(Pair{_Float16(low), _Float16(high)});
}

#endif

// A barrier for a block whose threads share nothing but LDS. It waits for LDS alone, so loads from memory stay in
// flight across it, and RDNA's first cache is not emptied. AMD's is written out: LLVM 19 waits for every load before
// RDNA's barrier even between fences that name only LDS, and older versions have no such fences.
#ifndef __CUDA_ARCH__
#if !__has_builtin(__builtin_amdgcn_fence)  // the simulator
#elif defined(__GFX12__)
#define LDS_BARRIER "s_wait_dscnt 0\n s_barrier_signal -1\n s_barrier_wait -1"
#elif defined(__GFX9__) || defined(__GFX10__) || defined(__GFX11__)
#define LDS_BARRIER "s_waitcnt lgkmcnt(0)\n s_barrier"
#endif
#endif
#ifdef LDS_BARRIER
// A wave's own fences are no instructions. They keep the compiler from moving an access to the other side.
DEVICE void lds_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  asm volatile(LDS_BARRIER ::: "memory");
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
#else
#define lds_barrier() __syncthreads()
#endif

// Two values rounded to T, a 16-bit type, in one word.
DEVICE u32 round_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 word;
  if (DTYPE == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  if (DTYPE == F16) return round_to_f16_pair(low, high);
  return high_halves(bf16_in_high_half(low), bf16_in_high_half(high));
#endif
}

// The same in half the instructions, for values that only feed a product. Where bf16 is rounded by hand, half of its
// last place is added as a float, which keeps every NaN and infinity. Ties go away from zero and subnormals towards it.
DEVICE u32 round_operands(float low, float high) {
#if !(__CUDA_ARCH__ >= 800)
  const auto raised = [](float x) { return bits_as<u32>(fmaf(bits_as<float>(bits_as<u32>(x) & 0xff800000u), 1.f / 256, x)); };
  if (DTYPE == BF16) return high_halves(raised(low), raised(high));
#endif
  return round_pair(low, high);
}
