// The matrix tile: one wave adds Left (16 x DEPTH) times Right (DEPTH x 32) to Sums (16 x 32, f32).
//
// MATRIX picks the chip's instruction. Whatever it is, the kernels see the same two things:
// - A lane's sums are runs of eight consecutive columns, at `lane_row(r)` and `lane_column(c)`. Columns are channels,
//   so results leave as 16-byte stores with no transposition. Right's columns are permuted to make that so.
// - An operand can be packed (pack.hip) in the order in which the lanes hold it, and then goes from memory to
//   registers in coalesced loads without passing through LDS. `place(slot, i)` says which element of the tile is the
//   i-th of the lanes in a slot; lanes that hold the same values share a slot.
//
// A product does not depend on the order of k, so long as both operands agree. Each chip gets the order that
// makes its loads widest.
#pragma once
#include "values.h"

// The codes of `MatrixUnit` in the runtime.
#define FMA 0
#define FMA_DOT2 1
#define WMMA_RDNA3 2
#define WMMA_RDNA4 3
#define MFMA 4
#define MMA 5

constexpr int TILE_ROWS = 16, TILE_COLUMNS = 32, RUN = 8;

// `line` is a row of Left or a column of Right.
struct Place { int line, k; };

#if MATRIX == MMA

constexpr int DEPTH = 16, LANE_ROWS = 2, LANE_RUNS = 1, ROW_LANE_BITS = 28;
DEVICE int lane_row(int r) { return lane() / 4 + 8 * r; }
DEVICE int lane_column(int) { return lane() % 4 * RUN; }

struct Left {
  static constexpr int SLOTS = 32, WORDS = 4;
  Words<WORDS> words;
  DEVICE int slot() { return lane(); }
  DEVICE Place place(int slot, int i) { return {slot / 4 + i / 2 % 2 * 8, slot % 4 * 2 + i % 2 + i / 4 * 8}; }
};
struct Right {
  static constexpr int SLOTS = 32, WORDS = 8;
  Words<WORDS> words;
  DEVICE int slot() { return lane(); }
  DEVICE Place place(int slot, int i) {
    return {slot / 8 * 8 + i / 4 * 2 + slot / 4 % 2, slot % 4 * 2 + i % 2 + i / 2 % 2 * 8};
  }
};
struct Sums {
  float parts[4][4];
  METHOD float get(int r, int, int e) const { return parts[e / 2][2 * r + e % 2]; }
  METHOD void set(int r, int, int e, float value) { parts[e / 2][2 * r + e % 2] = value; }
};

DEVICE Left load_left(const T* lds, int pitch) {
  const u32 address = u32(__cvta_generic_to_shared(lds + lane() % 16 * pitch + lane() / 16 * 8));
  Left left;
  u32(&a)[4] = left.words.at;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(address) : "memory");
  return left;
}

#if DTYPE == F16
#define MMA_INSTRUCTION "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#else
#define MMA_INSTRUCTION "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#endif

