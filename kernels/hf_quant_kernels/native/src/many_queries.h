// Attention of many tokens, which is bound by arithmetic. Each lane is a query, and each number of
// a key or a value meets all of them, so that no sum and no softmax crosses lanes. A task takes a
// tile of queries through the cache block by block, and rescales its sums as it goes.
//
// A Multiplier of bfloat16 pairs gets the queries and the softmax's weights rounded to bfloat16, as
// PyTorch's attention rounds them. Scores and sums are always float32.
#pragma once

#include "code_blocks.h"
#include "multipliers.h"
#include "scores.h"

namespace hfq {

template <class Multiplier>
class ManyQueriesKernel {
  // One *pass* multiplies as many queries as the Multiplier takes at once.
  static constexpr int kVectors = Multiplier::kVectors, kPassQueries = kVectors * kLanes;
  static constexpr int kPasses = 12 / kVectors, kPerWord = Multiplier::kPerWord;
  // A block of keys, and the distance between the rows of its transposed values.
  static constexpr int kKeys = 64 * kPerWord, kValueStride = kKeys / kPerWord + kLanes;
  static constexpr Type kOperandType = kPerWord == 2 ? kBfloat16 : kFloat32;
  using Line = typename Multiplier::Line;

 public:
  static constexpr int kTileQueries = kPasses * kPassQueries;

  ManyQueriesKernel(const Attention& a, const Visibility& visibility)
      : a_(a),
        visibility_(visibility),
        cache_(a, kPerWord == 2),
        key_words_(round_up(ceil_div(a.heads.size, kPerWord), kLanes)),
        value_length_(round_up(a.value_size, std::max(kLanes, Multiplier::kRows))),
        keys_(kKeys * key_words_),
        values_(value_length_ * kValueStride),
        rows_(kLanes * std::max(key_words_, value_length_)),
        inputs_(kPasses * key_words_),
        sums_(kPasses * value_length_) {}

  void compute(const QueryGroup& group, int64_t first_query, int64_t count) {
    Pass passes[kPasses];
    const int64_t used = ceil_div(count, kPassQueries);
    for (int64_t i = 0; i < used; ++i) {
      const int64_t done = i * kPassQueries;
      passes[i] = {first_query + done, std::min<int64_t>(count - done, kPassQueries),
                   &inputs_[i * key_words_], &sums_[i * value_length_]};
      start(group, passes[i]);
    }
    const Visible reach = group.reach(visibility_, first_query, count);
    for (int64_t first = reach.first; first < reach.end; first += kKeys) {
      const int64_t keys = std::min<int64_t>(kKeys, reach.end - first);
      read_keys(group, first, keys);
      read_values(group, first, keys);
      for (int64_t i = 0; i < used; ++i) add_block(group, passes[i], first, keys);
    }
    for (int64_t i = 0; i < used; ++i) finish(group, passes[i]);
  }

 private:
  struct Pass {
    int64_t first, count;  // of its queries
    Line *inputs, *sums;
    Line largest, total;
    Visible reach, common;  // the keys that any of its queries sees, and that all see plainly
    Ints first_seen[kVectors], end_seen[kVectors];
  };

  static float& lane(Line& line, int64_t query) { return reinterpret_cast<float*>(line)[query]; }

  // Writes a query or a key as the Multiplier's words, with zeros after it.
  void write_words(Values from, uint32_t* to) const {
    const int64_t size = a_.heads.size, bytes = size * size_of(kOperandType);
    store(to + key_words_ - kLanes, Words{});
    if (from.type == kOperandType)
      std::memcpy(to, from.data, bytes);
    else
      copy(from, {to, kOperandType}, size);
  }

