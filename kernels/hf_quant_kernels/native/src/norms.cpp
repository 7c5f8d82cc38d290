// The RMS norm before a residual branch, and the one after it.
#include <cmath>

#include "steps.h"

namespace hfq {

void normalize(const Norm& norm, const float* x, float* out, int64_t width) {
  const int64_t size = norm.size;
  const float offset = float(norm.offset);
  for (int64_t start = 0; start < width; start += size, x += size, out += size) {
    Floats squares{};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats values = load_some<Floats>(x + i, size - i);
      squares += values * values;
    }
    const float factor = 1 / std::sqrt(sum_lanes(squares) / size + float(norm.epsilon));
    for (int64_t i = 0; i < size; i += kLanes) {
      const Floats weight = read(norm.weight, i, size - i) + offset;
      store_some(out + i, load_some<Floats>(x + i, size - i) * factor * weight, size - i);
    }
  }
}

void add_branch(const Norm& norm, float scale, float* branch, float* residual, int64_t width) {
  if (exists(norm)) normalize(norm, branch, branch, width);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats added = scale * load_some<Floats>(branch + i, width - i);
    store_some(residual + i, load_some<Floats>(residual + i, width - i) + added, width - i);
  }
}

}  // namespace hfq

using namespace hfq;

Status hfq_pre_norm(const Rows* rows, const Norm* norm) {
  return guarded([&] {
    float *x = static_cast<float*>(rows->x.data), *out = static_cast<float*>(rows->out.data);
    for_rows(rows->batch * rows->tokens, rows->threads, [&](int64_t row) {
      normalize(*norm, x + row * rows->width, out + row * rows->width, rows->width);
    });
    return true;
  });
}

Status hfq_post_norm(const Rows* rows, const Norm* norm, double scale) {
  return guarded([&] {
    float *x = static_cast<float*>(rows->x.data), *out = static_cast<float*>(rows->out.data);
    for_rows(rows->batch * rows->tokens, rows->threads, [&](int64_t row) {
      add_branch(*norm, scale, x + row * rows->width, out + row * rows->width, rows->width);
    });
    return true;
  });
}
