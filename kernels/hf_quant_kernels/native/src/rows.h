// A few rows of a packed weight, made safe and cheap for a kernel to read.
#pragma once

#include <numeric>

#include "codec.h"
#include "work.h"

namespace hfq {

constexpr int kTileRows = 4;

// Rows of bytes whose every read stays in bounds. Near the end of the tensor they are copies.
class SafeRows {
 public:
  SafeRows(const uint8_t* data, int64_t rows, int64_t stride, int64_t row_bytes)
      : data_(data),
        size_((rows - 1) * stride + row_bytes),
        stride_(stride),
        row_bytes_(row_bytes) {}

  const uint8_t* data() const { return data_; }
  int64_t stride() const { return stride_; }

  // kTileRows rows from `first`, followed by kOverreadBytes. Rows past the last are zero.
  const uint8_t* tile(int64_t first) {
    const int64_t start = first * stride_,
                  reach = (kTileRows - 1) * stride_ + row_bytes_ + kOverreadBytes;
    if (start + reach <= size_) return data_ + start;
    copy_.assign(reach, 0);
    std::memcpy(copy_.data(), data_ + start, size_ - start);
    return copy_.data();
  }

 private:
  const uint8_t* data_;
  int64_t size_, stride_, row_bytes_;
  std::vector<uint8_t> copy_;
};

// Fetches the tile after next in address order. Hardware prefetchers lose track of several short
// rows that are read side by side.
template <int ChunkBytes>
HFQ_INLINE void prefetch_ahead(const uint8_t* tile, int64_t stride, int64_t chunk) {
  const int64_t ahead = kTileRows * (std::max<int64_t>(stride, 1024) + chunk * ChunkBytes);
  unroll<ceil_div(kTileRows * ChunkBytes, 64)>(
      [&](auto line) HFQ_LAMBDA { prefetch(tile, ahead + 64 * line); });
}

// How a row's scales line up with its chunks. They are held per slot: a group, or, where groups and
// chunks do not nest, a piece that lies within one of each.
struct Slots {
  int64_t chunks, size, count, per_group;
  int64_t span;       // chunks that share a slot
  int64_t per_chunk;  // slots in a chunk
  int64_t stride;     // `count`, with room for a vector's overread
  Ints of_lane;

  Slots(const Layout& layout, int chunk_codes) {
    const int64_t padded = layout.groups * layout.group_size;
    chunks = ceil_div(padded, chunk_codes);
    const int64_t group = layout.groups == 1 ? chunks * chunk_codes : layout.group_size;
    size = group % chunk_codes == 0 ? group : std::gcd<int64_t>(group, chunk_codes);
    per_group = group / size;
    count = layout.groups * per_group;
    span = std::max<int64_t>(size / chunk_codes, 1);
    per_chunk = std::max<int64_t>(chunk_codes / size, 1);
    stride = round_up(count, kLanes) + 2 * kLanes;
    of_lane = lane_numbers() * int32_t(per_chunk) / kLanes;
  }

  // Each lane's entry of a table, for the chunk whose first slot is at `entries`.
  template <bool OnePerChunk>
  HFQ_INLINE Floats spread(const float* entries) const {
    if constexpr (OnePerChunk) return splat(*entries);
    return permute(load<Floats>(entries), of_lane);
  }

  // Calls f(chunk, its first slot, whether that is its only one) for chunks first .. end - 1.
  template <class F>
  HFQ_INLINE void for_chunks(int64_t first, int64_t end, F&& f) const {
    if (per_chunk > 1) {
      for (int64_t chunk = first; chunk < end; ++chunk)
        f(chunk, chunk * per_chunk, std::false_type{});
      return;
    }
    int64_t slot = first ? first / span : 0, left = span - (first - slot * span);
    for (int64_t chunk = first; chunk < end; ++chunk) {
      f(chunk, slot, std::true_type{});
      if (--left == 0) ++slot, left = span;
    }
  }
};

// Reads kTileRows rows at a time: their codes, and their scales and zeros as floats per slot.
class RowReader {
 public:
  const Slots slots;
  const uint8_t* codes = nullptr;

  // `extra_zero` is what the kernel's view of a code exceeds the code by.
  RowReader(const Weight& weight, int chunk_codes, int extra_zero = 0)
      : slots(*weight.layout, chunk_codes),
        weight_(weight),
        layout_(*weight.layout),
        constant_zero_(float(layout_.code_offset + extra_zero)),
        rows_(weight.codes, layout_.experts * layout_.rows, 4 * layout_.words, 4 * layout_.words),
        scales_(kTileRows * slots.stride),
        zeros_(kTileRows * slots.stride, constant_zero_) {}

  int64_t stride() const { return rows_.stride(); }

