// What the attention kernels share: which keys a query sees, and the softmax's arithmetic.
#pragma once

#include "gates.h"
#include "steps.h"

namespace hfq {

// A query sees no key outside first .. end - 1. Most masks hide nothing within that range, and
// then the kernels need not read them again.
struct Visible {
  int64_t first, end;
  bool is_plain;
};

class Visibility {
 public:
  Visibility(const Attention& a, int threads)
      : mask_(a.positions.mask),
        heads_(mask_.head_stride ? a.heads.query_heads : 1),
        tokens_(a.tokens),
        ranges_(a.batch * heads_ * tokens_) {
    const int64_t length = coded_length(a.cache) + a.cache.length;
    for_rows(ranges_.size(), mask_.data ? threads : 1, [&](int64_t i) {
      const int64_t token = i % tokens_;
      ranges_[i] = {0, length - (a.positions.is_causal ? tokens_ - 1 - token : 0), true};
      if (mask_.data)
        narrow(at(mask_, i / tokens_ / heads_, i / tokens_ % heads_, token), ranges_[i]);
    });
  }

  Visible of(int64_t batch, int64_t head, int64_t token) const {
    return ranges_[(batch * heads_ + head % heads_) * tokens_ + token];
  }

  // Applies the mask to one query's scores for keys first .. end - 1, which lie `stride` apart.
  void apply(int64_t batch, int64_t head, int64_t token, int64_t first, int64_t end, float* scores,
             int64_t stride) const {
    const Visible seen = of(batch, head, token);
    if (seen.is_plain && seen.first <= first && end <= seen.end) return;
    const Values row = seen.is_plain ? Values{} : at(mask_, batch, head, token);
    for (int64_t key = first; key < end; ++key, scores += stride) {
      const bool is_inside = key >= seen.first && key < seen.end;
      const float added = !is_inside ? -INFINITY : seen.is_plain ? 0 : addend(row, key);
      *scores = added == -INFINITY ? added : *scores + added;
    }
  }

 private:
  static float addend(Values row, int64_t key) {
    const Type type = Type(row.type);
    if (type == kInt8) return static_cast<const uint8_t*>(row.data)[key] ? 0 : -INFINITY;
    const float value = read_one(row.data, type, key);
    return value <= -largest_of(type) ? -INFINITY : value;
  }

  static void narrow(Values row, Visible& seen) {
    while (seen.first < seen.end && addend(row, seen.first) == -INFINITY) ++seen.first;
    while (seen.first < seen.end && addend(row, seen.end - 1) == -INFINITY) --seen.end;
    if (row.type == kInt8) {
      seen.is_plain = !std::memchr(from(row, seen.first).data, 0, seen.end - seen.first);
      return;
    }
    Ints is_nonzero{};
    for (int64_t key = seen.first; key < seen.end; key += kLanes)
      is_nonzero |= read(row, key, seen.end - key) != 0;
    seen.is_plain = sum_lanes(is_nonzero) == 0;
  }

  const Strided mask_;
  const int64_t heads_, tokens_;
  std::vector<Visible> ranges_;
};

HFQ_INLINE Floats soft_capped(Floats scores, float cap) {
  return cap - 2 * cap / (exponential(scores * (2 / cap)) + 1);
}

// e^(score - largest). It is exactly zero for a hidden key, also when every key is hidden, and for
// one so far behind that its products would be subnormal, which is slow.
HFQ_INLINE Floats softmax_weight(Floats scores, Floats largest) {
  const Floats behind = scores - (largest == -INFINITY ? Floats{} : largest);
  return behind < -60.f ? Floats{} : exponential(behind);
}

// The same to within 6e-5, for a weight that is then rounded to bfloat16.
HFQ_INLINE Floats rough_softmax_weight(Floats scores, Floats largest) {
  constexpr float kRounder = 0x1.8p23f + 127;  // a sum with this ends in a float's exponent field
  const Floats power = (scores - (largest == -INFINITY ? Floats{} : largest)) * 1.44269504f;
  const Floats whole = power + kRounder, rest = power - (whole - kRounder);
  Floats series = splat(0.00961813f);
  for (float term : {0.0555041f, 0.240227f, 0.693147f, 1.f}) series = series * rest + term;
  return power < -86.f ? Floats{} : series * (Floats)((Words)whole << 23);
}

inline float sink_of(const Scoring& scoring, int64_t head) {
  const Values sinks = scoring.sinks;
  return sinks.data ? read_one(sinks.data, Type(sinks.type), head) : -INFINITY;
}

// The queries that share one key head, numbered token by token.
struct QueryGroup {
  int64_t batch, key_head, sharing;

  QueryGroup(const Attention& a, int64_t index)
      : batch(index / a.heads.key_heads),
        key_head(index % a.heads.key_heads),
        sharing(a.heads.query_heads / a.heads.key_heads) {}

  int64_t head(int64_t query) const { return key_head * sharing + query % sharing; }
  int64_t token(int64_t query) const { return query / sharing; }

  Values input(const Attention& a, int64_t query) const {
    return at(a.query, batch, head(query), token(query));
  }

  Values output(const Attention& a, int64_t query) const {
    const int64_t row = batch * a.tokens + token(query);
    return from(a.out, (row * a.heads.query_heads + head(query)) * a.value_size);
  }

  // The keys that any of `count` queries from `first` sees.
  Visible reach(const Visibility& visibility, int64_t first, int64_t count) const {
    Visible all{INT64_MAX, 0, false};
    for (int64_t query = first; query < first + count; ++query) {
      const Visible seen = visibility.of(batch, head(query), token(query));
      if (seen.first < seen.end)
        all = {std::min(all.first, seen.first), std::max(all.end, seen.end)};
    }
    return all;
  }
};

}  // namespace hfq
