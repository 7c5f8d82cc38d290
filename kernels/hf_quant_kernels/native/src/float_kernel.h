// Products with float activations. For one or two tokens, codes are multiplied as they are decoded.
// For more, a few rows are decoded once into a *panel*, which stays in the first-level cache while
// every token is multiplied by it.
#pragma once

#include "projection.h"

namespace hfq {

constexpr int kMostDirectTokens = 2;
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
    unroll<Tokens>([&](auto t)
                       HFQ_LAMBDA { inputs[t] = in_register(load<Floats>(x + t * kLanes)); });
    unroll<kTileRows>([&](auto r) HFQ_LAMBDA {
      const Floats weights = in_register(load<Floats>(panel + r * kLanes));
      unroll<Tokens>([&](auto t) HFQ_LAMBDA { sums[t][r] += weights * inputs[t]; });
    });
  }
  using Four = float __attribute__((vector_size(16)));
  unroll<Tokens>([&](auto t) HFQ_LAMBDA {
    const Floats total = sum_lanes(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    store(out[t], load<Four>(out[t]) + load<Four>(&total));
  });
}

template <class C>
class FloatKernel {
 public:
  FloatKernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        reader_(projection.weight, C::kChunkCodes),
        length_(reader_.spans.chunks * C::kChunkCodes),
        row_(length_),
        inputs_(longest_batch * length_),
        sums_(kMostDirectTokens * reader_.spans.stride) {}

  void prepare(const Batch& batch) {
    for (int64_t token = 0; token < batch.count; ++token) {
      p_.read_input(batch, token, row_.data(), length_);
      if (is_direct(batch)) {
        sum_spans(reader_.spans, row_.data(), &sums_[token * reader_.spans.stride]);
        arrange<true>(&inputs_[token * length_], kLanes);
      } else {
        const int64_t first = token / kPanelTokens * kPanelTokens;
        const int64_t together = std::min<int64_t>(kPanelTokens, batch.count - first);
        arrange<false>(&inputs_[first * length_ + (token - first) * kLanes], together * kLanes);
      }
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) Tile<float> tile;
    std::memset(tile, 0, batch.count * sizeof tile[0]);
    const int64_t first = batch.expert * p_.weight.layout->rows + first_row;
    if (is_direct(batch)) {
      for (int64_t row = 0; row < rows; row += kTileRows) {
        reader_.seek(first + row);
        for (int64_t token = 0; token < batch.count; ++token)
          multiply_directly(token, &tile[token][row]);
      }
    } else {
      multiply_by_panels(batch.count, first, rows, tile);
    }
    for (int64_t token = 0; token < batch.count; ++token) {
      p_.write_output(batch, token, first_row, rows, tile[token]);
    }
  }

 private:
  static bool is_direct(const Batch& batch) { return batch.expert_tokens <= kMostDirectTokens; }

  // Writes row_ in step order, a vector every `stride` floats.
  template <bool WithUnits>
  void arrange(float* to, int64_t stride) const {
    for (int64_t k = 0; k < length_; k += C::kChunkCodes) {
      Floats steps[C::kSteps];
      load_steps(&row_[k], steps);
      unroll<C::kSteps>([&](auto j) HFQ_LAMBDA {
        store(to, WithUnits ? steps[j] * C::unit(j) : steps[j]);
        to += stride;
      });
    }
  }

  void multiply_directly(int64_t token, float* out) const {
    const ScaleSpans spans = reader_.spans;
    const uint8_t* codes = reader_.codes;
    const int64_t stride = reader_.stride();
    const float *x = &inputs_[token * length_], *scales = reader_.scales(0);
    Floats totals[kTileRows];
    reader_.start_totals(0, &sums_[token * spans.stride], totals);
    spans.for_chunks(0, spans.chunks, [&](int64_t chunk, int64_t span, auto one) HFQ_LAMBDA {
      prefetch_ahead<C::kChunkBytes>(codes, stride, chunk);
      const float* inputs = x + chunk * C::kChunkCodes;
      C words[kTileRows];
      Floats sums[kTileRows];
      unroll<kTileRows>([&](auto r) HFQ_LAMBDA { words[r] = C::at(codes + r * stride, chunk); });
      // Rows advance side by side, so that no sum waits for its own last addition.
      unroll<C::kSteps>([&](auto i) HFQ_LAMBDA {
        constexpr int step = C::cheap_order(i);
        const Floats input = in_register(load<Floats>(reloaded(inputs) + step * kLanes));
        unroll<kTileRows>([&](auto r) HFQ_LAMBDA {
          const Floats product = words[r].template values<step>() * input;
          sums[r] = in_order(decltype(i)::value ? sums[r] + product : product);
        });
      });
      unroll<kTileRows>([&](auto r) HFQ_LAMBDA {
        totals[r] += sums[r] * spans.template spread<C, decltype(one)::value>(
                                   scales + r * spans.count + span);
      });
    });
    store_four(out, sum_lanes(totals[0], totals[1], totals[2], totals[3]));
  }

  void multiply_by_panels(int64_t tokens, int64_t first_row, int64_t rows, Tile<float>& tile) {
    alignas(64) float panel[kTileRows * kPanelColumns];
    const int64_t chunks = reader_.spans.chunks;
    const int64_t step = ceil_div(chunks, ceil_div(chunks, kPanelColumns / C::kChunkCodes));
    for (int64_t first = 0; first < chunks; first += step) {
      const int64_t end = std::min(first + step, chunks), vectors = (end - first) * C::kSteps;
      for (int64_t row = 0; row < rows; row += kTileRows) {
        reader_.seek_chunks(first_row + row, first, end);
        decode_panel(first, end, panel);
        for (int64_t token = 0; token < tokens; token += kPanelTokens) {
          with_count<kPanelTokens>(tokens - token, [&](auto count) HFQ_LAMBDA {
            const float* x = &inputs_[token * length_ + first * C::kChunkCodes * count];
            multiply_panel<count.value>(panel, x, vectors,
                                        reinterpret_cast<float (*)[kTaskRows]>(&tile[token][row]));
          });
        }
      }
    }
  }

  void decode_panel(int64_t first, int64_t end, float* panel) const {
    for (int row = 0; row < kTileRows; ++row) {
      const int64_t next = (kTileRows + row) * reader_.stride();
      decode_chunks<C>(reader_, row, first, end, [&](int64_t chunk, auto& values) HFQ_LAMBDA {
        prefetch(reader_.codes, next + chunk * C::kChunkBytes);
        float* to = panel + (chunk - first) * C::kChunkCodes * kTileRows + row * kLanes;
        unroll<C::kSteps>([&](auto j)
                              HFQ_LAMBDA { store(to + j * kTileRows * kLanes, values[j]); });
      });
    }
  }

  const Projection p_;
  RowReader reader_;
  const int64_t length_;
  Buffer<float> row_, inputs_, sums_;
};

}  // namespace hfq