  // Lanes past a row's end hold the next row's numbers, and only ever meet activations of zero.
  const float* scales(int row) const { return &scales_[row * slots.count]; }
  const float* zeros(int row) const { return &zeros_[row * slots.count]; }

  // Moves to `count` rows from `first`, which counts through the whole stack.
  void seek(int64_t first, int64_t count = kTileRows) {
    codes = rows_.tile(first);
    count = std::min(count, stack_rows() - first);
    read_groups(first, 0, count * layout_.groups);
    if (slots.per_group == 1) return;
    for (int64_t slot = count * slots.count - 1; slot > 0; --slot) {
      scales_[slot] = scales_[slot / slots.per_group];
      zeros_[slot] = zeros_[slot / slots.per_group];
    }
  }

  // The same, for a kernel that will read these chunks alone.
  void seek_chunks(int64_t first, int64_t first_chunk, int64_t end_chunk) {
    if (slots.per_group > 1 || end_chunk - first_chunk == slots.chunks) return seek(first);
    codes = rows_.tile(first);
    const int64_t begin = first_chunk * slots.per_chunk / slots.span;
    const int64_t end = std::min(ceil_div(end_chunk * slots.per_chunk, slots.span), slots.count);
    for (int64_t row = 0; row < kTileRows && first + row < stack_rows(); ++row)
      read_groups(first, row * slots.count + begin, row * slots.count + end);
  }

  // Starts the totals of some rows at what their zeros contribute, given each slot's sum of
  // activations. The kernels can then multiply the codes as they are.
  template <int Rows>
  HFQ_INLINE void start_totals(int first_row, const float* sums, Floats (&totals)[Rows]) const {
    unroll<Rows>([&](auto r) HFQ_LAMBDA { totals[r] = Floats{}; });
    if (!weight_.zeros && constant_zero_ == 0) return;
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const Floats sum = load<Floats>(sums + i);
      unroll<Rows>([&](auto r) HFQ_LAMBDA {
        totals[r] -=
            load<Floats>(scales(first_row + r) + i) * load<Floats>(zeros(first_row + r) + i) * sum;
      });
    }
  }

 private:
  int64_t stack_rows() const { return layout_.experts * layout_.rows; }

  // Fills the tables' entries begin .. end - 1, which count from the first group of row `first`.
  HFQ_INLINE void read_groups(int64_t first, int64_t begin, int64_t end) {
    const int64_t start = first * layout_.groups + begin, count = end - begin;
    switch (layout_.scale_type) {
      case kFloat16:
        read_table<kFloat16>(weight_.scales, start, count, 0, &scales_[begin]);
        break;
      case kBfloat16:
        read_table<kBfloat16>(weight_.scales, start, count, 0, &scales_[begin]);
        break;
      case kE8m0:
        read_table<kE8m0>(weight_.scales, start, count, 0, &scales_[begin]);
        break;
      default:
        read_table<kFloat32>(weight_.scales, start, count, 0, &scales_[begin]);
    }
    if (weight_.zeros)
      read_table<kFloat16>(weight_.zeros, start, count, constant_zero_, &zeros_[begin]);
  }

  template <Type Stored>
  HFQ_INLINE void read_table(const uint8_t* data, int64_t start, int64_t count, float add,
                             float* table) const {
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      prefetch(data, (start + i) * size_of(Stored) + 1024);
      store(table + i, read(data, Stored, start + i, kLanes) + add);
    }
    if (i < count) {  // a whole vector is quicker to read than a part, where the tensor has one
      const int64_t left = stack_rows() * layout_.groups - start - i;
      store(table + i, read(data, Stored, start + i, left) + add);
    }
  }

  const Weight weight_;
  const Layout layout_;
  const float constant_zero_;
  SafeRows rows_;
  std::vector<float> scales_, zeros_;
};

// Calls f(chunk, values) with the weights of chunks first .. end - 1 of one row, in step order and
// without the column scale.
template <class C, class F>
HFQ_INLINE void decode_chunks(const RowReader& reader, int row, int64_t first, int64_t end, F&& f) {
  const Slots slots = reader.slots;
  const uint8_t* codes = reader.codes + row * reader.stride();
  const float *scales = reader.scales(row), *zeros = reader.zeros(row);
  slots.for_chunks(first, end, [&](int64_t chunk, int64_t slot, auto one) HFQ_LAMBDA {
    const C words = C::at(codes, chunk);
    const Floats scale = slots.spread<one.value>(scales + slot),
                 zero = slots.spread<one.value>(zeros + slot);
    Floats values[C::kSteps];
    unroll<C::kSteps>([&](auto j) HFQ_LAMBDA {
      values[j] = (words.template values<j.value>() * C::unit(j) - zero) * scale;
    });
    f(chunk, values);
  });
}

}  // namespace hfq
