// softmax(scores of Q K^T) V for heads up to HEAD_WIDTH wide, with an online softmax, from operands where they lie.
//
// Layouts: all are [image][head][token][element] with any strides that keep a token's runs whole and aligned, so the
// output may have its tokens first. The heads that share keys count as one longer list of queries.
// Tile: each of WAVES waves owns ROWS * 16 queries, with their whole softmax and sums. Keys and values pass through LDS,
// KEY_TILES * 32 at a time: the values arrive while the scores are made, and the next keys while the values are added.
// Speed: bound by the matrix unit and the softmax's vector work, which on RDNA cannot overlap. So only the rounds that
// need it are masked, and the sums are scaled only when a query's peak has grown much. Few queries, or very many keys,
// are taken in parts of the keys, which `merge_parts` blends.
#include "tile.h"

constexpr int THREADS = WAVES * WAVE;
constexpr int WAVE_QUERIES = ROWS * TILE_ROWS, BLOCK_QUERIES = WAVES * WAVE_QUERIES, LANE_QUERIES = ROWS * LANE_ROWS;

#include "functions.h"
#include "heads.h"
#include "panel.h"

constexpr int KEYS = KEY_TILES * TILE_COLUMNS, COLUMNS = HEAD_WIDTH / TILE_COLUMNS;
constexpr int HEAD_STEPS = HEAD_WIDTH / DEPTH, TILE_STEPS = TILE_COLUMNS / DEPTH, WEIGHT_PITCH = Strips<KEYS>::PITCH;
// A wave holds its queries in registers. NVIDIA's have no room beside wide sums, and FMA reads its queries again.
constexpr bool QUERIES_IN_LDS = MATRIX == MMA && HEAD_WIDTH * ROWS > 128;
constexpr int HELD_STEPS = FMAS || QUERIES_IN_LDS ? 1 : HEAD_STEPS;
// Weights may pass 1 by this power of two before their query's peak is moved.
constexpr float SLACK = 8.f;
constexpr float LOWEST = -3.4028234664e38f;

typedef Panel<KEYS, HEAD_WIDTH, ALONG, true> KeyPanel;
typedef Panel<HEAD_WIDTH, KEYS, ACROSS, true, true> ValuePanel;

struct alignas(16) Lds {
  T keys[KeyPanel::SIZE], values[ValuePanel::SIZE];
  Left queries[QUERIES_IN_LDS ? ROWS * HEAD_STEPS * THREADS : 1];
  alignas(16) T weights[SUMS_ARE_LEFT ? PIECE : BLOCK_QUERIES * WEIGHT_PITCH];
};

typedef Sums Scores[ROWS][KEY_TILES];

// Calls `body(q, key, run)` on each run of a lane's scores, which it may change. Keys count from the round's first.
template <class Body> DEVICE void change_runs(Scores& scores, Body body) {
  UNROLL for (int q = 0; q < LANE_QUERIES; q++)
    UNROLL for (int j = 0; j < KEY_TILES; j++)
      UNROLL for (int c = 0; c < LANE_RUNS; c++) {
        Sums& tile = scores[q / LANE_ROWS][j];
        float run[RUN];
        UNROLL for (int e = 0; e < RUN; e++) run[e] = tile.get(q % LANE_ROWS, c, e);
        body(q, j * TILE_COLUMNS + lane_column(c), run);
        UNROLL for (int e = 0; e < RUN; e++) tile.set(q % LANE_ROWS, c, e, run[e]);
      }
}

// One wave's queries, and all that it has made of the keys so far.
struct Queries {
  int first_row;
  const T* rows[ROWS][LANE_ROWS];
  const T* bias[LANE_QUERIES];
  Left held[ROWS][HELD_STEPS];
  Sums sums[ROWS][COLUMNS];
  float peak[LANE_QUERIES], total[LANE_QUERIES];  // the total is of this lane's keys alone

  METHOD int row(int q) const { return first_row + q / LANE_ROWS * TILE_ROWS + lane_row(q % LANE_ROWS); }