DEVICE void multiply(Sums& sums, const Left& left, const Right& right) {
  const u32 *a = left.words.at, *b = right.words.at;
  UNROLL for (int j = 0; j < 4; j++) {
    float(&c)[4] = sums.parts[j];
    asm(MMA_INSTRUCTION " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * j]), "r"(b[2 * j + 1]));
  }
}

#elif MATRIX == WMMA_RDNA3 || MATRIX == WMMA_RDNA4 || MATRIX == MFMA

// AMD's instructions leave a lane with one column of their result. They are given the operands swapped, so that
// this is one row of ours. Two of them, the halves, make up the 32 columns.
constexpr int DEPTH = MATRIX == MFMA ? 32 : 16, LANE_ROWS = 1, LANE_RUNS = 64 / WAVE, ROW_LANE_BITS = 15;
constexpr int LANE_DEPTH = MATRIX == WMMA_RDNA3 ? 16 : 8, HALF_SUMS = 256 / WAVE;
DEVICE int lane_row(int) { return lane() % 16; }
DEVICE int lane_column(int c) { return 16 * c + lane() / 16 * RUN; }

struct Left {
  static constexpr int SLOTS = 16 * DEPTH / LANE_DEPTH, WORDS = LANE_DEPTH / 2;
  Words<WORDS> words;
  DEVICE int slot() { return lane() % SLOTS; }
  DEVICE Place place(int slot, int i) { return {slot % 16, slot / 16 * LANE_DEPTH + i}; }
};
struct Right {
  static constexpr int SLOTS = Left::SLOTS, WORDS = 2 * Left::WORDS;
  Words<WORDS> words;
  DEVICE int slot() { return Left::slot(); }
  DEVICE Place place(int slot, int i) {
    const int r = slot % 16, half = i / LANE_DEPTH;
    const int column = MATRIX == WMMA_RDNA3   ? 16 * half + r % 2 * 8 + r / 2
                       : MATRIX == WMMA_RDNA4 ? 16 * half + r
                                              : r / 4 * 8 + 4 * half + r % 4;
    return {column, Left::place(slot, i % LANE_DEPTH).k};
  }
};

typedef float HalfSums __attribute__((vector_size(HALF_SUMS * 4)));
struct Sums {
  HalfSums halves[2];
  METHOD float get(int, int c, int e) const { return halves[(c * RUN + e) / HALF_SUMS][e % HALF_SUMS]; }
  METHOD void set(int, int c, int e, float value) { halves[(c * RUN + e) / HALF_SUMS][e % HALF_SUMS] = value; }
};

DEVICE Left load_left(const T* lds, int pitch) {
  const Place first = Left::place(Left::slot(), 0);
  return load_as<Left>(lds + first.line * pitch + first.k);
}

#if MATRIX == WMMA_RDNA3 && DTYPE == F16
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c)
#elif MATRIX == WMMA_RDNA3
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c)
#elif MATRIX == WMMA_RDNA4 && DTYPE == F16
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)
#elif MATRIX == WMMA_RDNA4
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c)
#elif DTYPE == F16
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define OPERAND_WORDS 2
#elif defined(__gfx908__)
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_mfma_f32_16x16x8bf16(a, b, c, 0, 0, 0)
#define OPERAND_WORDS 1
#else
#define MATRIX_INSTRUCTION(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
#define OPERAND_WORDS 2
#endif
#ifndef OPERAND_WORDS
#define OPERAND_WORDS Left::WORDS
#endif

#if DTYPE == F16
typedef _Float16 Operand __attribute__((vector_size(OPERAND_WORDS * 4)));
#else
typedef short Operand __attribute__((vector_size(OPERAND_WORDS * 4)));
#endif

DEVICE Operand operand(const u32* words) {
  Words<OPERAND_WORDS> part;
  UNROLL for (int w = 0; w < OPERAND_WORDS; w++) part.at[w] = words[w];
  return bits_as<Operand>(part);
}

DEVICE void multiply(Sums& sums, const Left& left, const Right& right) {
  UNROLL for (int w = 0; w < Left::WORDS; w += OPERAND_WORDS)
    UNROLL for (int half = 0; half < 2; half++)
      sums.halves[half] = MATRIX_INSTRUCTION(operand(right.words.at + half * Left::WORDS + w),
                                             operand(left.words.at + w), sums.halves[half]);
}

#else

// No matrix unit, or f32: an outer product in registers, two words deep so that LDS is read in pairs.
constexpr int DEPTH = 2 * PER_WORD, LANE_ROWS = 64 / WAVE, LANE_RUNS = 1, ROW_LANE_BITS = WAVE - 4;
DEVICE int lane_row(int r) { return lane() / 4 + 8 * r; }
DEVICE int lane_column(int) { return lane() % 4 * RUN; }

struct Left {
  static constexpr int SLOTS = WAVE / 4, WORDS = 2 * LANE_ROWS;
  Words<WORDS> words;
  DEVICE int slot() { return lane() / 4; }
  DEVICE Place place(int slot, int i) { return {slot + i / DEPTH * 8, i % DEPTH}; }
};
struct Right {
  static constexpr int SLOTS = 4, WORDS = 2 * RUN;
  Words<WORDS> words;
  DEVICE int slot() { return lane() % 4; }
  DEVICE Place place(int slot, int i) { return {slot * RUN + i / DEPTH, i % DEPTH}; }
};
struct Sums {
  float rows[LANE_ROWS][RUN];
  METHOD float get(int r, int, int e) const { return rows[r][e]; }
  METHOD void set(int r, int, int e, float value) { rows[r][e] = value; }
};

