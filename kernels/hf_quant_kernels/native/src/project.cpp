// Linear layers and experts: routes tokens to batches, and picks the kernel.
#include "project.h"
#include "direct_kernel.h"
#include "panel_kernel.h"
#include "wide_float_kernel.h"

namespace hfq {
namespace {

// Bounds the memory for an experts block's intermediate results.
constexpr int64_t kBlockFloats = 1 << 23;

// W8A8Kernel sums a whole row in int32, which more products of -128 and -128 would overflow.
// Longer rows go to DirectKernel, which adds up short integer sums as floats.
constexpr int64_t kLongestInt32Sum = INT32_MAX / (128 * 128);

// Counts the tokens that each expert receives in the whole call.
std::vector<int64_t> count_tokens(const ExpertsBlock& block) {
  std::vector<int64_t> counts(block.up.layout->experts);
  for (int64_t assignment = 0; assignment < block.tokens * block.top_k; ++assignment) {
    if (const int64_t id = block.ids[assignment]; in_stack(id, *block.up.layout)) ++counts[id];
  }
  return counts;
}

bool project(const Projection& p, const Routes& routes, int threads) {
  Tasks tasks;
  if (!add_projection(tasks, p, routes.batches)) return false;
  tasks.run(threads);
  return true;
}

// Writes one token's result: its experts' rows, weighted and summed in the order of `ids`.
void combine(const ExpertsBlock& block, const float* rows, int64_t token) {
  const Layout& layout = *block.down.layout;
  for (int64_t n = 0; n < layout.rows; n += kLanes) {
    Floats total{};
    for (int64_t k = 0, assignment = token * block.top_k; k < block.top_k; ++k, ++assignment) {
      if (!in_stack(block.ids[assignment], layout)) continue;
      total += read_one(block.routing, Type(block.routing_type), assignment) *
               read(rows, kFloat32, k * layout.rows + n, layout.rows - n);
    }
    write(block.out, Type(block.type), token * layout.rows + n, layout.rows - n, total);
  }
}

}  // namespace

bool add_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches) {
  const Layout& layout = *p.weight.layout;
  const int64_t rows = layout.rows;
  if (!p.weight.codes || !p.x || !p.out) return false;
  if (layout.is_unpacked) return add_unpacked_projection(tasks, p, std::move(batches)), true;
  if (!p.weight.scales || !Decoder(layout).decode) return false;
  if (layout.int8_activations && layout.exponent_bits) return false;
  if (layout.int8_activations && layout.twos_complement && layout.groups == 1 &&
      layout.columns <= kLongestInt32Sum)
    return add_w8a8_projection(tasks, p, std::move(batches)), true;
  // Each step takes the experts that have enough tokens for its kernel, and leaves the rest.
  const bool is_bfloat16 = p.model_type == kBfloat16;
  if (is_bfloat16) add_bfloat16_projection(tasks, p, batches);
  DirectLoops loops{};
  if (layout.int8_activations) {
    add_wide_int8_projection(tasks, p, batches);
    loops = int8_loops(layout);
  } else {
    if constexpr (kHasWideKernels)
      add_kernel_for_many<WideFloatKernel<Float32Operands>>(tasks, p, batches, rows);
    if (is_bfloat16) loops = pair_loops(layout);
    if (!loops.for_any_tokens) {
      add_kernel_for_many<PanelKernel>(tasks, p, batches, rows);
      loops = float_loops(layout);
    }
  }
  add_kernel<DirectKernel>(tasks, DirectProduct{p, loops}, std::move(batches), rows);
  return true;
}

}  // namespace hfq

using namespace hfq;

Status hfq_project(const void* arguments) {
  const Product p = load<Product>(arguments);
  return guarded([&] {
    const Layout& layout = *p.weight.layout;
    const Type type = Type(p.type);
    const Routes routes(p.ids, p.assignments, layout);
    const int64_t* order = p.ids ? routes.order.data() : nullptr;
    if (p.ids && int64_t(routes.order.size()) < p.assignments)
      std::memset(p.out, 0, p.assignments * layout.rows * size_of(type));
    return project({p.weight, type, p.x, type, kNoGate, p.bias, Type(p.bias_type), p.out, type,
                    order, p.repeat},
                   routes, p.threads);
  });
}

Status hfq_experts_block(const void* arguments) {
  const ExpertsBlock b = load<ExpertsBlock>(arguments);
  return guarded([&] {
    const Layout &up = *b.up.layout, &down = *b.down.layout;
    const Type type = Type(b.type);
    if (!b.gate || up.rows != 2 * down.columns || up.experts != down.experts) return false;
    const int64_t step =
        ceil_div(b.tokens, ceil_div(b.tokens * b.top_k * (up.rows + down.rows), kBlockFloats));
    const Buffer<float> hidden(step * b.top_k * up.rows), rows(step * b.top_k * down.rows);
    const auto totals = step < b.tokens ? count_tokens(b) : std::vector<int64_t>();
    for (int64_t start = 0; start < b.tokens; start += step) {
      const int64_t count = std::min(step, b.tokens - start);
      Routes routes(b.ids + start * b.top_k, count * b.top_k, up);
      // Kernels round differently, so every step must pick the same one for an expert.
      if (!totals.empty()) {
        for (Batch& batch : routes.batches)
          batch.expert_tokens = std::max(batch.expert_tokens, totals[batch.expert]);
      }
      const void* x = static_cast<const char*>(b.x) + start * up.columns * size_of(type);
      const int64_t* order = routes.order.data();
      const Projection first{b.up, type,          x,        type,  kNoGate, nullptr,
                             type, hidden.data(), kFloat32, order, b.top_k};
      const Projection second{b.down,  type, hidden.data(), kFloat32, Gate(b.gate),
                              nullptr, type, rows.data(),   kFloat32, order,
                              1};
      if (!project(first, routes, b.threads) || !project(second, routes, b.threads)) return false;
      run_tasks(count, b.threads, [&] {
        return [&](int64_t i) { combine(b, &rows[i * b.top_k * down.rows], start + i); };
      });
    }
    return true;
  });
}