  METHOD Queries(const HeadsArgs& args, const Group& group, Lds& lds) : first_row(wave() * WAVE_QUERIES) {
    UNROLL for (int q = 0; q < LANE_QUERIES; q++) {
      rows[q / LANE_ROWS][q % LANE_ROWS] = group.of(args, args.queries, row(q));
      bias[q] = BIASED ? group.of(args, args.bias, row(q)) : nullptr;
      peak[q] = LOWEST, total[q] = 0.f;
    }
    UNROLL for (int i = 0; i < ROWS; i++) {
      UNROLL for (int step = 0; step < (FMAS ? 0 : HEAD_STEPS); step++) {
        const Left left = load_left_rows(rows[i], step * DEPTH, args.depth);
        if (QUERIES_IN_LDS) lds.queries[(i * HEAD_STEPS + step) * THREADS + threadIdx.x] = left;
        else held[i][step % HELD_STEPS] = left;
      }
      UNROLL for (int j = 0; j < COLUMNS; j++) clear(sums[i][j]);
    }
  }

  METHOD void score(Scores& scores, const HeadsArgs& args, const Lds& lds) const {
    UNROLL for (int i = 0; i < ROWS * KEY_TILES; i++) clear(scores[i / KEY_TILES][i % KEY_TILES]);
    const auto add_step = [&](int step, auto left_at) {
      Left left[ROWS];
      UNROLL for (int i = 0; i < ROWS; i++) left[i] = left_at(i);
      UNROLL for (int j = 0; j < KEY_TILES; j++) {
        const Right right = KeyPanel::right(lds.keys, {}, j, step);
        UNROLL for (int i = 0; i < ROWS; i++) multiply(scores[i][j], left[i], right);
      }
    };
    if constexpr (FMAS) {
      // The four lanes that share a query each read one piece of it again, and then hand theirs round.
      const auto read = [&](int q, int k) {
        return load_as<Piece>(rows[q / LANE_ROWS][q % LANE_ROWS] + min(k + lane() % 4 * PIECE, args.depth - PIECE));
      };
      Piece pieces[LANE_QUERIES], next[LANE_QUERIES];
      UNROLL for (int q = 0; q < LANE_QUERIES; q++) next[q] = read(q, 0);
      _Pragma("unroll 1") for (int k = 0; k < args.depth; k += 4 * PIECE) {
        UNROLL for (int q = 0; q < LANE_QUERIES; q++) pieces[q] = next[q], next[q] = read(q, k + 4 * PIECE);
        _Pragma("unroll 1") for (int from = 0; from < min(4, (args.depth - k) / PIECE); from++)
          UNROLL for (int half = 0; half < 2; half++)
            add_step((k / PIECE + from) * 2 + half, [&](int i) {
              Left left;
              UNROLL for (int w = 0; w < Left::WORDS; w++) {
                const u32 word = pieces[i * LANE_ROWS + w / 2].at[2 * half + w % 2];
                left.words.at[w] = bits_as<u32>(shuffle(bits_as<float>(word), lane() / 4 * 4 + from));
              }
              return left;
            });
      }
    } else {
      UNROLL for (int step = 0; step < HEAD_STEPS; step++)
        add_step(step, [&](int i) {
          return QUERIES_IN_LDS ? lds.queries[(i * HEAD_STEPS + step) * THREADS + threadIdx.x] : held[i][step % HELD_STEPS];
        });
    }
  }

  METHOD void add_bias(Scores& scores, const HeadsArgs& args, int first_key) const {
    change_runs(scores, [&](int, int, float(&run)[RUN]) { UNROLL for (int e = 0; e < RUN; e++) run[e] *= args.scale; });
    if (args.cap > 0.f)
      change_runs(scores, [&](int, int, float(&run)[RUN]) {
        UNROLL for (int e = 0; e < RUN; e++) run[e] = args.cap * fast_tanh(run[e] * fast_reciprocal(args.cap));
      });
    if (args.bias_aligned)
      change_runs(scores, [&](int q, int key, float(&run)[RUN]) {
        float terms[RUN];
        unpack(load_as<Words<RUN / PER_WORD>>(bias[q] + min(first_key + key, args.key_count - RUN)), terms);
        UNROLL for (int e = 0; e < RUN; e++) run[e] += terms[e];
      });
    else if (args.bias.start)
      change_runs(scores, [&](int q, int key, float(&run)[RUN]) {
        UNROLL for (int e = 0; e < RUN; e++)
          run[e] += widen(bias[q][min(first_key + key + e, args.key_count - 1) * args.bias_key_stride]);
        keep_order();
      });
  }

  METHOD void hide(Scores& scores, const HeadsArgs& args, const Group& group, int first_key) const {
    change_runs(scores, [&](int q, int key, float(&run)[RUN]) {
      const int left = visible_keys(args, group.token(args, row(q))) - first_key - key;
      UNROLL for (int e = 0; e < RUN; e++) run[e] = e < left ? run[e] : -infinity();
    });
  }

