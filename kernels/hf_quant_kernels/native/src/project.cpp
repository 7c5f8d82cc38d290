// Linear layers and experts: routes tokens to batches, and picks the kernel.
#include "float_kernel.h"
#include "int8_matmul.h"
#include "integer_kernel.h"

namespace hfq {
namespace {

// Bounds the memory for an experts block's intermediate results.
constexpr int64_t kBlockFloats = 1 << 23;

bool in_stack(int64_t id, const Layout& layout) { return id >= 0 && id < layout.experts; }

// Slots sorted by expert. Experts without tokens cost nothing.
struct Routes {
  std::vector<int64_t> order;
  std::vector<Batch> batches;

  Routes(const int64_t* ids, int64_t slots, const Layout& layout) {
    if (!ids) {
      add_batches(batches, 0, 0, slots);
      return;
    }
    // Each id is read once: another thread may be writing to the caller's tensor.
    std::vector<std::pair<int64_t, int64_t>> routed;
    for (int64_t slot = 0; slot < slots; ++slot) {
      if (const int64_t id = ids[slot]; in_stack(id, layout)) routed.emplace_back(id, slot);
    }
    std::sort(routed.begin(), routed.end());
    for (size_t first = 0, end = 0; first < routed.size(); first = end) {
      for (; end < routed.size() && routed[end].first == routed[first].first; ++end) {
        order.push_back(routed[end].second);
      }
      add_batches(batches, routed[first].first, first, end - first);
    }
  }
};

template <class Kernel>
void run(const Projection& p, const Routes& routes, int threads) {
  run_batches(routes.batches, p.weight.layout->rows, threads,
              [&](int64_t longest_batch) { return Kernel(p, longest_batch); });
}

bool project(const Projection& p, const Routes& routes, int threads) {
  const Layout& layout = *p.weight.layout;
  if (!p.weight.codes || !p.weight.scales || !p.x || !p.out) return false;
  if (layout.int8_activations && layout.twos_complement && layout.groups == 1) {
    run<W8A8Kernel>(p, routes, threads);
    return true;
  }
  return with_codec(layout, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (!C::kIsFloat) {
      if (layout.int8_activations) return run<IntegerKernel<C>>(p, routes, threads);
    }
    run<FloatKernel<C>>(p, routes, threads);
  });
}

// One token's result: its experts' rows, weighted and summed in their given order.
void combine(const float* rows, const int64_t* ids, const float* routing, int64_t top_k,
             const Layout& layout, void* out, Type type, int64_t token) {
  for (int64_t n = 0; n < layout.rows; n += kLanes) {
    Floats total{};
    for (int64_t k = 0; k < top_k; ++k) {
      if (in_stack(ids[k], layout)) total += routing[k] * read(rows, kFloat32, k * layout.rows + n, layout.rows - n);
    }
    write(out, type, token * layout.rows + n, layout.rows - n, total);
  }
}

}  // namespace
}  // namespace hfq

using namespace hfq;

Status hfq_project(const Layout* layout, const uint8_t* codes, const uint8_t* scales,
                   const uint8_t* zeros, const uint8_t* column_scale, const void* x, Type type,
                   const int64_t* ids, int64_t slots, int64_t repeat, const void* bias,
                   Type bias_type, void* out, int32_t threads) {
  return guarded([&] {
    const Routes routes(ids, slots, *layout);
    if (ids && int64_t(routes.order.size()) < slots) std::memset(out, 0, slots * layout->rows * size_of(type));
    const Weight weight{layout, codes, scales, zeros, column_scale};
    return project({weight, x, type, kNoGate, bias, bias_type, out, type, ids ? routes.order.data() : nullptr, repeat},
                   routes, threads);
  });
}

Status hfq_experts_block(const Weight* up, const Weight* down, const void* x, Type type,
                         const int64_t* ids, const float* routing, int64_t tokens, int64_t top_k,
                         Gate gate, void* out, int32_t threads) {
  return guarded([&] {
    const Layout &first = *up->layout, &second = *down->layout;
    if (!gate || first.rows != 2 * second.columns || first.experts != second.experts) return false;
    const int64_t step = ceil_div(tokens, ceil_div(tokens * top_k * (first.rows + second.rows), kBlockFloats));
    const Buffer<float> hidden(step * top_k * first.rows), rows(step * top_k * second.rows);
    for (int64_t start = 0; start < tokens; start += step) {
      const int64_t count = std::min(step, tokens - start);
      const Routes routes(ids + start * top_k, count * top_k, first);
      const void* inputs = static_cast<const char*>(x) + start * first.columns * size_of(type);
      const int64_t* order = routes.order.data();
      if (!project({*up, inputs, type, kNoGate, nullptr, type, hidden.data(), kFloat32, order, top_k}, routes, threads) ||
          !project({*down, hidden.data(), kFloat32, gate, nullptr, type, rows.data(), kFloat32, order, 1}, routes, threads)) {
        return false;
      }
      run_tasks(count, threads, [&] {
        return [&](int64_t i) {
          const int64_t slot = (start + i) * top_k;
          combine(&rows[i * top_k * second.rows], ids + slot, routing + slot, top_k, second, out, type, start + i);
        };
      });
    }
    return true;
  });
}
