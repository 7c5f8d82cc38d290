// The steps that a decoder layer is made of, which the files beside this one define.
#pragma once

#include "block_api.h"
#include "tasks.h"
#include "types.h"

namespace hfq {

// Steps that multiply take this many rows at a time, which bounds their intermediate results.
constexpr int64_t kPieceRows = 384;

// Floats that keep their memory from one step to the next. Every `take` invalidates the last.
class Scratch {
 public:
  float* take(int64_t count) {
    if (count > capacity_) {
      memory_.reset();
      memory_ = std::make_unique<Buffer<float>>(count + kLanes);
      capacity_ = count;
    }
    return memory_->data();
  }

 private:
  std::unique_ptr<Buffer<float>> memory_;
  int64_t capacity_ = -1;
};

// What the steps of one call share.
struct Call {
  Type model_type;
  int threads;
  Scratch mlp_hidden, expert_hidden, expert_out, shared_out, router_scores, partial_attention;

  explicit Call(const Rows& rows) : model_type(Type(rows.model_type)), threads(int(rows.threads)) {}
};

inline Values floats(const float* data) { return {const_cast<float*>(data), kFloat32}; }

// The tensor from element `index` on.
inline Values from(Values values, int64_t index) {
  return {static_cast<char*>(values.data) + index * size_of(Type(values.type)), values.type};
}

inline Values at(const Strided& tensor, int64_t batch, int64_t head, int64_t position) {
  const int64_t index =
      batch * tensor.batch_stride + head * tensor.head_stride + position * tensor.position_stride;
  return from({tensor.data, tensor.type}, index);
}

HFQ_INLINE Floats read(Values values, int64_t index, int64_t count) {
  return read(values.data, Type(values.type), index, count);
}

HFQ_INLINE void write(Values values, int64_t index, int64_t count, Floats x) {
  write(values.data, Type(values.type), index, count, x);
}

inline void copy(Values source, Values target, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes)
    write(target, i, count - i, read(source, i, count - i));
}

inline bool exists(const Matrix& matrix) { return matrix.weight.layout; }
inline bool exists(const Norm& norm) { return norm.weight.data; }

inline int64_t coded_length(const LayerCache& cache) { return cache.coded.end - cache.coded.first; }

// The width of the joined results of up to `count` matrices.
inline int64_t joined_rows(const Matrix* matrices, int64_t count) {
  int64_t rows = 0;
  for (int64_t i = 0; i < count && exists(matrices[i]); ++i)
    rows += matrices[i].weight.layout->rows;
  return rows;
}

// Runs the body of an entry point, with its threads kept ready between the steps.
template <class F>
Status run_call(const Rows& rows, F body) {
  return guarded([&] {
    Call call(rows);
    Team::lead(call.threads, [&] { body(call); });
    return true;
  });
}

// norms.cpp. Each takes one row, and `out` may be `x`.
void normalize(const Norm& norm, const float* x, float* out, int64_t width);
void add_branch(const Norm& norm, float scale, float* branch, float* residual, int64_t width);

// mlp.cpp
void project(Call& call, const Matrix* matrices, int64_t count, Values x, Values out, int64_t rows);
void run_mlp(Call& call, const Mlp& mlp, Values x, Values out, int64_t rows);
void run_moe(Call& call, const Moe& moe, Values x, Values out, int64_t rows);

// router.cpp. Turns one token's logits into scores in place, and picks its experts.
void route(const Router& router, float* logits, int64_t* ids, float* weights);

// rotary.cpp. Takes the joined projections of one token, and changes them in place.
void rotate_and_append(const Heads& heads, const Positions& positions, const LayerCache& cache,
                       int64_t batch, int64_t token, int64_t tokens, float* qkv, float* query);

// attention.cpp
struct Attention {
  Strided query;
  const Heads& heads;
  const Scoring& scoring;
  const Positions& positions;
  const LayerCache& cache;
  Values out;
  int64_t batch, tokens, value_size;
  Type precision;  // the model's dtype, or that of a lone call's result
};
void attend(Call& call, const Attention& attention);

}  // namespace hfq
