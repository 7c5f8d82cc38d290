// The fused operations in scalar double-precision code. It reads the library's own structs.
#pragma once

#include <algorithm>
#include <map>

#include "block_api.h"
#include "checks.h"
#include "types.h"

namespace scalar {

using Row = std::vector<double>;

// The owner of each packed weight's layout, which can decode that weight.
inline std::map<const Layout*, const Packed*> packed_weights;

inline double get(Values values, int64_t index) {
  if (values.type == kFloat32) return static_cast<const float*>(values.data)[index];
  if (values.type == kInt8) return static_cast<const int8_t*>(values.data)[index];
  return hfq::read_one(values.data, Type(values.type), index);
}

inline void set(Values values, int64_t index, double value) {
  hfq::write(values.data, Type(values.type), index, 1, hfq::splat(float(value)));
}

inline Row get_row(Values values, int64_t first, int64_t count) {
  Row row(count);
  for (int64_t i = 0; i < count; ++i) row[i] = get(values, first + i);
  return row;
}

inline Values at(const Strided& t, int64_t batch, int64_t head, int64_t position) {
  const int64_t index =
      batch * t.batch_stride + head * t.head_stride + position * t.position_stride;
  return {static_cast<char*>(t.data) + index * hfq::size_of(Type(t.type)), t.type};
}

inline void append(Row& row, const Row& more) { row.insert(row.end(), more.begin(), more.end()); }
inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

inline void add(Row& total, double factor, const Row& row) {
  for (size_t i = 0; i < total.size(); ++i) total[i] += factor * row[i];
}

inline void normalize(const Norm& norm, double* x, int64_t width) {
  for (int64_t start = 0; norm.weight.data && start < width; start += norm.size, x += norm.size) {
    const double mean = std::inner_product(x, x + norm.size, x, 0.) / norm.size;
    for (int64_t i = 0; i < norm.size; ++i)
      x[i] *= (norm.offset + get(norm.weight, i)) / std::sqrt(mean + norm.epsilon);
  }
}

inline Row normalized(const Norm& norm, Row x) { return normalize(norm, x.data(), x.size()), x; }

inline Row project(const Matrix* matrices, int count, const Row& x, int64_t expert = 0) {
  Row joined;
  for (const Matrix* m = matrices; m < matrices + count && m->weight.layout; ++m) {
    const Layout& layout = *m->weight.layout;
    Row out(layout.rows);
    if (layout.is_unpacked) {
      const Values weight{const_cast<uint8_t*>(m->weight.codes), layout.float_type};
      for (int64_t n = 0; n < layout.rows; ++n) {
        for (int64_t k = 0; k < layout.columns; ++k)
          out[n] += x[k] * get(weight, (expert * layout.rows + n) * layout.columns + k);
      }
    } else {
      out = packed_weights[&layout]->times(std::vector<float>(x.begin(), x.end()).data(), expert);
    }
    if (m->bias.data) add(out, 1, get_row(m->bias, expert * layout.rows, layout.rows));
    append(joined, out);
  }
  return joined;
}

// The gate is SiLU or the clamped one.
inline Row mlp(const Mlp& block, const Row& x, int64_t expert = 0) {
  const Row both = project(block.up, 2, x, expert);
  Row hidden(both.size() / 2);
  for (size_t i = 0; i < hidden.size(); ++i) {
    const double gate = block.gate ? both[i] : std::min(both[2 * i], block.limit);
    hidden[i] = block.gate ? gate * sigmoid(gate) * both[hidden.size() + i]
                           : gate * sigmoid(block.slope * gate) *
                                 (std::clamp(both[2 * i + 1], -block.limit, block.limit) + 1);
  }
  return project(&block.down, 1, hidden, expert);
}

inline std::vector<int64_t> best_first(const Row& ranks) {
  std::vector<int64_t> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return ranks[a] > ranks[b]; });
  return order;
}

inline Row moe(const Moe& block, const Row& x) {
  const Router& router = block.router;
  Row scores = project(&router.matrix, 1, x), group_ranks, out(x.size());
  for (double& score : scores) score = router.uses_sigmoid ? sigmoid(score) : std::exp(score);
  const double sum = router.uses_sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.);
  for (double& score : scores) score /= sum;
  Row ranks = scores;
  if (router.choice_bias.data) add(ranks, 1, get_row(router.choice_bias, 0, ranks.size()));
  const int64_t size = ranks.size() / router.groups;
  for (auto group = ranks.begin(); group != ranks.end(); group += size) {
    Row members(group, group + size);
    std::sort(members.rbegin(), members.rend());
    group_ranks.push_back(members[0] + members[1]);
  }
  for (int64_t place = router.top_groups; place < router.groups; ++place)
    std::fill_n(&ranks[best_first(group_ranks)[place] * size], size, -INFINITY);
  std::vector<int64_t> picked = best_first(ranks);
  picked.resize(router.top_k);
  double total = 0;
  for (int64_t expert : picked) total += scores[expert];
  const double factor = router.scale / (router.normalizes ? total : 1);
  for (int64_t expert : picked) add(out, scores[expert] * factor, mlp(block.experts, x, expert));
  if (block.shared.down.weight.layout) {
    const Row gate = project(&block.shared_gate, 1, x);
    add(out, gate.empty() ? 1 : sigmoid(gate[0]), mlp(block.shared, x));
  }
  return out;
}

// One of a call's tokens, which has `later` tokens after it.
struct Token {
  int64_t batch, index, later;
};

