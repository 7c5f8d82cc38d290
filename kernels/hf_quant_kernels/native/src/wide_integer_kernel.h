// Products of many int8 tokens with integer weights that have groups or zeros. Each group is summed
// in integers, then scaled.
#pragma once

#include "byte_decoder.h"
#include "integer_dots.h"
#include "projection.h"
#include "wide.h"

namespace hfq {

// Adds a panel's scaled products to `out`. `readers` hold the scales of the panel's two halves, and
// `span_sums` each span's sum of activations.
__attribute__((noinline)) inline void add_scaled_panel(const Panel& panel,
                                                       const RowReader (&readers)[2],
                                                       const WideInputs& inputs,
                                                       const WideInputs& span_sums, int64_t tokens,
                                                       WideRow<Floats>* out) {
  const int64_t span_words = readers[0].spans.size / 4;
  const int64_t first = panel.first, end = std::min(panel.end, readers[0].spans.count * span_words);
  const float *scales[kWideRows], *zeros[kWideRows];
  for (int r = 0; r < kWideRows; ++r) {
    scales[r] = readers[r / kTileRows].scales(r % kTileRows);
    zeros[r] = readers[r / kTileRows].zeros(r % kTileRows);
  }
  for_vector_runs(tokens, [&](int64_t vector, auto count) HFQ_LAMBDA {
    for (int64_t word = first, span = first / span_words; word < end; word = ++span * span_words) {
      Words sums[kWideRows][count.value] = {};
      add_products<ByteOperands>(panel, inputs, vector, word,
                                 std::min(end, (span + 1) * span_words), sums);
      Floats x_sums[count.value] = {};
      if (word == span * span_words) {  // a span that crosses panels counts its zero once
        HFQ_UNROLLED(v, count.value) x_sums[v] = (Floats)*span_sums.at(vector + v, span);
      }
      HFQ_UNROLLED(r, kWideRows) {
        const Floats scale = splat(scales[r][span]), zero = splat(zeros[r][span]);
        unroll<decltype(count)::value>([&](auto v) HFQ_LAMBDA {
          out[r][vector + v] += (to_floats(sums[r][v]) - zero * x_sums[v]) * scale;
        });
      }
    }
  });
}

class WideIntegerKernel {
 public:
  static constexpr int kLeastTokens = 24;

  WideIntegerKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        decoder_(*projection.weight.layout),
        // The instruction takes unsigned weights, so signed ones are shifted by 128.
        readers_{{projection.weight, decoder_.chunk_codes(), is_signed() * 128},
                 {projection.weight, decoder_.chunk_codes(), is_signed() * 128}},
        spans_(readers_[0].spans),
        length_(spans_.chunks * decoder_.chunk_codes()),
        row_(length_),
        sums_(longest_batch * spans_.stride),
        inputs_(length_ / 4, longest_batch),
        span_sums_(spans_.stride, longest_batch) {}

  void prepare(const Batch& batch) {
    inputs_.set(batch.count, [&](int64_t token, uint32_t* to) {
      p_.read_input(batch, token, row_.data(), length_);
      token_scales_[token] = quantize_row(row_.data(), length_);
      sum_spans(spans_, row_.data(), &sums_[token * spans_.stride]);
      decoder_.pack_activations(row_.data(), length_, to);
    });
    span_sums_.set(batch.count, [&](int64_t token, uint32_t* to) {
      std::memcpy(to, &sums_[token * spans_.stride], spans_.stride * sizeof(float));
    });
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    const int64_t chunk_words = decoder_.chunk_codes() / 4;
    const PackedRows stack{p_.weight.codes, readers_[0].stride(), decoder_.bits * 4};
    multiply_wide<Floats>(
        stack.from(start, 0), batch.count, rows, length_ / 4, tile,
        [&](int64_t row, int64_t first, int64_t end, PanelRow* to) {
          RowReader& reader = readers_[row % kWideRows / kTileRows];
          const int64_t first_chunk = first / chunk_words, end_chunk = end / chunk_words;
          reader.seek_chunks(start + row, first_chunk, end_chunk);
          decoder_.decode({reader.codes, reader.stride(), kTileRows, first_chunk, end_chunk, to[0],
                           std::extent_v<PanelRow>, is_signed() ? 0x80808080 : 0, 0});
        },
        [&](const Panel& panel, WideRow<Floats>* out) {
          add_scaled_panel(panel, readers_, inputs_, span_sums_, batch.count, out);
        });
    for (int64_t token = 0; token < batch.count; ++token)
      p_.write_output(batch, token, first_row, rows, tile[token], token_scales_[token]);
  }

 private:
  bool is_signed() const { return p_.weight.layout->twos_complement; }

  const Projection p_;
  const ByteDecoder decoder_;
  RowReader readers_[2];
  const ScaleSpans spans_;
  const int64_t length_;
  Buffer<float> row_, sums_;
  WideInputs inputs_, span_sums_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq
