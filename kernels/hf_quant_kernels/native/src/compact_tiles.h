// Compact scales, read a tile at a time by a kernel that uses each of them only once.
//
// Small groups have so many scales that RowReader's passes over them, to fill two tables and then
// to sum the zeros' share, would add a quarter to a token's time. This makes one pass.
#pragma once

#include "rows.h"

namespace hfq {

class CompactTiles {
 public:
  static bool can_read(const Layout& layout, const ScaleSpans& spans) {
    return layout.scale_type == kCompact && spans.per_group == 1;
  }

  CompactTiles(const Weight& weight, const ScaleSpans& spans)
      : groups_(weight.layout->groups),
        table_stride_(spans.stride),
        zero_step_(float(1 << weight.layout->bits) / 256),
        scale_rows_(weight.scales, weight.layout->experts * weight.layout->rows, groups_ + 2,
                    groups_ + 2),
        zero_rows_(weight.zeros, weight.layout->experts * weight.layout->rows, groups_, groups_),
        table_(2 * kTileRows * table_stride_) {}

  // The scale bytes of the tile that was started last, and the distance between its rows.
  const float* scales() const { return table_.data(); }
  int64_t table_stride() const { return table_stride_; }

  // The caller multiplies each span's sum of activations by this, before it passes them to `start`.
  float sum_factor() const { return -zero_step_; }

  // Turns to `count` rows from row `first`, which is a whole number of tiles.
  void seek(int64_t first, int64_t count) {
    scale_bytes_ = scale_rows_.tile(first, count), zero_bytes_ = zero_rows_.tile(first, count);
  }

  // The totals of the tile at `row` lack these factors, which are in the first kTileRows lanes.
  HFQ_INLINE Floats row_scales(int64_t row) const {
    Words bits{};
    HFQ_UNROLLED(r, kTileRows)
      bits[r] = load<uint16_t>(scale_bytes_ + (row + r) * (groups_ + 2) + groups_);
    return (Floats)(bits << 16);
  }

  // Reads the scales of the tile at `row`, and starts its totals as `RowReader::start_totals` does.
  // Each token's sums are `ScaleSpans::stride` apart. Their padding cancels what a load finds past
  // the end of a row.
  template <bool OneToken>
  HFQ_INLINE void start(int64_t row, const float* sums, int64_t tokens,
                        Floats (*totals)[kTileRows]) {
    const int64_t groups = groups_, stride = table_stride_;
    const uint8_t *scales = scale_bytes_ + row * (groups + 2), *zeros = zero_bytes_ + row * groups;
    float *table = table_.data(), *offsets = table + kTileRows * stride;
    Floats shares[kTileRows] = {};
    for (int64_t i = 0; i < groups; i += kLanes) {
      prefetch(scales, kTileRows * i + kAhead), prefetch(zeros, kTileRows * i + kAhead);
      const Floats sum = load<Floats>(sums + i);
      HFQ_UNROLLED(r, kTileRows) {
        const Floats byte = to_floats(widen(load<Bytes>(scales + r * (groups + 2) + i)));
        const Floats offset = byte * to_floats(widen(load<Bytes>(zeros + r * groups + i)));
        store(table + r * stride + i, byte);
        if (!OneToken) store(offsets + kTileRows * i + r * kLanes, offset);
        shares[r] += offset * sum;
      }
    }
    // That pass has served the first token. The others use the offsets that it left.
    for (int64_t token = 0;;) {
      HFQ_UNROLLED(r, kTileRows) totals[token][r] = std::exchange(shares[r], Floats{});
      if (OneToken || ++token == tokens) return;
      for (int64_t i = 0; i < groups; i += kLanes) {
        const Floats sum = load<Floats>(sums + token * stride + i);
        HFQ_UNROLLED(r, kTileRows)
          shares[r] += load<Floats>(offsets + kTileRows * i + r * kLanes) * sum;
      }
    }
  }

 private:
  static constexpr int kAhead = 2048;  // bytes, which is more than a tile of long rows has

  const int64_t groups_, table_stride_;
  const float zero_step_;
  SafeRows scale_rows_, zero_rows_;
  const uint8_t *scale_bytes_ = nullptr, *zero_bytes_ = nullptr;
  std::vector<float> table_;  // the scales, then their products with the zeros
};

}  // namespace hfq