DEVICE Left load_left(const T* lds, int pitch) {
  Left left;
  UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    const u64 pair = load_as<u64>(lds + lane_row(r) * pitch);
    left.words.at[2 * r] = u32(pair), left.words.at[2 * r + 1] = u32(pair >> 32);
  }
  return left;
}

DEVICE float add_product(float sum, u32 a, u32 b) {
#if MATRIX == FMA_DOT2
  typedef _Float16 Pair __attribute__((vector_size(4)));
  return __builtin_amdgcn_fdot2(bits_as<Pair>(a), bits_as<Pair>(b), sum, false);
#else
  UNROLL for (int k = 0; k < PER_WORD; k++) sum = fmaf(word_value(a, k), word_value(b, k), sum);
  return sum;
#endif
}

DEVICE void multiply(Sums& sums, const Left& left, const Right& right) {
  UNROLL for (int w = 0; w < 2; w++)
    UNROLL for (int r = 0; r < LANE_ROWS; r++)
      UNROLL for (int e = 0; e < RUN; e++)
        sums.rows[r][e] = add_product(sums.rows[r][e], left.words.at[2 * r + w], right.words.at[2 * e + w]);
}

#endif

// The depth that passes through LDS at a time: 64 bytes a row. The pitch's extra piece spreads rows over the banks.
constexpr int CHUNK = 4 * PIECE, CHUNK_STEPS = CHUNK / DEPTH, CHUNK_PITCH = CHUNK + PIECE;
constexpr int LEFT_SIZE = TILE_ROWS * DEPTH, RIGHT_SIZE = TILE_COLUMNS * DEPTH;

// A packed tile is [load][slot][up to four words], so that each load of a wave reads consecutive bytes.
template <class Side> constexpr int LOAD_WORDS = Side::WORDS < 4 ? Side::WORDS : 4;

// Where this lane's part of a packed tile starts.
template <class Side> DEVICE int packed_offset() { return Side::slot() * LOAD_WORDS<Side> * PER_WORD; }

// `from` already includes `packed_offset`.
template <class Side> DEVICE Side load_packed(const T* from) {
  constexpr int WIDTH = LOAD_WORDS<Side>;
  Side side;
  UNROLL for (int w = 0; w < Side::WORDS; w += WIDTH) {
    const Words<WIDTH> loaded = load_now(reinterpret_cast<const Words<WIDTH>*>(from) + w / WIDTH * Side::SLOTS);
    UNROLL for (int i = 0; i < WIDTH; i++) side.words.at[w + i] = loaded.at[i];
  }
  return side;
}

// Completes the products so far. AMD's compiler would sink them past later branches, and spill their operands.
DEVICE void settle(Sums& sums) {
#if MATRIX == WMMA_RDNA3 || MATRIX == WMMA_RDNA4
#if __has_builtin(__builtin_amdgcn_s_barrier)  // not on the simulator
  asm volatile("" : "+v"(sums.halves[0]), "+v"(sums.halves[1]));
#endif
#endif
}

DEVICE void clear(Sums& sums) {
  UNROLL for (int r = 0; r < LANE_ROWS; r++)
    UNROLL for (int c = 0; c < LANE_RUNS; c++)
      UNROLL for (int e = 0; e < RUN; e++) sums.set(r, c, e, 0.f);
}

// Lanes whose numbers differ only in ROW_LANE_BITS hold the same columns; the other bits pick columns of one row.
constexpr int COLUMN_LANE_BITS = (WAVE - 1) & ~ROW_LANE_BITS;

template <int LANE_BITS> DEVICE float sum_across(float value) {
  UNROLL for (int bit = 1; bit < WAVE; bit *= 2)
    if (LANE_BITS & bit) value += shuffle_xor(value, bit);
  return value;
}

template <int LANE_BITS> DEVICE float max_across(float value) {
  UNROLL for (int bit = 1; bit < WAVE; bit *= 2)
    if (LANE_BITS & bit) value = fmaxf(value, shuffle_xor(value, bit));
  return value;
}

// Stores a run of a row that has `room` columns left. Without WIDE it may be ragged and unaligned.
template <bool WIDE> DEVICE void store_run(T* to, const float (&values)[RUN], int room) {
  if (WIDE) {
    const auto words = pack(values);
    if (room > 0) store_as(to, words);
  } else {
    UNROLL for (int e = 0; e < RUN; e++)
      if (e < room) narrow(values[e], to[e]);
  }
}
