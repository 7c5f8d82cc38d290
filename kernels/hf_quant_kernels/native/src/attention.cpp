// Attention over a cache: picks the kernel, and cuts the work into tasks.
#include "coded_queries.h"
#include "few_queries.h"
#include "many_queries.h"

namespace hfq {
namespace {

constexpr int64_t kMostFewTokens = 16;

void attend_few(Call& call, const Attention& a, const Visibility& visibility) {
  const int64_t groups = a.batch * a.heads.key_heads, blocks = ceil_div(a.cache.length, kBlockKeys);
  const int64_t queries = a.tokens * (a.heads.query_heads / a.heads.key_heads);
  const int64_t stride = queries * partial_size(a);
  // A group's partial results are those of its runs of codes, and then those of its float blocks.
  const int64_t runs = coded_runs(a.cache.coded), parts = runs + blocks;
  float* partials = call.partial_attention.take(groups * parts * stride);
  Tasks tasks;
  add_coded_runs(tasks, a, visibility, partials, parts * stride, stride);
  with_float_type(Type(a.cache.keys.type), [&](auto type) {
    tasks.add(groups * blocks, [&] {
      return [&, kernel =
                     FewQueriesKernel<decltype(type)::value>(a, visibility)](int64_t task) mutable {
        const int64_t group = task / blocks, block = task % blocks;
        kernel.compute(group, block, partials + (group * parts + runs + block) * stride);
      };
    });
  });
  tasks.run(call.threads);
  for_rows(groups, call.threads, [&](int64_t index) {
    const QueryGroup group(a, index);
    for (int64_t query = 0; query < queries; ++query) {
      join_partials(a, sink_of(a.scoring, group.head(query)),
                    partials + index * parts * stride + query * partial_size(a), parts, stride,
                    group.output(a, query));
    }
  });
}

}  // namespace

void attend(Call& call, const Attention& a) {
  const Visibility visibility(a, call.threads);
  if (a.tokens <= kMostFewTokens) return attend_few(call, a, visibility);
  const bool is_bfloat16 = a.precision == kBfloat16 && a.cache.keys.type == kBfloat16 &&
                           a.cache.values.type == kBfloat16;
  if (is_bfloat16 && attend_many_in_bfloat16(call, a, visibility)) return;
  attend_many<VectorMultiplier<Float32Operands>>(call, a, visibility);
}

}  // namespace hfq

using namespace hfq;

Status hfq_attention(const Rows* rows, const Strided* query, const Heads* heads,
                     const Scoring* scoring, const Positions* positions, const LayerCache* cache) {
  return run_call(*rows, [&](Call& call) {
    attend(call, {*query, *heads, *scoring, *positions, *cache, rows->out, rows->batch,
                  rows->tokens, rows->width, Type(rows->out.type)});
  });
}
