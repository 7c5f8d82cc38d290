// From joined projections to heads: their norms, the rotary embedding, and the cache's append.
#include <cmath>

#include "steps.h"

namespace hfq {
namespace {

// Turns the first `size` values of a head. Value i and value i + size / 2 form a pair.
void rotate(float* head, Values cos, Values sin, int64_t size) {
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i, j = half + i;
    const Floats a = load_some<Floats>(head + i, left), b = load_some<Floats>(head + j, left);
    store_some(head + i, a * read(cos, i, left) - b * read(sin, i, left), left);
    store_some(head + j, b * read(cos, j, left) + a * read(sin, j, left), left);
  }
}

}  // namespace

void rotate_and_append(const Heads& heads, const Positions& positions, const LayerCache& cache,
                       int64_t batch, int64_t token, int64_t tokens, float* qkv, float* query) {
  const int64_t query_width = heads.query_heads * heads.size;
  const int64_t key_width = heads.key_heads * heads.size, width = query_width + 2 * key_width;
  float *keys = qkv + query_width, *values = keys + key_width;
  if (exists(heads.query_norm)) normalize(heads.query_norm, qkv, qkv, query_width);
  if (exists(heads.key_norm)) normalize(heads.key_norm, keys, keys, key_width);
  if (std::isfinite(heads.clip)) {
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats clipped = clamp(load_some<Floats>(qkv + i, width - i), -heads.clip, heads.clip);
      store_some(qkv + i, clipped, width - i);
    }
  }
  if (heads.rotates) {
    const Values cos = at(positions.cos, batch, 0, token), sin = at(positions.sin, batch, 0, token);
    for (float* head = qkv; head < values; head += heads.size)
      rotate(head, cos, sin, positions.rotated_size);
  }
  std::copy_n(qkv, query_width, query);
  const int64_t position = cache.length - tokens + token;
  for (int64_t head = 0; head < heads.key_heads; ++head) {
    copy(floats(keys + head * heads.size), at(cache.keys, batch, head, position), heads.size);
    copy(floats(values + head * heads.size), at(cache.values, batch, head, position), heads.size);
  }
}

}  // namespace hfq

using namespace hfq;

Status hfq_rotary_append(const Rows* rows, const Heads* heads, const Positions* positions,
                         const LayerCache* cache) {
  return guarded([&] {
    float *qkv = static_cast<float*>(rows->x.data), *out = static_cast<float*>(rows->out.data);
    const int64_t tokens = rows->tokens, query_width = heads->query_heads * heads->size;
    for_rows(rows->batch * tokens, rows->threads, [&](int64_t row) {
      rotate_and_append(*heads, *positions, *cache, row / tokens, row % tokens, tokens,
                        qkv + row * rows->width, out + row * query_width);
    });
    return true;
  });
}
