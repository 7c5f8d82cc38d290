// Products of many float tokens, in float32 or on the processor's bfloat16 instructions.
#pragma once

#include "activations.h"
#include "decoder.h"
#include "operands.h"
#include "projection.h"
#include "wide.h"

namespace hfq {

// Writes chunks first .. end - 1 of a row as bfloat16, times a column scale that is in step order.
template <class C>
void decode_bfloat16(const RowReader& reader, int row, int64_t first, int64_t end,
                     const float* column_scale, uint32_t* to) {
  const bool may_overflow = reader.may_overflow();
  constexpr float largest = largest_of(kBfloat16);
  decode_chunks<C>(reader, row, first, end, [&](int64_t chunk, Floats* values) HFQ_LAMBDA {
    HFQ_UNROLLED(j, C::kSteps)
      values[j] *= load<Floats>(column_scale + chunk * C::kChunkCodes + j * kLanes);
    if (may_overflow)
      HFQ_UNROLLED(j, C::kSteps) values[j] = clamp(values[j], -largest, largest);
    HFQ_UNROLLED(j, C::kSteps / 2) store(to + j * kLanes, Bfloat16Operands::pack(values + 2 * j));
    to += C::kChunkCodes / 2;
  });
}

template <class Operands>
class WideFloatKernel {
 public:
  static constexpr int kLeastTokens = Operands::kLeastTokens;

  WideFloatKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        decoder_(*projection.weight.layout),
        reader_(projection.weight, decoder_.chunk_codes()),
        chunk_words_(decoder_.chunk_codes() / kPerWord),
        length_(reader_.spans.chunks * decoder_.chunk_codes()),
        row_(length_),
        column_scale_(length_),
        inputs_(length_ / kPerWord, longest_batch) {
    if constexpr (kIsBfloat16) {
      with_codec(*p_.weight.layout,
                 [&](auto codec) { decode_bfloat16_ = decode_bfloat16<decltype(codec)>; });
    }
  }

  void prepare(const Batch& batch) {
    // In bfloat16 the column scale multiplies the weights, because a scaled activation would have
    // to be rounded. Int8 activations are rounded anyway, to numbers that a bfloat16 holds.
    const bool is_int8 = p_.weight.layout->int8_activations;
    if (kIsBfloat16) read_column_scale(batch.expert, is_int8 ? nullptr : p_.weight.column_scale);
    inputs_.set(batch.count, [&](int64_t token, uint32_t* to) {
      p_.read_input(batch, token, row_.data(), length_, is_int8 || !kIsBfloat16);
      token_scales_[token] = is_int8 ? quantize_row(row_.data(), length_) : 1;
      to_step_order(row_.data(), length_, decoder_.steps);
      for (int64_t word = 0; word < length_ / kPerWord; word += kLanes)
        store(to + word, Operands::pack(reinterpret_cast<const Floats*>(&row_[word * kPerWord])));
    });
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    const PackedRows stack{p_.weight.codes, reader_.stride(), decoder_.bits * kPerWord};
    const int64_t share = ceil_div(batch.count, ceil_div(rows, kWideRows));
    int64_t fetched = 0;
    multiply_wide<Floats>(
        stack.from(start, 0), batch.count, rows, length_ / kPerWord, tile,
        [&](int64_t row, int64_t first, int64_t end, PanelRow* to) {
          decode(start + row, chunk_of(first), chunk_of(end), to);
        },
        [&](const Panel& panel, WideRow<Floats>* out) {
          // Each panel fetches a share of the output, which then arrives while it is multiplied.
          for (const int64_t end = std::min(fetched + share, batch.count); fetched < end; ++fetched)
            p_.fetch_output(batch, fetched, first_row, rows);
          add_panel<Operands>(panel, inputs_, batch.count, out);
        });
    for (int64_t token = 0; token < batch.count; ++token)
      p_.write_output(batch, token, first_row, rows, tile[token], token_scales_[token]);
  }

 protected:
  static constexpr int kPerWord = Operands::kPerWord;
  static constexpr bool kIsBfloat16 = kPerWord == 2;

  int64_t chunk_of(int64_t word) const { return word >> __builtin_ctz(chunk_words_); }

  // Fills column_scale_ in step order (see codec.h), with zeros past the last column.
  void read_column_scale(int64_t expert, const uint8_t* stored) {
    const int64_t columns = p_.weight.layout->columns;
    float* to = column_scale_.data();
    for (int64_t k = 0; k < columns; k += kLanes)
      store(to + k, stored ? read(stored, kFloat16, expert * columns + k, columns - k) : splat(1));
    std::fill(to + columns, to + length_, 0.f);
    to_step_order(to, length_, decoder_.steps);
  }

  // Writes chunks first .. end - 1 of kTileRows rows.
  template <int RowWords>
  __attribute__((noinline)) void decode(int64_t first_row, int64_t first, int64_t end,
                                        uint32_t (*to)[RowWords]) {
    reader_.seek_chunks(first_row, first, end);
    for (int row = 0; row < kTileRows; ++row) {
      if constexpr (kIsBfloat16)
        decode_bfloat16_(reader_, row, first, end, column_scale_.data(), to[row]);
      else
        decoder_.decode(reader_, row, first, end, reinterpret_cast<float*>(to[row]), kLanes);
    }
  }

  const Projection p_;
  const Decoder decoder_;
  decltype(&decode_bfloat16<Int8Codec>) decode_bfloat16_ = nullptr;
  RowReader reader_;
  const int chunk_words_;
  const int64_t length_;
  Buffer<float> row_, column_scale_;
  WideInputs inputs_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq
