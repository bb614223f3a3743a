// The arithmetic of the general kernels. A program computes in one class, which CLASS names, and learns as it runs
// which of that class's types each tensor holds.
#pragma once
#include "values.h"

constexpr int THREADS = 256;

// The codes of `Class` in the runtime.
#define SINGLE 0
#define DOUBLE 1
#define INTEGER 2

// Integers are held as sign-extended u64, so that they wrap. Every class has u8, the type of truth values.
#if CLASS == INTEGER
typedef u64 Number;
#elif CLASS == DOUBLE
typedef double Number;
#define MATH(name) name
#else
typedef float Number;
#define MATH(name) name##f
#endif

template <class Body> DEVICE void with_class_type(int code, Body body) {
  switch (code) {
#if CLASS == INTEGER
    case I8: return body(i8());
    case U16: return body(u16());
    case I16: return body(i16());
    case U32: return body(u32());
    case I32: return body(i32());
    case U64:
    case I64: return body(u64());
#elif CLASS == DOUBLE
    case F64: return body(double());
#else
    case F32: return body(float());
    case F16: return body(f16());
    case BF16: return body(bf16());
    case F8E4M3: return body(f8e4m3());
    case F8E5M2: return body(f8e5m2());
#endif
    default: return body(u8());
  }
}

template <class To, class E> DEVICE To number(E x) { return To(x); }
template <class To> DEVICE To number(f16 x) { return To(widen(x)); }
template <class To> DEVICE To number(bf16 x) { return To(widen(x)); }
template <class To> DEVICE To number(f8e4m3 x) { return To(widen(x)); }
template <class To> DEVICE To number(f8e5m2 x) { return To(widen(x)); }

// Of the two nearest f32, the one with an odd last bit. Rounding that to a narrower type is as good as rounding once.
DEVICE float round_to_odd(double value) {
  const float near = float(value);
  if (near == value || value != value) return near;
  return bits_as<float>((bits_as<u32>(near) - (fabs(double(near)) > fabs(value))) | 1);
}

// From f64, floats round once. Integers drop the fraction and saturate, and NaN gives 0.
template <class E> DEVICE void round_from(double value, E& to) {
  constexpr bool SIGNED = E(-1) < E(0);
  constexpr E MOST = E(~0ull >> (64 - 8 * sizeof(E) + SIGNED)), LEAST = E(~MOST);
  to = value != value ? E(0) : value >= double(MOST) ? MOST : value <= double(LEAST) ? LEAST : E(value);
}
DEVICE void round_from(double value, double& to) { to = value; }
DEVICE void round_from(double value, float& to) { to = float(value); }
DEVICE void round_from(double value, f16& to) { narrow(round_to_odd(value), to); }
DEVICE void round_from(double value, bf16& to) { narrow(round_to_odd(value), to); }
DEVICE void round_from(double value, f8e4m3& to) { narrow(round_to_odd(value), to); }
DEVICE void round_from(double value, f8e5m2& to) { narrow(round_to_odd(value), to); }

template <class E> DEVICE void convert(float value, E& to) { narrow(value, to); }
template <class E> DEVICE void convert(double value, E& to) { round_from(value, to); }
template <class E> DEVICE void convert(u64 value, E& to) { to = E(value); }

// Mirrored by `Data` in the runtime: a tensor's first element, and its type.
struct Data {
  void* at;
  int type, unused;
};

// Reads a run of N aligned elements at each offset. The type is chosen once, so all the loads are in flight together.
template <int N, int RUNS> DEVICE void load_runs(const Data& from, const i64 (&offsets)[RUNS], Number (&values)[RUNS * N]) {
  with_class_type(from.type, [&](auto tag) {
    typedef decltype(tag) E;
    Span<E, N> spans[RUNS];
    UNROLL for (int r = 0; r < RUNS; r++) spans[r] = load_as<Span<E, N>>(static_cast<const E*>(from.at) + offsets[r]);
    UNROLL for (int i = 0; i < RUNS * N; i++) values[i] = number<Number>(spans[i / N].at[i % N]);
  });
}

template <int N> DEVICE void load_run(const Data& from, i64 offset, Number (&values)[N]) {
  const i64 offsets[1] = {offset};
  load_runs<N>(from, offsets, values);
}

template <int N> DEVICE void store_run(const Data& to, i64 offset, const Number (&values)[N]) {
  with_class_type(to.type, [&](auto tag) {
    typedef decltype(tag) E;
    Span<E, N> span;
    UNROLL for (int i = 0; i < N; i++) convert(values[i], span.at[i]);
    store_as(static_cast<E*>(to.at) + offset, span);
  });
}

DEVICE Number load_one(const Data& from, i64 offset) {
  Number values[1];
  load_run(from, offset, values);
  return values[0];
}

DEVICE void store_one(const Data& to, i64 offset, Number value) {
  const Number values[1] = {value};
  store_run(to, offset, values);
}

// Indices are i32, u32, i64 or u64.
DEVICE void store_index(const Data& to, i64 offset, i64 index) {
  if (to.type == I32 || to.type == U32) static_cast<u32*>(to.at)[offset] = u32(index);
  else static_cast<i64*>(to.at)[offset] = index;
}

DEVICE bool below(Number a, Number b, int type) {
#if CLASS == INTEGER
  if (type != U64) return i64(a) < i64(b);
#endif
  return a < b;
}

// NaN wins both.
DEVICE Number least(Number a, Number b, int type) { return below(b, a, type) || b != b ? b : a; }
DEVICE Number greatest(Number a, Number b, int type) { return below(a, b, type) || b != b ? b : a; }

// The codes of `Fold` in the runtime, and one that keeps the later value.
enum Fold { SUM, PRODUCT, MINIMUM, MAXIMUM, LATEST };

template <class Body> DEVICE void with_fold(int fold, int type, Body body) {
  switch (fold) {
    case SUM: return body([](Number a, Number b) { return a + b; });
    case PRODUCT: return body([](Number a, Number b) { return a * b; });
    case MINIMUM: return body([=](Number a, Number b) { return least(a, b, type); });
    default: return body([=](Number a, Number b) { return greatest(a, b, type); });
  }
}

DEVICE Number folded(int fold, int type, Number a, Number b) {
  if (fold != LATEST) with_fold(fold, type, [&](auto combine) { b = combine(a, b); });
  return b;
}

// The value that a fold leaves others unchanged by.
DEVICE Number neutral(int fold, int type) {
  if (fold == SUM || fold == PRODUCT) return Number(fold == PRODUCT);
#if CLASS == INTEGER
  const u64 most = ~0ull >> (type != U64);
  return fold == MINIMUM ? most : ~most;
#else
  return fold == MINIMUM ? infinity() : -infinity();
#endif
}