inline Token token_of(const Rows& rows, int64_t row) {
  return {row / rows.tokens, row % rows.tokens, rows.tokens - 1 - row % rows.tokens};
}

inline Row rotary_append(Row qkv, const Heads& heads, const Positions& where,
                         const LayerCache& cache, Token token) {
  const int64_t queries = heads.query_heads * heads.size, keys = heads.key_heads * heads.size;
  normalize(heads.query_norm, &qkv[0], queries);
  normalize(heads.key_norm, &qkv[queries], keys);
  for (double& value : qkv) value = std::clamp(value, -heads.clip, heads.clip);
  const Values cos = at(where.cos, token.batch, 0, token.index);
  const Values sin = at(where.sin, token.batch, 0, token.index);
  for (int64_t head = 0; heads.rotates && head < queries + keys; head += heads.size) {
    for (int64_t i = 0, j = where.rotated_size / 2; j < where.rotated_size; ++i, ++j) {
      const double a = qkv[head + i], b = qkv[head + j];
      qkv[head + i] = a * get(cos, i) - b * get(sin, i);
      qkv[head + j] = b * get(cos, j) + a * get(sin, j);
    }
  }
  for (int64_t i = 0, position = cache.length - 1 - token.later; i < keys; ++i) {
    const int64_t head = i / heads.size;
    set(at(cache.keys, token.batch, head, position), i % heads.size, qkv[queries + i]);
    set(at(cache.values, token.batch, head, position), i % heads.size, qkv[queries + keys + i]);
  }
  return qkv.resize(queries), qkv;
}

// A key or a value of a cache, whether it is held as codes or as floats.
inline Row cached(const LayerCache& cache, bool is_key, int64_t batch, int64_t head,
                  int64_t position, int64_t key_size, int64_t value_size) {
  const CodedSpan& span = cache.coded;
  const int64_t size = is_key ? key_size : value_size, type = cache.keys.type;
  position += span.first;
  if (position >= span.end)
    return get_row(at(is_key ? cache.keys : cache.values, batch, head, position - span.end), 0,
                   size);
  const int64_t grid_bits = 16 * hfq::size_of(Type(type)), per_word = 32 / span.bits;
  const uint32_t* matrix = span.blocks + batch * span.batch_stride + head * span.head_stride +
                           position / 64 * span.block_stride;
  if (!is_key) matrix += key_size * (grid_bits + 64 * span.bits) / 32;
  const int64_t rows = is_key ? key_size : 64, columns = is_key ? 64 : value_size;
  const Values grids{const_cast<uint32_t*>(matrix), type};
  Row decoded(size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t row = is_key ? i : position % 64, column = is_key ? position % 64 : i;
    const uint32_t word = matrix[rows * grid_bits / 32 + row / per_word * columns + column];
    const uint32_t code = (word >> row % per_word * span.bits) % (1 << span.bits);
    decoded[i] = code * get(grids, row) + get(grids, rows + row);
  }
  return decoded;
}

inline Row attention(const Row& query, const Heads& heads, const Scoring& scoring,
                     const Positions& where, const LayerCache& cache, Token token,
                     int64_t value_size) {
  Row out;
  for (int64_t head = 0; head < heads.query_heads; ++head) {
    const int64_t key_head = head / (heads.query_heads / heads.key_heads);
    Row sum(value_size);
    double total = scoring.sinks.data ? std::exp(get(scoring.sinks, head)) : 0;
    const int64_t length = cache.coded.end - cache.coded.first + cache.length;
    for (int64_t key = 0; key < length - (where.is_causal ? token.later : 0); ++key) {
      const Row k = cached(cache, true, token.batch, key_head, key, heads.size, value_size);
      double score = std::inner_product(k.begin(), k.end(), &query[head * heads.size], 0.);
      score *= scoring.scale;
      if (scoring.soft_cap) score = scoring.soft_cap * std::tanh(score / scoring.soft_cap);
      if (where.mask.data) {
        const double entry = get(at(where.mask, token.batch, head, token.index), key);
        score += where.mask.type == kInt8 ? std::log(entry) : entry;
      }
      total += std::exp(score);
      add(sum, std::exp(score),
          cached(cache, false, token.batch, key_head, key, heads.size, value_size));
    }
    for (double value : sum) out.push_back(total ? value / total : 0);
  }
  return out;
}

inline void decoder_layer(const Rows& rows, std::vector<Row>& hidden, const Layer& layer,
                          const Positions& where, const LayerCache& cache) {
  std::vector<Row> queries;
  for (size_t row = 0; row < hidden.size(); ++row) {
    const Row qkv = project(layer.qkv, 3, normalized(layer.before_attention, hidden[row]));
    queries.push_back(rotary_append(qkv, layer.heads, where, cache, token_of(rows, row)));
  }
  for (size_t row = 0; row < hidden.size(); ++row) {
    Row branch = attention(queries[row], layer.heads, layer.scoring, where, cache,
                           token_of(rows, row), layer.heads.size);
    branch = project(&layer.output, 1, branch);
    add(hidden[row], layer.residual_scale, normalized(layer.after_attention, branch));
    branch = normalized(layer.before_mlp, hidden[row]);
    branch = layer.mlp.down.weight.layout ? mlp(layer.mlp, branch) : moe(layer.moe, branch);
    add(hidden[row], layer.residual_scale, normalized(layer.after_mlp, branch));
  }
}

}  // namespace scalar
