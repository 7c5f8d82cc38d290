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
  tasks.add(groups * runs, [&] {
    return [&, kernel = CodedQueriesKernel(a, visibility)](int64_t task) mutable {
      const int64_t group = task / runs, run = task % runs;
      kernel.compute(group, run, partials + (group * parts + run) * stride);
    };
  });
  with_float_type(Type(a.cache.keys.type), [&](auto type) {
    tasks.add(groups * blocks, [&] {
      return [&, kernel = FewQueriesKernel<decltype(type)::value>(a, visibility)](
                 int64_t task) mutable {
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

}  // namespace

void attend(Call& call, const Attention& a) {
  const Visibility visibility(a, call.threads);
  if (a.tokens <= kMostFewTokens) return attend_few(call, a, visibility);
  if constexpr (kHasBfloat16) {
    using Bfloat16 = std::conditional_t<kHasAmx, AmxMultiplier, VectorMultiplier<Bfloat16Operands>>;
    if (a.precision == kBfloat16 && a.cache.keys.type == kBfloat16 &&
        a.cache.values.type == kBfloat16)
      return attend_many<Bfloat16>(call, a, visibility);
  }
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
