// Reading the blocks of a quantized cache. ../../formats/cache_codes.py defines their layout.
#pragma once

#include <array>

#include "steps.h"

namespace hfq {

constexpr int64_t kCodeBlock = 64;  // positions

// A block's keys, with a row for each channel, or its values, with a row for each position.
// Entry [r, c] is code[r, c] * scales[r] + zeros[r]. A word holds one column of consecutive rows.
struct CodeMatrix {
  Values scales, zeros;
  const uint32_t* words;
  int64_t rows, columns;

  CodeMatrix(const void* start, Type type, int64_t rows, int64_t columns)
      : scales{const_cast<void*>(start), type},
        zeros(from(scales, rows)),
        words(static_cast<const uint32_t*>(from(zeros, rows).data)),
        rows(rows),
        columns(columns) {}
};

struct CodeBlock {
  CodeMatrix keys, values;

  CodeBlock(const Attention& a, int64_t batch, int64_t head, int64_t block)
      : keys(start(a.cache.coded, batch, head, block), Type(a.cache.keys.type), a.heads.size,
             kCodeBlock),
        values(keys.words + a.heads.size * kCodeBlock * a.cache.coded.bits / 32,
               Type(a.cache.keys.type), kCodeBlock, a.value_size) {}

 private:
  static const uint32_t* start(const CodedSpan& span, int64_t batch, int64_t head, int64_t block) {
    return span.blocks + batch * span.batch_stride + head * span.head_stride +
           block * span.block_stride;
  }
};

// Gives the cache's keys and values one position at a time, for the kernel of many queries.
// Positions that are held as codes come from one block that has been decoded to float32.
class CacheReader {
 public:
  // With `rounds`, decoded numbers are rounded to bfloat16, as the others then are.
  CacheReader(const Attention& a, bool rounds)
      : a_(a),
        rounds_(rounds),
        coded_(coded_length(a.cache)),
        stride_(round_up(std::max(a.heads.size, a.value_size), kLanes)),
        decoded_(coded_ ? 3 * kCodeBlock * stride_ : 0) {}

  // Each result is valid until the next call.
  Values key(int64_t batch, int64_t head, int64_t position) {
    if (position >= coded_) return at(a_.cache.keys, batch, head, position - coded_);
    return decoded(kKeys, batch, head, position);
  }

  Values value(int64_t batch, int64_t head, int64_t position) {
    if (position >= coded_) return at(a_.cache.values, batch, head, position - coded_);
    return decoded(kValues, batch, head, position);
  }

 private:
  enum Part { kKeys, kValues, kScratch };

  float* room(Part part) const { return &decoded_[part * kCodeBlock * stride_]; }

  Values decoded(Part part, int64_t batch, int64_t head, int64_t position) {
    position += a_.cache.coded.first;
    const std::array<int64_t, 3> wanted{batch, head, position / kCodeBlock};
    if (std::exchange(held_[part], wanted) != wanted)
      decode(part, CodeBlock(a_, batch, head, position / kCodeBlock));
    return floats(room(part) + position % kCodeBlock * stride_);
  }

  __attribute__((noinline)) void decode(Part part, const CodeBlock& block) const {
    if (part == kValues) return decode(block.values, room(kValues), stride_);
    float* by_channel = room(kScratch);
    decode(block.keys, by_channel, kCodeBlock);
    std::fill(by_channel + a_.heads.size * kCodeBlock, by_channel + stride_ * kCodeBlock, 0.f);
    for (int64_t channel = 0; channel < a_.heads.size; channel += kLanes) {
      for (int64_t key = 0; key < kCodeBlock; key += kLanes)
        transpose_words(by_channel + channel * kCodeBlock + key, kCodeBlock,
                        room(kKeys) + key * stride_ + channel, stride_);
    }
  }

  __attribute__((noinline)) void decode(const CodeMatrix& m, float* out, int64_t stride) const {
    const int bits = int(a_.cache.coded.bits);
    const uint32_t mask = (1u << bits) - 1;
    for (int64_t row = 0; row < m.rows; ++row) {
      const float scale = read_one(m.scales.data, Type(m.scales.type), row);
      const float zero = read_one(m.zeros.data, Type(m.zeros.type), row);
      const uint32_t* words = m.words + row * bits / 32 * m.columns;
      const int shift = int(row * bits % 32);
      for (int64_t i = 0; i < m.columns; i += kLanes) {
        const Words codes = load_some<Words>(words + i, m.columns - i) >> shift & mask;
        const Floats x = to_floats(codes) * scale + zero;
        store(out + row * stride + i, rounds_ ? (Floats)(widen(to_bfloat16(x)) << 16) : x);
      }
    }
  }

  const Attention& a_;
  const bool rounds_;
  const int64_t coded_, stride_;
  Buffer<float> decoded_;
  std::array<int64_t, 3> held_[2] = {{-1}, {-1}};
};

}  // namespace hfq
