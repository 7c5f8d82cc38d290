// A few rows of a packed weight, made safe and cheap for a kernel to read.
#pragma once

#include <cmath>
#include <numeric>

#include "byte_scales.h"
#include "codec.h"
#include "work.h"

namespace hfq {

constexpr int kTileRows = 4;

// Hands out tiles of rows that a kernel may read past the end of. Near the end of the tensor, where
// that would leave its memory, the tile is a padded copy.
class SafeRows {
 public:
  SafeRows(const uint8_t* data, int64_t rows, int64_t stride, int64_t row_bytes)
      : data_(data),
        size_((rows - 1) * stride + row_bytes),
        stride_(stride),
        row_bytes_(row_bytes) {}

  const uint8_t* data() const { return data_; }
  int64_t stride() const { return stride_; }

  // Returns `count` rows from `first`, followed by kOverreadBytes of readable memory. Rows past
  // the tensor's last are zero.
  const uint8_t* tile(int64_t first, int64_t count = kTileRows) {
    const int64_t start = first * stride_,
                  reach = (count - 1) * stride_ + row_bytes_ + kOverreadBytes;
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

// Fetches a later tile, at least 8 KiB on, in address order. Hardware prefetchers lose track of
// several short rows that are read side by side.
template <int ChunkBytes>
HFQ_INLINE void prefetch_ahead(const uint8_t* tile, int64_t stride, int64_t chunk) {
  const int64_t ahead = kTileRows * (std::max<int64_t>(stride, 2048) + chunk * ChunkBytes);
  constexpr int kLines = ceil_div(kTileRows * ChunkBytes, 64);
  // Zen 5 and the Xeons with AMX stream up to a tenth faster through the first-level cache.
  constexpr int kLevel = kLanes == 16 ? 1 : 2;
  HFQ_UNROLLED(line, kLines) prefetch<kLevel>(tile, ahead + 64 * line);
}

// How a row's scales line up with its chunks (see codec.h). Kernels hold one scale for each *span*
// of columns. A span is normally a group. Where groups and chunks do not nest, as with groups of 96
// and chunks of 64, it is a smaller piece that lies within one group and one chunk.
struct ScaleSpans {
  int64_t chunks;           // in a row
  int64_t size;             // columns in a span
  int64_t count;            // spans in a row
  int64_t per_group;        // spans in a group
  int64_t chunks_per_span;  // chunks that share a span
  int64_t per_chunk;        // spans in a chunk
  int64_t stride;           // `count`, with room for a vector's overread
  Ints of_lane;             // which of a chunk's spans each lane lies in

  ScaleSpans(const Layout& layout, int chunk_codes) {
    const int64_t padded = layout.groups * layout.group_size;
    chunks = ceil_div(padded, chunk_codes);
    const int64_t group = layout.groups == 1 ? chunks * chunk_codes : layout.group_size;
    size = group % chunk_codes == 0 ? group : std::gcd<int64_t>(group, chunk_codes);
    per_group = group / size;
    count = layout.groups * per_group;
    chunks_per_span = std::max<int64_t>(size / chunk_codes, 1);
    per_chunk = std::max<int64_t>(chunk_codes / size, 1);
    stride = round_up(count, kLanes) + 2 * kLanes;
    of_lane = lane_numbers() * int32_t(per_chunk) / kLanes;
  }

  // Gives each lane its span's entry of a table. `entries` points at the chunk's first span.
  template <class C>
  HFQ_INLINE Floats spread(const float* entries) const {
#if defined(HFQ_AVX2)
    // A span has at least 16 columns, so four entries are enough here. AMD's processors permute
    // within each half of a vector several times faster than across both.
    if constexpr (C::kChunkCodes <= 64)
      return _mm256_permutevar_ps(_mm256_broadcast_ps((const __m128*)entries), (__m256i)of_lane);
#endif
    if (kLanes == 4 && per_chunk == 1) return splat(*entries);  // SSE2 permutes slowly
    return permute(load<Floats>(entries), of_lane);
  }
};

// Reads a few rows at a time: their codes, and their scales and zeros as floats per span.
class RowReader {
 public:
  const ScaleSpans spans;
  const uint8_t* codes = nullptr;

  // A kernel that sees each code shifted by a constant passes that as `extra_zero`. It is added to
  // the zero points, which cancels the shift. Where rows are short, a kernel saves time by seeking
  // several tiles at once, and asks for room for up to `rows`. It gets at least `least_rows`.
  RowReader(const Weight& weight, int chunk_codes, int extra_zero = 0, int64_t rows = kTileRows,
            int64_t least_rows = kTileRows)
      : spans(*weight.layout, chunk_codes),
        weight_(weight),
        layout_(*weight.layout),
        constant_zero_(float(layout_.code_offset + extra_zero)),
        rows_(weight.codes, layout_.experts * layout_.rows, 4 * layout_.words, 4 * layout_.words),
        most_rows_(std::clamp<int64_t>(kTableEntries / spans.count / kTileRows * kTileRows,
                                       least_rows, rows)),
        scales_(most_rows_ * spans.count + spans.stride),
        zeros_(scales_.size(), constant_zero_),
        span_of_chunk_(spans.chunks) {
    for (int64_t chunk = 0, span = 0; chunk < spans.chunks; span += spans.per_chunk) {
      for (int64_t i = 0; i < spans.chunks_per_span; ++i) span_of_chunk_[chunk++] = span;
    }
  }

  int64_t most_rows() const { return most_rows_; }  // the most that one `seek` may load
  int64_t stride() const { return rows_.stride(); }
  const int64_t* span_of_chunk() const { return span_of_chunk_.data(); }  // each chunk's first span
  int64_t stack_rows() const { return layout_.experts * layout_.rows; }

  bool has_zeros() const { return weight_.zeros || constant_zero_ != 0; }

  // Whether a weight of the rows read so far, times a column scale, might overflow a bfloat16.
  bool may_overflow() const {
    if (layout_.scale_type == kCompact || layout_.scale_type == kE4m3)
      return largest_row_scale_ > 0x1p90f;
    return layout_.scale_type != kFloat16;
  }

  // A load past a row's end gets the next row's numbers. Those lanes are multiplied by the
  // zeros that pad the activations, so only a scale that is not finite changes the result.
  const float* scales(int row) const { return &scales_[row * spans.count]; }
  const float* zeros(int row) const { return &zeros_[row * spans.count]; }

  // Loads `count` rows from row `first`. Rows are numbered through the whole stack of experts.
  void seek(int64_t first, int64_t count = kTileRows) {
    codes = rows_.tile(first, round_up(count, kTileRows));
    count = std::min(count, stack_rows() - first);
    read_groups(first, 0, count * layout_.groups);
    if (spans.per_group == 1) return;
    for (int64_t span = count * spans.count - 1; span > 0; --span) {
      scales_[span] = scales_[span / spans.per_group];
      zeros_[span] = zeros_[span / spans.per_group];
    }
  }

  // Like `seek`, for a kernel that reads the scales and zeros itself.
  void seek_codes(int64_t first, int64_t count) { codes = rows_.tile(first, count); }

  // Like `seek`, but may load only the scales and zeros of chunks first_chunk .. end_chunk - 1.
  void seek_chunks(int64_t first, int64_t first_chunk, int64_t end_chunk) {
    if (spans.per_group > 1 || end_chunk - first_chunk == spans.chunks) return seek(first);
    codes = rows_.tile(first);
    const int64_t begin = first_chunk * spans.per_chunk / spans.chunks_per_span;
    const int64_t end =
        std::min(ceil_div(end_chunk * spans.per_chunk, spans.chunks_per_span), spans.count);
    for (int64_t row = 0; row < kTileRows && first + row < stack_rows(); ++row)
      read_groups(first, row * spans.count + begin, row * spans.count + end);
  }

  // Starts the totals of a tile at what their zeros contribute, given each span's sum of
  // activations. The kernels can then multiply the codes as they are.
  HFQ_INLINE void start_totals(int first_row, const float* sums, Floats* totals) const {
    Floats shares[kTileRows] = {};
    for (int64_t i = 0; has_zeros() && i < spans.count; i += kLanes) {
      const Floats sum = load<Floats>(sums + i);
      HFQ_UNROLLED(r, kTileRows) {
        shares[r] -=
            load<Floats>(scales(first_row + r) + i) * load<Floats>(zeros(first_row + r) + i) * sum;
      }
    }
    HFQ_UNROLLED(r, kTileRows) totals[r] = shares[r];
  }

 private:
  static constexpr int64_t kTableEntries = 256;  // few enough to stay in the first-level cache

  // Fills the tables' entries begin .. end - 1, which count from the first group of row `first`.
  HFQ_INLINE void read_groups(int64_t first, int64_t begin, int64_t end) {
    const int64_t start = first * layout_.groups + begin, count = end - begin;
    if (layout_.scale_type == kCompact) return read_compact_groups(first, begin, end);
    if (layout_.scale_type == kE4m3) return read_byte_scales<kE4m3>(first, begin, end);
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

  void read_compact_groups(int64_t first, int64_t begin, int64_t end) {
    const int64_t groups = layout_.groups;
    read_byte_scales<kCompact>(first, begin, end);
    read_bytes<kCompact>(weight_.zeros + first * groups + begin,
                         weight_.zeros + stack_rows() * groups, end - begin,
                         float(1 << layout_.bits) / 256, constant_zero_, &zeros_[begin]);
  }

  template <Type Stored>
  void read_byte_scales(int64_t first, int64_t begin, int64_t end) {
    const int64_t groups = layout_.groups, row_bytes = groups + ByteScales<Stored>::kTailBytes;
    const int64_t first_row = begin < groups ? 0 : begin / groups;
    const uint8_t *bytes = weight_.scales + (first + first_row) * row_bytes,
                  *scales_end = weight_.scales + stack_rows() * row_bytes;
    for (int64_t row_begin = first_row * groups; row_begin < end;
         row_begin += groups, bytes += row_bytes) {
      const float row_scale = ByteScales<Stored>::factor(bytes + groups);
      largest_row_scale_ = std::max(largest_row_scale_, std::fabs(row_scale));
      const int64_t from = std::max(begin, row_begin), to = std::min(end, row_begin + groups);
      // Adding -0 changes no number, where adding 0 would lose the sign of a zero.
      read_bytes<Stored>(bytes + (from - row_begin), scales_end, to - from, row_scale, -0.f,
                         &scales_[from]);
    }
  }

  // Writes `count` entries, and whatever follows them up to the end of a vector.
  template <Type Stored>
  HFQ_INLINE static void read_bytes(const uint8_t* bytes, const uint8_t* tensor_end, int64_t count,
                                    float times, float add, float* table) {
    for (int64_t i = 0; i < count; i += kLanes) {
      prefetch(bytes, i + 2048);
      const Bytes some = load_some<Bytes>(bytes + i, tensor_end - bytes - i);
      store(table + i, ByteScales<Stored>::values(some) * times + add);
    }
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
  const int64_t most_rows_;
  std::vector<float> scales_, zeros_;
  Buffer<int64_t> span_of_chunk_;
  float largest_row_scale_ = 0;
};

// Calls f(chunk, values) with the weights of chunks first .. end - 1 of one row, in step order and
// without the column scale.
template <class C, class F>
HFQ_INLINE void decode_chunks(const RowReader& reader, int row, int64_t first, int64_t end, F&& f) {
  const ScaleSpans spans = reader.spans;
  const uint8_t* codes = reader.codes + row * reader.stride();
  const float *scales = reader.scales(row), *zeros = reader.zeros(row);
  const int64_t* span_of_chunk = reader.span_of_chunk();
  for (int64_t chunk = first; chunk < end; ++chunk) {
    const C words = C::at(codes, chunk);
    const Floats scale = spans.spread<C>(scales + span_of_chunk[chunk]),
                 zero = spans.spread<C>(zeros + span_of_chunk[chunk]);
    Floats values[C::kSteps];
    unroll<C::kSteps>([&](auto j) HFQ_LAMBDA {
      values[j] = (words.template values<j.value>() * C::unit(j) - zero) * scale;
    });
    f(chunk, values);
  }
}

}  // namespace hfq
