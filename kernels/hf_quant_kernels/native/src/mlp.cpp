// Blocks of products: joined projections, the gated MLP, and a router with its experts.
#include <optional>
#include <stdexcept>

#include "project.h"
#include "steps.h"

namespace hfq {
namespace {

// Adds the tasks of up to `count` products of one input, whose results lie side by side in `out`.
// Each row of x gives `repeat` rows of `out`.
void add_joined(Tasks& tasks, const Call& call, const Matrix* matrices, int64_t count, Values x,
                Values out, const Routes& routes, int64_t repeat = 1, Gate gate = kNoGate) {
  const int64_t width = joined_rows(matrices, count);
  const int64_t* order = routes.order.empty() ? nullptr : routes.order.data();
  for (int64_t i = 0; i < count && exists(matrices[i]); ++i) {
    const auto& [weight, bias] = matrices[i];
    const Projection p{weight,         call.model_type, x.data,          Type(x.type),
                       gate,           bias.data,       Type(bias.type), out.data,
                       Type(out.type), order,           repeat,          width};
    if (!add_projection(tasks, p, routes.batches)) throw std::invalid_argument("no data");
    out = from(out, weight.layout->rows);
  }
}

// Applies the clamped gate to one row. Its result takes the place of the row's second half, and
// ones that of the first, so that the next product gates it with ReLU and changes nothing.
void apply_clamped_gate(const Mlp& mlp, float* row, int64_t half) {
  const float slope = float(mlp.slope), limit = float(mlp.limit);
  // Going backwards, no result overwrites a pair that is still to be read.
  for (int64_t i = (half - 1) / kLanes * kLanes; i >= 0; i -= kLanes) {
    Floats pair[2] = {};
    std::memcpy(pair, row + 2 * i, 2 * std::min<int64_t>(half - i, kLanes) * sizeof(float));
    deinterleave(pair);
    const Floats gate = at_most(pair[0], splat(limit)), value = clamp(pair[1], -limit, limit);
    store_some(row + half + i, times_sigmoid(gate, slope * gate) * (value + 1), half - i);
  }
  std::fill_n(row, half, 1.f);
}

// The two stages of a gated MLP, dense or routed, as tasks that can run beside another MLP's.
class MlpStages {
 public:
  MlpStages(Call& call, const Mlp& mlp, Scratch& scratch, const int64_t* ids, int64_t rows,
            int64_t repeat)
      : call_(call),
        mlp_(mlp),
        rows_(rows * repeat),
        repeat_(repeat),
        half_(mlp.down.weight.layout->columns),
        routes_(ids, rows_, *mlp.down.weight.layout),
        hidden_(scratch.take(rows_ * 2 * half_)) {}

  void add_up(Tasks& tasks, Values x) const {
    add_joined(tasks, call_, mlp_.up, 2, x, floats(hidden_), routes_, repeat_);
  }

  // Call this once the tasks of `add_up` have run.
  void add_down(Tasks& tasks, Values out) const {
    if (!mlp_.gate) {
      for_rows(rows_, call_.threads,
               [&](int64_t row) { apply_clamped_gate(mlp_, hidden_ + row * 2 * half_, half_); });
    }
    const Gate gate = mlp_.gate ? Gate(mlp_.gate) : kRelu;
    add_joined(tasks, call_, &mlp_.down, 1, floats(hidden_), out, routes_, 1, gate);
  }