  void start(const QueryGroup& group, Pass& pass) {
    std::memset(pass.sums, 0, value_length_ * sizeof(Line));
    pass.reach = pass.common = group.reach(visibility_, pass.first, pass.count);
    pass.common.is_plain = true;
    for (int64_t q = 0; q < pass.count; ++q) {
      const int64_t query = pass.first + q, head = group.head(query);
      // A sink counts as a key that came first and has no value.
      const float sink = lane(pass.largest, q) = sink_of(a_.scoring, head);
      lane(pass.total, q) = sink == -INFINITY ? 0 : 1;
      const Visible seen = visibility_.of(group.batch, head, group.token(query));
      pass.first_seen[q / kLanes][q % kLanes] = int32_t(seen.first);
      pass.end_seen[q / kLanes][q % kLanes] = int32_t(seen.end);
      pass.common = {std::max(pass.common.first, seen.first), std::min(pass.common.end, seen.end),
                     pass.common.is_plain && seen.is_plain};
    }
    for (int v = 0; v < kVectors; ++v) {
      for (int64_t i = 0, q = v * kLanes; i < kLanes; ++i, ++q) {
        if (q < pass.count)
          write_words(group.input(a_, pass.first + q), &rows_[i * key_words_]);
        else
          std::fill_n(&rows_[i * key_words_], key_words_, 0);
      }
      for (int64_t k = 0; k < key_words_; k += kLanes)
        transpose_words(&rows_[k], key_words_, &pass.inputs[k][v], kPassQueries);
    }
  }

  void read_keys(const QueryGroup& group, int64_t first, int64_t count) {
    for (int64_t key = 0; key < count; ++key)
      write_words(cache_.key(group.batch, group.key_head, first + key), &keys_[key * key_words_]);
    std::fill(&keys_[count * key_words_], &keys_[round_up(count, Multiplier::kRows) * key_words_],
              0);
  }

  // Transposes a block of values, so that a row has one number of each. Later keys are zero.
  void read_values(const QueryGroup& group, int64_t first, int64_t count) {
    const int64_t size = a_.value_size, length = value_length_;
    for (int64_t key = 0; key < count; key += kLanes * kPerWord) {
      for (int64_t i = 0; i < kLanes; ++i) {
        for (int64_t half = 0; half < kPerWord; ++half) {
          const int64_t which = key + i * kPerWord + half;
          const Values value =
              which < count ? cache_.value(group.batch, group.key_head, first + which) : Values{};
          for (int64_t k = 0; k < length; k += kLanes) {
            uint32_t* word = &rows_[i * length + k];
            const Words bits = value.data && k < size ? (Words)read(value, k, size - k) : Words{};
            store(word, half ? load<Words>(word) >> 16 | bits : bits);
          }
        }
      }
      for (int64_t k = 0; k < length; k += kLanes)
        transpose_words(&rows_[k], length, &values_[k * kValueStride + key / kPerWord],
                        kValueStride);
    }
  }

  void add_block(const QueryGroup& group, Pass& pass, int64_t first, int64_t keys) {
    keys = std::min(keys, pass.reach.end - first);
    if (keys <= 0 || first + keys <= pass.reach.first) return;
    alignas(64) Line scores[kKeys], kept;
    multiplier_.multiply(keys_.data(), key_words_, keys, pass.inputs, key_words_, scores, nullptr);
    adjust(group, pass, first, keys, scores);
    const int64_t words = round_up(ceil_div(keys, kPerWord), Multiplier::kWords);
    for (int64_t key = keys; key < words * kPerWord; ++key)
      std::fill_n(scores[key], kVectors, splat(-INFINITY));
    for (int v = 0; v < kVectors; ++v) kept[v] = weigh(pass, v, words, scores);
    multiplier_.multiply(values_.data(), kValueStride, value_length_, scores, words, pass.sums,
                         &kept);
  }

