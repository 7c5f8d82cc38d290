// Rows of a packed weight as floats: embedding lookup and dequantization.
#include "rows.h"

namespace hfq {
namespace {

template <class C>
void decode_row(const Weight& weight, RowReader& reader, int64_t row, void* out, Type type,
                int64_t out_row) {
  const int64_t columns = weight.layout->columns, expert = row / weight.layout->rows;
  const float largest = largest_of(type);
  reader.seek(row, 1);
  decode_chunks<C>(reader, 0, 0, reader.spans.chunks, [&](int64_t chunk, auto& values) HFQ_LAMBDA {
    interleave(values);
    for (int64_t j = 0, k = chunk * C::kChunkCodes; j < C::kSteps && k < columns;
         ++j, k += kLanes) {
      if (weight.column_scale)
        values[j] *= read(weight.column_scale, kFloat16, expert * columns + k, columns - k);
      write(out, type, out_row * columns + k, columns - k, clamp(values[j], -largest, largest));
    }
  });
}

}  // namespace
}  // namespace hfq

using namespace hfq;

Status hfq_decode(const Weight* weight, const int64_t* ids, int64_t count, void* out, Type type,
                  int32_t threads) {
  return guarded([&] {
    const Layout& layout = *weight->layout;
    if (!weight->codes || !weight->scales || !out) return false;
    std::atomic<bool> in_range{true};
    const bool known = with_codec(layout, [&](auto codec) {
      using C = decltype(codec);
      run_tasks(count, count < 16 ? 1 : threads, [&] {
        return [&, reader = RowReader(*weight, C::kChunkCodes)](int64_t i) mutable {
          const int64_t row = ids ? ids[i] : i;
          if (row < 0 || row >= layout.experts * layout.rows)
            in_range = false;
          else
            decode_row<C>(*weight, reader, row, out, type, i);
        };
      });
    });
    return known && in_range;
  });
}