 private:
  Call& call_;
  const Mlp& mlp_;
  const int64_t rows_, repeat_, half_;
  const Routes routes_;
  float* const hidden_;
};

// Calls f(x, out, rows) for pieces of at most kPieceRows rows.
template <class F>
void for_pieces(const Mlp& mlp, Values x, Values out, int64_t rows, F f) {
  const int64_t step = ceil_div(rows, ceil_div(rows, kPieceRows));
  for (int64_t first = 0; first < rows; first += step) {
    f(from(x, first * mlp.up[0].weight.layout->columns),
      from(out, first * mlp.down.weight.layout->rows), std::min(step, rows - first));
  }
}

void run_moe_piece(Call& call, const Moe& moe, Values x, Values out, int64_t rows) {
  // The shared expert's gate is one more score beside the router's.
  const Matrix scorers[] = {moe.router.matrix, moe.shared_gate};
  const int64_t scored = joined_rows(scorers, 2), top_k = moe.router.top_k;
  float* scores = call.router_scores.take(rows * (scored + top_k));
  float* weights = scores + rows * scored;
  project(call, scorers, 2, x, floats(scores), rows);
  std::vector<int64_t> ids(rows * top_k);
  for_rows(rows, call.threads, [&](int64_t row) {
    route(moe.router, scores + row * scored, &ids[row * top_k], weights + row * top_k);
  });

  const int64_t width = moe.experts.down.weight.layout->rows;
  float* routed_out = call.expert_out.take(rows * top_k * width);
  float* shared_out = call.shared_out.take(rows * width);
  const MlpStages routed(call, moe.experts, call.expert_hidden, ids.data(), rows, top_k);
  std::optional<MlpStages> shared;
  if (exists(moe.shared.down)) shared.emplace(call, moe.shared, call.mlp_hidden, nullptr, rows, 1);
  Tasks up, down;
  routed.add_up(up, x);
  if (shared) shared->add_up(up, x);
  up.run(call.threads);
  routed.add_down(down, floats(routed_out));
  if (shared) shared->add_down(down, floats(shared_out));
  down.run(call.threads);

  for_rows(rows, call.threads, [&](int64_t row) {
    Floats shared_weight = splat(1);
    if (exists(moe.shared_gate))
      shared_weight = times_sigmoid(shared_weight, splat(scores[(row + 1) * scored - 1]));
    for (int64_t n = 0; n < width; n += kLanes) {
      Floats total{};
      for (int64_t k = row * top_k; k < (row + 1) * top_k; ++k)
        total += weights[k] * load_some<Floats>(routed_out + k * width + n, width - n);
      if (shared)
        total += shared_weight * load_some<Floats>(shared_out + row * width + n, width - n);
      write(out, row * width + n, width - n, total);
    }
  });
}

}  // namespace

void project(Call& call, const Matrix* matrices, int64_t count, Values x, Values out,
             int64_t rows) {
  Tasks tasks;
  add_joined(tasks, call, matrices, count, x, out, Routes(nullptr, rows, *matrices->weight.layout));
  tasks.run(call.threads);
}

void run_mlp(Call& call, const Mlp& mlp, Values x, Values out, int64_t rows) {
  for_pieces(mlp, x, out, rows, [&](Values x, Values out, int64_t rows) {
    const MlpStages stages(call, mlp, call.mlp_hidden, nullptr, rows, 1);
    Tasks up, down;
    stages.add_up(up, x);
    up.run(call.threads);
    stages.add_down(down, out);
    down.run(call.threads);
  });
}

void run_moe(Call& call, const Moe& moe, Values x, Values out, int64_t rows) {
  for_pieces(moe.experts, x, out, rows,
             [&](Values x, Values out, int64_t rows) { run_moe_piece(call, moe, x, out, rows); });
}

}  // namespace hfq

using namespace hfq;

Status hfq_projections(const Rows* rows, const Matrix* matrices, int64_t count) {
  return guarded([&] {
    Call call(*rows);
    project(call, matrices, count, rows->x, rows->out, rows->batch * rows->tokens);
    return true;
  });
}

Status hfq_gated_mlp(const Rows* rows, const Mlp* mlp) {
  return run_call(*rows, [&](Call& call) {
    run_mlp(call, *mlp, rows->x, rows->out, rows->batch * rows->tokens);
  });
}

Status hfq_moe_block(const Rows* rows, const Moe* moe) {
  return run_call(*rows, [&](Call& call) {
    run_moe(call, *moe, rows->x, rows->out, rows->batch * rows->tokens);
  });
}