  // Applies the scale, the soft cap and the mask.
  void adjust(const QueryGroup& group, const Pass& pass, int64_t first, int64_t keys,
              Line* scores) const {
    const auto change = [&](auto f) HFQ_LAMBDA {
      for (int64_t key = 0; key < keys; ++key)
        HFQ_UNROLLED(v, kVectors) scores[key][v] = f(scores[key][v], int32_t(first + key), v);
    };
    const float scale = float(a_.scoring.scale), cap = float(a_.scoring.soft_cap);
    change([&](Floats x, int32_t, int) HFQ_LAMBDA { return x * scale; });
    if (cap) change([&](Floats x, int32_t, int) HFQ_LAMBDA { return soft_capped(x, cap); });
    if (!pass.common.is_plain) {
      for (int64_t q = 0; q < pass.count; ++q) {
        visibility_.apply(group.batch, group.head(pass.first + q), group.token(pass.first + q),
                          first, first + keys, &lane(scores[0], q), kPassQueries);
      }
    } else if (first < pass.common.first || first + keys > pass.common.end) {
      change([&](Floats x, int32_t key, int v) HFQ_LAMBDA {
        x = key >= pass.first_seen[v] ? x : splat(-INFINITY);
        return key < pass.end_seen[v] ? x : splat(-INFINITY);
      });
    }
  }

  // Turns one vector of each line of scores into words of weights, in place. Returns the share of
  // the earlier sums that is kept.
  __attribute__((noinline)) static Floats weigh(Pass& pass, int v, int64_t words, Line* scores) {
    Floats largest = pass.largest[v], total{};
    for (int64_t k = 0; k < words; ++k)
      largest =
          at_least(largest, at_least(scores[k * kPerWord][v], scores[(k + 1) * kPerWord - 1][v]));
    for (int64_t k = 0; k < words; ++k) {
      if constexpr (kPerWord == 1) {
        total += scores[k][v] = softmax_weight(scores[k][v], largest);
      } else {
        const auto rounded = [&](int64_t key) HFQ_LAMBDA {
          return ((Words)rough_softmax_weight(scores[key][v], largest) + 0x8000) & 0xFFFF0000;
        };
        const Words even = rounded(2 * k), odd = rounded(2 * k + 1);
        total += (Floats)even + (Floats)odd;
        scores[k][v] = (Floats)(even >> 16 | odd);
      }
    }
    const Floats kept = softmax_weight(pass.largest[v], largest);
    pass.largest[v] = largest, pass.total[v] = pass.total[v] * kept + total;
    return kept;
  }

  void finish(const QueryGroup& group, Pass& pass) {
    for (int64_t v = 0; v * kLanes < pass.count; ++v) {
      const Floats inverse = pass.total[v] == 0 ? Floats{} : 1 / pass.total[v];
      for (int64_t k = 0; k < value_length_; ++k) pass.sums[k][v] *= inverse;
      for (int64_t k = 0; k < value_length_; k += kLanes)
        transpose_words(&pass.sums[k][v], kPassQueries, &rows_[k], value_length_);
      for (int64_t i = 0, q = v * kLanes; i < kLanes && q < pass.count; ++i, ++q)
        copy({&rows_[i * value_length_], kFloat32}, group.output(a_, pass.first + q),
             a_.value_size);
    }
  }

  const Attention& a_;
  const Visibility& visibility_;
  CacheReader cache_;
  const int64_t key_words_, value_length_;
  Buffer<uint32_t> keys_, values_, rows_;
  Buffer<Line> inputs_, sums_;
  Multiplier multiplier_;
};

template <class Multiplier>
void attend_many(Call& call, const Attention& a, const Visibility& visibility) {
  using Kernel = ManyQueriesKernel<Multiplier>;
  constexpr int64_t kTile = Kernel::kTileQueries;
  const int64_t queries = a.tokens * (a.heads.query_heads / a.heads.key_heads);
  const int64_t tiles = ceil_div(queries, kTile);
  run_tasks(a.batch * a.heads.key_heads * tiles, call.threads, [&] {
    return [&, kernel = Kernel(a, visibility)](int64_t task) mutable {
      // Late tokens see more keys. Taking early and late tiles in turn makes runs of tasks even.
      const int64_t turn = task % tiles, tile = turn % 2 ? turn / 2 : tiles - 1 - turn / 2;
      kernel.compute(QueryGroup(a, task / tiles), tile * kTile,
                     std::min(kTile, queries - tile * kTile));
    };
  });
}

// Like `attend_many`, on bfloat16 instructions or AMX. False if the build has neither.
bool attend_many_in_bfloat16(Call& call, const Attention& a, const Visibility& visibility);

}  // namespace hfq
