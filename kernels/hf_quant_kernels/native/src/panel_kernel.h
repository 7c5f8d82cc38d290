// Products of more than a few float tokens. A few rows are decoded once into a *panel*, which stays
// in the first-level cache while every token is multiplied by it.
#pragma once

#include "activations.h"
#include "decoder.h"
#include "projection.h"

namespace hfq {

constexpr int kPanelColumns = 1024;
// The sums of this many tokens with kTileRows rows, and their operands, just fill the registers.
constexpr int kPanelTokens = kRegisters == 32 ? 6 : 3;

// Adds to `out` the dot products of Tokens rows of `x` with the panel's kTileRows rows. Both
// operands hold one vector of each row in turn.
template <int Tokens>
inline void multiply_panel(const float* panel, const float* x, int64_t vectors,
                           float (*out)[kTaskRows]) {
  Floats sums[Tokens][kTileRows] = {};
  for (int64_t i = 0; i < vectors; ++i, panel += kTileRows * kLanes, x += Tokens * kLanes) {
    Floats inputs[Tokens];
    HFQ_UNROLLED(t, Tokens) inputs[t] = in_register(load<Floats>(x + t * kLanes));
    HFQ_UNROLLED(r, kTileRows) {
      const Floats weights = in_register(load<Floats>(panel + r * kLanes));
      HFQ_UNROLLED(t, Tokens) sums[t][r] += weights * inputs[t];
    }
  }
  using Four = float __attribute__((vector_size(16)));
  HFQ_UNROLLED(t, Tokens) {
    const Floats total = sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    store(out[t], load<Four>(out[t]) + load<Four>(&total));
  }
}

class PanelKernel {
 public:
  static constexpr int kLeastTokens = 8;  // with fewer, DirectKernel is quicker

  PanelKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        decoder_(*projection.weight.layout),
        reader_(projection.weight, decoder_.chunk_codes()),
        length_(reader_.spans.chunks * decoder_.chunk_codes()),
        row_(length_),
        inputs_(longest_batch * length_) {}

  void prepare(const Batch& batch) {
    for (int64_t token = 0; token < batch.count; ++token) {
      p_.read_input(batch, token, row_.data(), length_);
      to_step_order(row_.data(), length_, decoder_.steps);
      const int64_t first = token / kPanelTokens * kPanelTokens;
      const int64_t together = std::min<int64_t>(kPanelTokens, batch.count - first);
      float* to = &inputs_[first * length_ + (token - first) * kLanes];
      for (int64_t k = 0; k < length_; k += kLanes)
        store(to + k * together, load<Floats>(&row_[k]));
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    alignas(64) float panel[kTileRows * kPanelColumns];
    std::memset(tile, 0, batch.count * sizeof tile[0]);
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    const int64_t chunks = reader_.spans.chunks, chunk_codes = decoder_.chunk_codes();
    const int64_t step = ceil_div(chunks, ceil_div(chunks, kPanelColumns / chunk_codes));
    for (int64_t first = 0; first < chunks; first += step) {
      const int64_t end = std::min(first + step, chunks), vectors = (end - first) * decoder_.steps;
      for (int64_t row = 0; row < rows; row += kTileRows) {
        decode_panel(start + row, first, end, panel);
        for (int64_t token = 0; token < batch.count; token += kPanelTokens) {
          with_count<kPanelTokens>(batch.count - token, [&](auto count) HFQ_LAMBDA {
            const float* x = &inputs_[token * length_ + first * chunk_codes * count];
            multiply_panel<count.value>(panel, x, vectors,
                                        reinterpret_cast<float (*)[kTaskRows]>(&tile[token][row]));
          });
        }
      }
    }
    for (int64_t token = 0; token < batch.count; ++token)
      p_.write_output(batch, token, first_row, rows, tile[token]);
  }

 private:
  void decode_panel(int64_t first_row, int64_t first, int64_t end, float* panel) {
    reader_.seek_chunks(first_row, first, end);
    const int64_t chunk_bytes = decoder_.chunk_bytes();
    for (int row = 0; row < kTileRows; ++row) {
      for (int64_t byte = first * chunk_bytes; byte < end * chunk_bytes; byte += 64)
        prefetch(reader_.codes, (kTileRows + row) * reader_.stride() + byte);
      decoder_.decode(reader_, row, first, end, panel + row * kLanes, kTileRows * kLanes);
    }
  }

  const Projection p_;
  const Decoder decoder_;
  RowReader reader_;
  const int64_t length_;
  Buffer<float> row_, inputs_;
};

}  // namespace hfq
