// Products of many float tokens, in float32 or on the processor's bfloat16 instructions.
#pragma once

#include "operands.h"
#include "projection.h"
#include "wide.h"

namespace hfq {

template <class C, class Operands>
class WideFloatKernel {
 public:
  static constexpr int kLeastTokens = Operands::kLeastTokens;

  WideFloatKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        reader_(projection.weight, C::kChunkCodes),
        length_(reader_.spans.chunks * C::kChunkCodes),
        row_(length_),
        column_scale_(length_ / kLanes),
        inputs_(length_ / kPerWord, longest_batch) {}

  void prepare(const Batch& batch) {
    if (kScalesWeights) read_column_scale(batch.expert);
    inputs_.set(batch.count, [&](int64_t token, uint32_t* to) {
      p_.read_input(batch, token, row_.data(), length_, !kScalesWeights);
      for (int64_t chunk = 0; chunk < reader_.spans.chunks; ++chunk) {
        Floats steps[C::kSteps];
        load_steps(&row_[chunk * C::kChunkCodes], steps);
        store_chunk(steps, to + chunk * kChunkWords);
      }
    });
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    const PackedRows stack{p_.weight.codes, reader_.stride(), C::kBits * kPerWord};
    multiply_wide<Floats>(
        stack.from(start, 0), batch.count, rows, length_ / kPerWord, tile,
        [&](int64_t row, int64_t first, int64_t end, PanelRow* to) {
          decode(start + row, first / kChunkWords, end / kChunkWords, to);
        },
        [&](const Panel& panel, WideRow<Floats>* out) {
          add_panel<Operands>(panel, inputs_, batch.count, out);
        });
    for (int64_t token = 0; token < batch.count; ++token)
      p_.write_output(batch, token, first_row, rows, tile[token]);
  }

 protected:
  static constexpr int kPerWord = Operands::kPerWord, kChunkWords = C::kChunkCodes / kPerWord;
  // In bfloat16 the column scale multiplies the weights, because a scaled activation would have to
  // be rounded.
  static constexpr bool kScalesWeights = kPerWord == 2;

  HFQ_INLINE static void store_chunk(const Floats* steps, uint32_t* to) {
    unroll<C::kSteps / kPerWord>(
        [&](auto j) HFQ_LAMBDA { store(to + j * kLanes, Operands::pack(steps + j * kPerWord)); });
  }

  // Fills column_scale_ in step order (see codec.h), with zeros past the last column.
  void read_column_scale(int64_t expert) {
    const int64_t columns = p_.weight.layout->columns;
    const uint8_t* stored = p_.weight.column_scale;
    for (int64_t k = 0; k < columns; k += kLanes)
      store(&row_[k],
            stored ? read(stored, kFloat16, expert * columns + k, columns - k) : splat(1));
    std::fill(&row_[columns], &row_[length_], 0.f);
    for (int64_t chunk = 0; chunk < reader_.spans.chunks; ++chunk) {
      Floats steps[C::kSteps];
      load_steps(&row_[chunk * C::kChunkCodes], steps);
      std::copy_n(steps, C::kSteps, &column_scale_[chunk * C::kSteps]);
    }
  }

  // Writes chunks first .. end - 1 of kTileRows rows.
  template <int RowWords>
  __attribute__((noinline)) void decode(int64_t first_row, int64_t first, int64_t end,
                                        uint32_t (*to)[RowWords]) {
    reader_.seek_chunks(first_row, first, end);
    const Floats* column_scale = column_scale_.data();
    const bool may_overflow = reader_.may_overflow();
    constexpr float largest = largest_of(kBfloat16);
    for (int row = 0; row < kTileRows; ++row) {
      decode_chunks<C>(reader_, row, first, end, [&](int64_t chunk, auto& values) HFQ_LAMBDA {
        if constexpr (kScalesWeights) {
          unroll<C::kSteps>([&](auto j)
                                HFQ_LAMBDA { values[j] *= column_scale[chunk * C::kSteps + j]; });
          if (may_overflow) {
            unroll<C::kSteps>([&](auto j)
                                  HFQ_LAMBDA { values[j] = clamp(values[j], -largest, largest); });
          }
        }
        store_chunk(values, to[row] + (chunk - first) * kChunkWords);
      });
    }
  }

  const Projection p_;
  RowReader reader_;
  const int64_t length_;
  Buffer<float> row_;
  Buffer<Floats> column_scale_;
  WideInputs inputs_;
};

}  // namespace hfq
