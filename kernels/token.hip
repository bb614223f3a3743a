// Attention of one query a head, which is a language model's next token against its cache of keys.
//
// Layouts: all are [image][head][token][element] with any strides that keep a token's runs whole and aligned.
// Tile: a block takes one query and a part of the keys. Each team of lanes takes KEYS keys at a time, a run of each to a
// lane, and keeps a softmax of its own. The teams' results are blended at the end, and the parts' by `merge_token`.
// Speed: bound by the wait for memory, so all of a turn's loads start together. A matrix tile would be nearly empty.
#include "functions.h"

constexpr int THREADS = 512, RUN = 8, KEYS = 4;
constexpr float LOWEST = -3.4028234664e38f;

// Mirrored by `Tokens` in the runtime.
struct Tokens {
  T* start;
  i64 image_stride, head_stride, token_stride;

  METHOD T* of(i64 image, i64 head) const { return start + image * image_stride + head * head_stride; }
};

// Mirrored by `TokenArgs` in the runtime.
struct TokenArgs {
  Tokens queries, keys, values, output, bias;
  i64 bias_key_stride;
  float* parts;  // [image][head][part], each a `Blend` of every column, if there are several parts
  u32 heads, sharing, part_count, first_block;
  int key_count, part_keys, depth, width;
  float scale, cap;
  float hidden;  // the result of a query that sees no key
  int unused;
};

// One column's weighted sum over some of the keys. The weights are relative to the peak score.
struct Blend {
  float peak, total, sum;

  METHOD void add(const Blend& other) {
    const float largest = fmaxf(peak, other.peak);
    const float decay = fast_exp2((peak - largest) * LOG2_E), share = fast_exp2((other.peak - largest) * LOG2_E);
    *this = {largest, total * decay + other.total * share, sum * decay + other.sum * share};
  }
};

DEVICE Blend& part_of(const TokenArgs& args, u64 block) {
  return reinterpret_cast<Blend*>(args.parts)[block * args.width + threadIdx.x];
}

DEVICE void store_mean(const TokenArgs& args, u32 query, const Blend& blend) {
  const float mean = blend.total == 0.f ? args.hidden : blend.sum / blend.total;
  narrow(mean, args.output.of(query / args.heads, query % args.heads)[threadIdx.x]);
}

// A team of LANES covers a head of up to LANES * RUN.
template <int LANES> DEVICE void attend(const TokenArgs& args) {
  constexpr int TEAMS = THREADS / LANES;
  __shared__ float peaks[TEAMS], totals[TEAMS], team_sums[TEAMS][LANES * RUN];
  const u32 block = args.first_block + blockIdx.x, index = block / args.part_count;
  const u32 image = index / args.heads, head = index % args.heads;
  const int team = threadIdx.x / LANES, column = threadIdx.x % LANES * RUN;
  const int first_key = block % args.part_count * args.part_keys;
  const int end_key = first_key + min(args.part_keys, args.key_count - first_key);

  // Lanes past the end of a head repeat its last run, and keys past the end of the part its last key.
  const T* keys = args.keys.of(image, head / args.sharing) + min(column, args.depth - RUN);
  const T* values = args.values.of(image, head / args.sharing) + min(column, args.width - RUN);
  float query[RUN], sums[RUN] = {}, peak = LOWEST, total = 0.f;
  load_values(args.queries.of(image, head) + min(column, args.depth - RUN), query);

  _Pragma("unroll 1") for (int turn = first_key; turn < end_key; turn += TEAMS * KEYS) {
    float key[KEYS][RUN], value[KEYS][RUN], scores[KEYS], largest = peak;
    UNROLL for (int k = 0; k < KEYS; k++) {
      const int at = min(turn + k * TEAMS + team, end_key - 1);
      load_values(keys + at * args.keys.token_stride, key[k]);
      load_values(values + at * args.values.token_stride, value[k]);
    }
    UNROLL for (int k = 0; k < KEYS; k++) {
      float dot = 0.f;
      UNROLL for (int e = 0; e < RUN; e++) dot = fmaf(query[e], key[k][e], dot);
      scores[k] = column < args.depth ? dot : 0.f;
    }
    UNROLL for (int bit = 1; bit < LANES; bit *= 2)
      UNROLL for (int k = 0; k < KEYS; k++) scores[k] += shuffle_xor(scores[k], bit);
    UNROLL for (int k = 0; k < KEYS; k++) {
      const int at = turn + k * TEAMS + team;
      float score = scores[k] * args.scale;
      if (args.cap > 0.f) score = args.cap * fast_tanh(score * fast_reciprocal(args.cap));
      if (args.bias.start) score += widen(args.bias.of(image, head)[min(at, end_key - 1) * args.bias_key_stride]);
      scores[k] = at < end_key ? score : -infinity();
      largest = fmaxf(largest, scores[k]);
    }
    const float decay = fast_exp2((peak - largest) * LOG2_E);
    peak = largest, total *= decay;
    UNROLL for (int e = 0; e < RUN; e++) sums[e] *= decay;
    UNROLL for (int k = 0; k < KEYS; k++) {
      const float weight = fast_exp2((scores[k] - peak) * LOG2_E);
      total += weight;
      UNROLL for (int e = 0; e < RUN; e++) sums[e] = fmaf(weight, value[k][e], sums[e]);
    }
  }

  if (column == 0) peaks[team] = peak, totals[team] = total;
  UNROLL for (int e = 0; e < RUN; e++) team_sums[team][column + e] = sums[e];
  __syncthreads();
  if (int(threadIdx.x) >= args.width) return;
  // With the common peak known first, no step waits for the one before.
  Blend blend = {LOWEST, 0.f, 0.f};
  UNROLL for (int t = 0; t < TEAMS; t++) blend.peak = fmaxf(blend.peak, peaks[t]);
  UNROLL for (int t = 0; t < TEAMS; t++) {
    const float share = fast_exp2((peaks[t] - blend.peak) * LOG2_E);
    blend.total = fmaf(totals[t], share, blend.total), blend.sum = fmaf(team_sums[t][threadIdx.x], share, blend.sum);
  }
  if (args.parts) part_of(args, block) = blend;
  else store_mean(args, index, blend);
}

extern "C" __global__ void __launch_bounds__(THREADS) token(const TokenArgs args) { attend<16>(args); }
extern "C" __global__ void __launch_bounds__(THREADS) wide_token(const TokenArgs args) { attend<32>(args); }

// A block blends the parts of one query, and has a thread for each column.
extern "C" __global__ void __launch_bounds__(THREADS) merge_token(const TokenArgs args) {
  const u32 index = args.first_block + blockIdx.x;
  Blend blend = {LOWEST, 0.f, 0.f};
  for (u32 p = 0; p < args.part_count; p++) blend.add(part_of(args, u64(index) * args.part_count + p));
  store_mean(args, index, blend);
}
