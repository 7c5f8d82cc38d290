// Picking a token's experts.
#include <numeric>

#include "gates.h"
#include "steps.h"

namespace hfq {
namespace {

// NaN ranks highest, as in torch.topk. A broken score then shows in the result.
bool outranks(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// Writes the indices of the `count` largest of `ranks`, best first. Of equals the first wins.
void pick_largest(const std::vector<float>& ranks, int64_t count, int64_t* picked) {
  int64_t filled = 0;
  for (int64_t index = 0; index < int64_t(ranks.size()); ++index) {
    int64_t place = filled;
    for (; place > 0 && outranks(ranks[index], ranks[picked[place - 1]]); --place) {
      if (place < count) picked[place] = picked[place - 1];
    }
    if (place < count) picked[place] = index;
    filled = std::min(filled + 1, count);
  }
}

// Gives the experts outside the best groups the lowest rank.
void close_groups(const Router& router, std::vector<float>& ranks) {
  const int64_t size = ranks.size() / router.groups;
  std::vector<float> group_ranks(router.groups);
  for (int64_t group = 0; group < router.groups; ++group) {
    const std::vector<float> members(&ranks[group * size], &ranks[group * size] + size);
    int64_t best[2];
    pick_largest(members, 2, best);
    group_ranks[group] = members[best[0]] + members[best[1]];
  }
  std::vector<int64_t> order(router.groups);
  pick_largest(group_ranks, router.groups, order.data());
  for (int64_t place = router.top_groups; place < router.groups; ++place)
    std::fill_n(&ranks[order[place] * size], size, -INFINITY);
}

void score(const Router& router, float* logits, int64_t experts) {
  const float largest = *std::max_element(logits, logits + experts);
  for (int64_t i = 0; i < experts; i += kLanes) {
    const Floats x = load_some<Floats>(logits + i, experts - i);
    const Floats scores =
        router.uses_sigmoid ? times_sigmoid(splat(1), x) : exponential(x - largest);
    store_some(logits + i, scores, experts - i);
  }
  if (router.uses_sigmoid) return;
  const float total = std::accumulate(logits, logits + experts, 0.f);
  for (int64_t i = 0; i < experts; ++i) logits[i] /= total;
}

}  // namespace

void route(const Router& router, float* logits, int64_t* ids, float* weights) {
  const int64_t experts = router.matrix.weight.layout->rows;
  score(router, logits, experts);
  std::vector<float> ranks(logits, logits + experts);
  if (const Values bias = router.choice_bias; bias.data) {
    for (int64_t i = 0; i < experts; ++i) ranks[i] += read_one(bias.data, Type(bias.type), i);
  }
  if (router.top_groups < router.groups) close_groups(router, ranks);
  pick_largest(ranks, router.top_k, ids);
  float total = 1e-20f;
  for (int64_t k = 0; k < router.top_k; ++k) total += logits[ids[k]];
  const float factor = float(router.scale) / (router.normalizes ? total : 1);
  for (int64_t k = 0; k < router.top_k; ++k) weights[k] = logits[ids[k]] * factor;
}

}  // namespace hfq