  // Turns scores into weights, relative to each query's peak.
  METHOD void weigh(Scores& scores, float scale) {
    float largest[LANE_QUERIES];
    bool grown = false;
    UNROLL for (int q = 0; q < LANE_QUERIES; q++) largest[q] = peak[q];
    change_runs(scores, [&](int q, int, float(&run)[RUN]) {
      UNROLL for (int e = 0; e < RUN; e++) largest[q] = fmaxf(largest[q], run[e]);
    });
    UNROLL for (int q = 0; q < LANE_QUERIES; q++) {
      largest[q] = max_across<COLUMN_LANE_BITS>(largest[q]);
      grown |= (largest[q] - peak[q]) * scale > SLACK;
    }
    if (grown) {
      UNROLL for (int q = 0; q < LANE_QUERIES; q++) {
        const float decay = fast_exp2((peak[q] - largest[q]) * scale);
        peak[q] = largest[q], total[q] *= decay;
        UNROLL for (int j = 0; j < COLUMNS; j++)
          UNROLL for (int e = 0; e < LANE_RUNS * RUN; e++) {
            Sums& tile = sums[q / LANE_ROWS][j];
            tile.set(q % LANE_ROWS, e / RUN, e % RUN, tile.get(q % LANE_ROWS, e / RUN, e % RUN) * decay);
          }
      }
    }
    // One multiply-add would do, but its rounded product with the peak overflows the weights of very large scores.
    change_runs(scores, [&](int q, int, float(&run)[RUN]) {
      UNROLL for (int e = 0; e < RUN; e++) total[q] += run[e] = fast_exp2((run[e] - peak[q]) * scale);
    });
  }

  METHOD void add_values(const Scores& weights, const Lds& lds) {
    constexpr int TOGETHER = FMAS ? 2 : 1;
    const auto add_steps = [&](int step) {
      Left left[TOGETHER][ROWS];
      UNROLL for (int s = 0; s < TOGETHER; s++)
        UNROLL for (int i = 0; i < ROWS; i++) {
          if constexpr (SUMS_ARE_LEFT) left[s][i] = left_of(weights[i][step / TILE_STEPS], step % TILE_STEPS);
          else left[s][i] = left_along<Strips<KEYS>>(lds.weights, {first_row, 0}, {i * TILE_ROWS, (step + s) * DEPTH});
        }
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        UNROLL for (int s = 0; s < TOGETHER; s++) {
          const Right right = ValuePanel::right(lds.values, {}, j, step + s);
          UNROLL for (int i = 0; i < ROWS; i++) multiply(sums[i][j], left[s][i], right);
        }
        if (FMAS) keep_order();
      }
    };
    if constexpr (FMAS) {
      _Pragma("unroll 1") for (int step = 0; step < KEYS / DEPTH; step += TOGETHER) add_steps(step);
    } else {
      UNROLL for (int step = 0; step < KEYS / DEPTH; step++) add_steps(step);
    }
    UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) settle(sums[i / COLUMNS][i % COLUMNS]);
  }

  METHOD void store(const HeadsArgs& args, const Group& group, u32 block) {
    UNROLL for (int i = 0; i < ROWS * COLUMNS; i++) ValuePanel::arrange(sums[i / COLUMNS][i % COLUMNS]);
    UNROLL for (int q = 0; q < LANE_QUERIES; q++) total[q] = sum_across<COLUMN_LANE_BITS>(total[q]);
    UNROLL for (int q = 0; q < LANE_QUERIES; q++) {
      if (row(q) >= group.count) continue;
      T* to = group.of(args, args.output, row(q));
      Part& part = part_of(args, block, row(q));
      if (args.parts && (lane() & COLUMN_LANE_BITS) == 0) part.peak = peak[q], part.total = total[q];
      UNROLL for (int j = 0; j < COLUMNS; j++)
        UNROLL for (int c = 0; c < LANE_RUNS; c++) {
          const int column = j * TILE_COLUMNS + lane_column(c);
          float run[RUN];
          UNROLL for (int e = 0; e < RUN; e++) run[e] = sums[q / LANE_ROWS][j].get(q % LANE_ROWS, c, e);
          if (args.parts) store_values(part.sums + column, run);
          else if (column < args.width) store_mean(to + column, run, total[q], args.hidden);
        }
    }
  }

  DEVICE void store_mean(T* to, float (&run)[RUN], float total, float hidden) {
    const float share = total == 0.f ? hidden : 1.f / total;
    UNROLL for (int e = 0; e < RUN; e++) run[e] *= share;
    store_as(to, pack(run));
  }
};

