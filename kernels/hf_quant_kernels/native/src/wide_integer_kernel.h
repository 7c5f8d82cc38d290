// Products of many int8 tokens with integer weights that have groups or zeros. Each group is summed
// in integers, then scaled.
#pragma once

#include "dot.h"
#include "projection.h"
#include "wide.h"

namespace hfq {

// Adds a panel's scaled products to `out`. `readers`
// hold the scales of the panel's two halves, and `slot_sums` each slot's sum of activations.
__attribute__((noinline)) inline void add_scaled_panel(const Panel& panel,
                                                       const RowReader (&readers)[2],
                                                       const WideInputs& inputs,
                                                       const WideInputs& slot_sums, int64_t tokens,
                                                       WideRow<Floats>* out) {
  const int64_t slot_words = readers[0].slots.size / 4;
  const int64_t first = panel.first, end = std::min(panel.end, readers[0].slots.count * slot_words);
  const float *scales[kWideRows], *zeros[kWideRows];
  for (int r = 0; r < kWideRows; ++r) {
    scales[r] = readers[r / kTileRows].scales(r % kTileRows);
    zeros[r] = readers[r / kTileRows].zeros(r % kTileRows);
  }
  for_vector_runs(tokens, [&](int64_t vector, auto count) HFQ_LAMBDA {
    for (int64_t word = first, slot = first / slot_words; word < end; word = ++slot * slot_words) {
      Words sums[kWideRows][count.value] = {};
      add_products<ByteOperands>(panel, inputs, vector, word,
                                 std::min(end, (slot + 1) * slot_words), sums);
      Floats x_sums[count.value] = {};
      if (word == slot * slot_words) {  // a slot that spans panels counts its zero once
        unroll<count.value>(
            [&](auto v) HFQ_LAMBDA { x_sums[v] = (Floats)*slot_sums.at(vector + v, slot); });
      }
      unroll<kWideRows>([&](auto r) HFQ_LAMBDA {
        const Floats scale = splat(scales[r][slot]), zero = splat(zeros[r][slot]);
        unroll<decltype(count)::value>([&](auto v) HFQ_LAMBDA {
          out[r][vector + v] += (to_floats(sums[r][v]) - zero * x_sums[v]) * scale;
        });
      });
    }
  });
}

template <class C>
class WideIntegerKernel {
 public:
  static constexpr int kLeastTokens = 24;

  WideIntegerKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        readers_{{projection.weight, C::kChunkCodes, Dot::kExcess},
                 {projection.weight, C::kChunkCodes, Dot::kExcess}},
        slots_(readers_[0].slots),
        length_(slots_.chunks * C::kChunkCodes),
        row_(length_),
        sums_(longest_batch * slots_.stride),
        inputs_(length_ / 4, longest_batch),
        slot_sums_(slots_.stride, longest_batch) {}

  void prepare(const Batch& batch) {
    inputs_.set(batch.count, [&](int64_t token, uint32_t* to) {
      p_.read_input(batch, token, row_.data(), length_);
      token_scales_[token] = quantize_row(row_.data(), length_);
      sum_slots(slots_, row_.data(), &sums_[token * slots_.stride]);
      Dot::arrange(row_.data(), length_, reinterpret_cast<typename Dot::Input*>(to));
      for (int64_t word = 0; word < length_ / 4; word += kChunkWords)
        store_chunk(load<Dot>(to + word), to + word);
    });
    slot_sums_.set(batch.count, [&](int64_t token, uint32_t* to) {
      std::memcpy(to, &sums_[token * slots_.stride], slots_.stride * sizeof(float));
    });
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    const PackedRows stack{p_.weight.codes, readers_[0].stride(), C::kBits * 4};
    multiply_wide<Floats>(
        stack.from(start, 0), batch.count, rows, length_ / 4, tile,
        [&](int64_t row, int64_t first, int64_t end, PanelRow* to) {
          RowReader& reader = readers_[row % kWideRows / kTileRows];
          reader.seek_chunks(start + row, first / kChunkWords, end / kChunkWords);
          unpack(reader, first / kChunkWords, end / kChunkWords, to);
        },
        [&](const Panel& panel, WideRow<Floats>* out) {
          add_scaled_panel(panel, readers_, inputs_, slot_sums_, batch.count, out);
        });
    for (int64_t token = 0; token < batch.count; ++token) {
      for (float& result : tile[token]) result *= token_scales_[token];
      p_.write_output(batch, token, first_row, rows, tile[token]);
    }
  }

 private:
  using Dot = IntegerDot<C>;
  static constexpr int kChunkWords = C::kChunkCodes / 4;

  // Lane by lane, so that each group's words are consecutive.
  HFQ_INLINE static void store_chunk(Dot chunk, uint32_t* to) {
    interleave(chunk.parts);
    unroll<Dot::kParts>([&](auto p) HFQ_LAMBDA { store(to + p * kLanes, chunk.parts[p]); });
  }

  static void unpack(const RowReader& reader, int64_t first, int64_t end, PanelRow* to) {
    const int64_t stride = reader.stride();
    for (int row = 0; row < kTileRows; ++row) {
      const uint8_t* codes = reader.codes + row * stride;
      for (int64_t chunk = first; chunk < end; ++chunk) {
        store_chunk(Dot::at(codes, chunk), to[row] + (chunk - first) * kChunkWords);
      }
    }
  }

  const Projection p_;
  RowReader readers_[2];
  const Slots slots_;
  const int64_t length_;
  Buffer<float> row_, sums_;
  WideInputs inputs_, slot_sums_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq
