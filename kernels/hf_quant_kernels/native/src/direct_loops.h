// The inner loops of the direct kernel (see direct_kernel.h). They are compiled for every codec and
// dot, so they are kept small: whatever is added here adds to the time that an install takes.
#pragma once

#include "direct_kernel.h"
#include "dots.h"

namespace hfq {

template <class Dot>
class Loops {
 public:
  static DirectLoops table() {
    static constexpr auto units = [] {
      std::array<float, kParts> each{};
      for (int part = 0; part < kParts; ++part) each[part] = Dot::unit(part);
      return each;
    }();
    return {C::kSteps,    Dot::kPerWord, kBlockChunks,      Dot::kExcess,
            units.data(), for_one_token, for_several_tokens};
  }

 private:
  using C = typename Dot::Codec;
  using Sum = typename Dot::Sum;
  static constexpr int kParts = Dot::kParts, kBlockChunks = std::clamp(8 / kParts, 1, 4);
  static constexpr bool kHasSteps = Dot::kPerWord == 2;
  static_assert(!kHasSteps || kSegmentColumns % (kBlockChunks * C::kChunkCodes) == 0);

  // Rows advance side by side, a part at a time. One sum's instructions wait for each other, and a
  // processor cannot look far enough ahead to find another sum's.
  static void for_one_token(const DirectTile& tile) {
    const ScaleSpans spans = tile.reader->spans;
    const int64_t stride = tile.reader->stride(), scale_stride = tile.scale_stride;
    const int64_t* span_of_chunk = tile.reader->span_of_chunk();
    const uint8_t* codes = tile.codes;
    Floats* totals = tile.totals[0];
    for (int64_t chunk = 0; chunk < spans.chunks;) {
      const int64_t first = chunk,
                    end = kHasSteps ? first + block_length(spans.chunks - first, kBlockChunks)
                                    : spans.chunks;
      Floats sums[kTileRows];
      HFQ_UNROLLED for (int r = 0; r < kTileRows; ++r) sums[r] = kHasSteps ? Floats{} : totals[r];
      for (; chunk < end; ++chunk) {
        prefetch_ahead<C::kChunkBytes>(codes, stride, chunk);
        const Words* x = reloaded(tile.inputs + chunk * kParts);
        const float* scales = tile.scales + span_of_chunk[chunk];
        C words[kTileRows];
        HFQ_UNROLLED for (int r = 0; r < kTileRows; ++r) {
          words[r] = C::at(codes + r * stride, chunk);
          words[r].low = in_register(words[r].low);
        }
        Sum dots[kTileRows];
        unroll<kParts>([&](auto i) HFQ_LAMBDA {
          constexpr int part = Dot::order(i.value);
          const Words input = in_register(x[part]);
          HFQ_UNROLLED for (int r = 0; r < kTileRows; ++r) {
            const Words weights = Dot::template part<part>(words[r]);
            dots[r] = in_order(i.value ? Dot::add(dots[r], weights, input) : Dot::first(weights, input));
          }
        });
        HFQ_UNROLLED for (int r = 0; r < kTileRows; ++r)
          sums[r] += Dot::finish(dots[r]) * spans.spread<C>(scales + r * scale_stride);
      }
      HFQ_UNROLLED for (int r = 0; r < kTileRows; ++r)
        totals[r] = kHasSteps ? totals[r] + sums[r] * tile.steps[first] : sums[r];
    }
  }

  static void for_several_tokens(const DirectTile& shared) {
    const DirectTile tile = shared;  // the compiler knows that no store changes a copy
    const ScaleSpans spans = tile.reader->spans;
    int64_t chunk = 0;
    for (; chunk + kBlockChunks <= spans.chunks; chunk += kBlockChunks)
      add_block<kBlockChunks>(tile, spans, chunk);
    for (; kBlockChunks > 1 && chunk < spans.chunks; ++chunk) add_block<1>(tile, spans, chunk);
  }

  // Decodes a block once, and keeps it in the registers while every token is multiplied by it.
  template <int Chunks>
  HFQ_INLINE static void add_block(const DirectTile& tile, const ScaleSpans& spans, int64_t first) {
    constexpr int kRows = kRegisters == 32 && kParts <= 8 ? 2 : 1;
    const int64_t stride = tile.reader->stride();
    const int64_t* span_of_chunk = tile.reader->span_of_chunk() + first;
    prefetch_ahead<Chunks * C::kChunkBytes>(tile.codes, stride, first / Chunks);
    for (int64_t row = 0; row < kTileRows; row += kRows) {
      Words weights[kRows * Chunks][kParts];
      Floats scales[kRows * Chunks];
      HFQ_UNROLLED for (int i = 0; i < kRows * Chunks; ++i) {
        const int64_t r = row + i / Chunks, chunk = i % Chunks;
        const C words = C::at(tile.codes + r * stride, first + chunk);
        unroll<kParts>([&](auto part) HFQ_LAMBDA {
          weights[i][part] = Dot::template part<part.value>(words);
        });
        scales[i] = spans.spread<C>(tile.scales + r * tile.scale_stride + span_of_chunk[chunk]);
      }
      const Words* x = tile.inputs + first * tile.tokens * kParts;
      const float* steps = tile.steps + first * tile.tokens;
      for (int64_t token = 0; token < tile.tokens; ++token, x += Chunks * kParts) {
        Sum dots[kRows * Chunks];
        HFQ_UNROLLED for (int j = 0; j < kParts * Chunks; ++j) {
          const int part = Dot::order(j / Chunks), chunk = j % Chunks;
          const Words input = kRows > 1 ? in_register(x[chunk * kParts + part]) : x[chunk * kParts + part];
          HFQ_UNROLLED for (int i = chunk; i < kRows * Chunks; i += Chunks) {
            dots[i] = in_order(j < Chunks ? Dot::first(weights[i][part], input)
                                          : Dot::add(dots[i], weights[i][part], input));
          }
        }
        HFQ_UNROLLED for (int r = 0; r < kRows; ++r) {
          Floats& total = tile.totals[token][row + r];
          // The barrier keeps the compiler from fusing the first product with the second's addition,
          // which would round otherwise than `for_one_token` does.
          Floats sum = Dot::finish(dots[r * Chunks]) * scales[r * Chunks];
          sum = kHasSteps ? in_register(sum) : total + sum;
          HFQ_UNROLLED for (int i = r * Chunks + 1; i < (r + 1) * Chunks; ++i)
            sum += Dot::finish(dots[i]) * scales[i];
          total = kHasSteps ? total + sum * steps[token] : sum;
        }
      }
    }
  }
};

}  // namespace hfq
