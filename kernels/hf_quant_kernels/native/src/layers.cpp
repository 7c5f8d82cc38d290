// Whole decoder layers, one after another, in one call.
#include "steps.h"

namespace hfq {
namespace {

class LayerRunner {
 public:
  LayerRunner(Call& call, const Rows& rows)
      : call_(call),
        hidden_(static_cast<float*>(rows.x.data)),
        batch_(rows.batch),
        tokens_(rows.tokens),
        width_(rows.width),
        rows_(batch_ * tokens_),
        piece_(ceil_div(rows_, ceil_div(rows_, kPieceRows))) {}

  // Every token's keys are in the cache before any token attends, because a mask may let a token
  // see later ones. The steps on either side of attention take a piece of the rows at a time.
  void run(const Layer& layer, const Positions& positions, const LayerCache& cache) {
    const int64_t size = layer.heads.size, query_width = layer.heads.query_heads * size;
    float *query = query_.take(rows_ * query_width),
          *attended = attended_.take(rows_ * query_width);
    for (int64_t first = 0; first < rows_; first += piece_)
      before_attention(layer, positions, cache, first, query + first * query_width);
    const Strided heads{query, kFloat32, tokens_ * query_width, size, query_width};
    attend(call_, {heads, layer.heads, layer.scoring, positions, cache, floats(attended), batch_,
                   tokens_, size, call_.model_type});
    for (int64_t first = 0; first < rows_; first += piece_)
      after_attention(layer, first, attended + first * query_width);
  }

 private:
  void before_attention(const Layer& layer, const Positions& positions, const LayerCache& cache,
                        int64_t first, float* query) {
    const int64_t count = std::min(piece_, rows_ - first), joined = joined_rows(layer.qkv, 3);
    float* qkv = branch_.take(count * joined);
    project(call_, layer.qkv, 3, normalized(layer.before_attention, first, count), floats(qkv),
            count);
    const int64_t query_width = layer.heads.query_heads * layer.heads.size;
    for_rows(count, call_.threads, [&](int64_t i) {
      rotate_and_append(layer.heads, positions, cache, (first + i) / tokens_, (first + i) % tokens_,
                        tokens_, qkv + i * joined, query + i * query_width);
    });
  }

  void after_attention(const Layer& layer, int64_t first, const float* attended) {
    const int64_t count = std::min(piece_, rows_ - first);
    float* branch = branch_.take(count * width_);
    auto add_to_hidden = [&](const Norm& norm) {
      for_rows(count, call_.threads, [&](int64_t i) {
        add_branch(norm, layer.residual_scale, branch + i * width_, hidden_ + (first + i) * width_,
                   width_);
      });
    };
    project(call_, &layer.output, 1, floats(attended), floats(branch), count);
    add_to_hidden(layer.after_attention);
    const Values x = normalized(layer.before_mlp, first, count);
    if (exists(layer.mlp.down))
      run_mlp(call_, layer.mlp, x, floats(branch), count);
    else
      run_moe(call_, layer.moe, x, floats(branch), count);
    add_to_hidden(layer.after_mlp);
  }

  // Some rows of the hidden state, after a norm if the layer has this one.
  Values normalized(const Norm& norm, int64_t first, int64_t count) {
    const float* x = hidden_ + first * width_;
    if (!exists(norm)) return floats(x);
    float* out = normalized_.take(count * width_);
    for_rows(count, call_.threads,
             [&](int64_t i) { normalize(norm, x + i * width_, out + i * width_, width_); });
    return floats(out);
  }

  Call& call_;
  float* const hidden_;
  const int64_t batch_, tokens_, width_, rows_, piece_;
  Scratch normalized_, branch_, query_, attended_;
};

}  // namespace
}  // namespace hfq

using namespace hfq;

Status hfq_decoder_layers(const Rows* rows, const Layer* layers, const void* positions,
                          const void* caches, int64_t count) {
  return run_call(*rows, [&](Call& call) {
    LayerRunner runner(call, *rows);
    for (int64_t i = 0; i < count; ++i) {
      runner.run(layers[i],
                 load<Positions>(static_cast<const char*>(positions) + i * sizeof(Positions)),
                 load<LayerCache>(static_cast<const char*>(caches) + i * sizeof(LayerCache)));
    }
  });
}
