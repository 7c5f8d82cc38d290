// Turning one product into tasks: routing its tokens to batches, and picking its kernel.
#pragma once

#include "projection.h"

namespace hfq {

inline bool in_stack(int64_t id, const Layout& layout) { return id >= 0 && id < layout.experts; }

// The assignments (pairs of a token and an expert), sorted by expert and cut into batches. An
// expert without tokens gets no batch, and so costs nothing.
struct Routes {
  std::vector<int64_t> order;
  std::vector<Batch> batches;

  Routes(const int64_t* ids, int64_t assignments, const Layout& layout) {
    if (!ids) {
      add_batches(batches, 0, 0, assignments);
      return;
    }
    // Each id is read once: another thread may be writing to the caller's tensor.
    std::vector<std::pair<int64_t, int64_t>> routed;
    for (int64_t assignment = 0; assignment < assignments; ++assignment) {
      if (const int64_t id = ids[assignment]; in_stack(id, layout))
        routed.emplace_back(id, assignment);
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

// Adds a product's tasks. False if the weight's format is unknown or a tensor has no data.
bool add_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches);

// Some of the choices that `add_projection` has. The last two take only the experts with enough
// tokens out of `batches`, and only if the build has their instructions.
void add_unpacked_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches);
void add_w8a8_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches);
void add_wide_int8_projection(Tasks& tasks, const Projection& p, std::vector<Batch>& batches);
void add_bfloat16_projection(Tasks& tasks, const Projection& p, std::vector<Batch>& batches);

}  // namespace hfq