constexpr int RESIDENT = MATRIX == MMA && ROWS == 1 ? 3 : 2;

LDS_SIZE(heads, Lds)
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) heads(const HeadsArgs args) {
  LDS(Lds, lds);
  const u32 block = args.first_block + blockIdx.x;
  const Group group(args, block / args.part_count);
  // Within one head, the first query sees the fewest keys and the last the most.
  const int first_token = group.token(args, 0);
  const bool one_head = first_token + group.count <= args.tokens;
  const int all_see = visible_keys(args, one_head ? first_token : 0);
  const int any_sees = visible_keys(args, one_head ? first_token + group.count - 1 : args.tokens - 1);
  const int first_key = block % args.part_count * args.part_rounds * KEYS;
  const int end_key = first_key + min(args.part_rounds * KEYS, any_sees - first_key);

  const T *keys = whole(group.shared(args.keys)), *values = whole(group.shared(args.values));
  const auto keys_from = [&](int key, bool wanted = true) -> Remainder {
    return {keys + key * args.keys.token_stride, args.keys.token_stride, 1, args.key_count - key, args.depth, wanted};
  };
  KeyPanel key_panel;
  ValuePanel value_panel;
  key_panel.start<true>(lds.keys, keys_from(first_key));
  send_panels();
  Queries queries(args, group, lds);
  key_panel.finish<true>(lds.keys, keys_from(first_key));
  // A wave with no queries only helps to copy.
  const bool works = queries.first_row < group.count;

  _Pragma("unroll 1") for (int key = first_key; key < end_key; key += KEYS) {
    const bool more = key + KEYS < end_key;
    const Remainder next_keys = keys_from(more ? key + KEYS : key, more);
    const Remainder these_values = {values + key * args.values.token_stride, 1, args.values.token_stride, args.width,
                                    args.key_count - key};
    Scores scores;
    const auto weigh = [&] {
      if (BIASED) queries.add_bias(scores, args, key);
      if (key + KEYS > all_see) queries.hide(scores, args, group, key);
      queries.weigh(scores, exponent_scale(args));
    };

    await_panels<0>();
    value_panel.start<false>(lds.values, these_values);
    send_panels();
    if (works) {
      queries.score(scores, args, lds);
      if (!SUMS_ARE_LEFT) {
        weigh();
        change_runs(scores, [&](int q, int column, float(&run)[RUN]) {
          store_as(lds.weights + queries.row(q) * WEIGHT_PITCH + column, pack_weights(run));
        });
      }
    }
    value_panel.finish<false>(lds.values, these_values);

    await_panels<0>();
    key_panel.start<true>(lds.keys, next_keys);
    send_panels();
    if (works) {
      if (SUMS_ARE_LEFT) weigh();
      queries.add_values(scores, lds);
    }
    key_panel.finish<true>(lds.keys, next_keys);
  }
  if (works) queries.store(args, group, block);
  await_panels<0>();
}

// A block blends the parts of one group.
extern "C" __global__ void __launch_bounds__(THREADS) merge_parts(const HeadsArgs args) {
  const Group group(args, blockIdx.x);
  const int row_runs = args.width / RUN;
  for (int index = threadIdx.x; index < group.count * row_runs; index += THREADS) {
    const int row = index / row_runs, column = index % row_runs * RUN;
    float peak = LOWEST, total = 0.f, sums[RUN] = {};
    _Pragma("unroll 4") for (u32 p = 0; p < args.part_count; p++) {
      const Part& part = part_of(args, u64(blockIdx.x) * args.part_count + p, row);
      const float largest = fmaxf(peak, part.peak), scale = exponent_scale(args);
      const float decay = fast_exp2((peak - largest) * scale), share = fast_exp2((part.peak - largest) * scale);
      float run[RUN];
      load_values(part.sums + column, run);
      UNROLL for (int e = 0; e < RUN; e++) sums[e] = sums[e] * decay + run[e] * share;
      peak = largest, total = total * decay + part.total * share;
    }
    Queries::store_mean(group.of(args, args.output, row) + column, sums, total, args.hidden);
  }
}
