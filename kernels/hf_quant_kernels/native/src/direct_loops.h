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
    DirectLoops loops{C::kSteps,    Dot::kPerWord,     kBlockChunks, Dot::kExcess,
                      units.data(), for_few_tokens<1>, {},           {},
                      for_any_tokens};
    // Sums that stay in registers repay a loop of their own only where decoding costs little.
    if constexpr (kHasSteps && C::kHigh == 0 && !C::kIsFloat)
      loops.for_two_tokens = for_few_tokens<2>, loops.for_four_tokens = for_few_tokens<4>;
    return loops;
  }

 private:
  using C = typename Dot::Codec;
  using Sum = typename Dot::Sum;
  static constexpr int kParts = Dot::kParts, kBlockChunks = std::clamp(8 / kParts, 1, 4);
  static constexpr bool kHasSteps = Dot::kPerWord == 2;
  static constexpr int kSegmentChunks = kSegmentColumns / C::kChunkCodes;
  static_assert(!kHasSteps || kSegmentChunks % kBlockChunks == 0);

  // Only 16-bit activations have steps. For the others, a whole row is one segment.
  static int64_t segment_end(int64_t first, int64_t chunks) {
    return kHasSteps ? std::min(first + kSegmentChunks, chunks) : chunks;
  }

  // Keeps the sums of a segment in registers, where they take up to half of the room.
  template <int Tokens>
  static void for_few_tokens(const DirectTile& shared) {
    constexpr int kRows = std::min(kTileRows, kRegisters / 4 / Tokens);
    const DirectTile tile = shared;  // the compiler knows that no store changes a copy
    const ScaleSpans spans = tile.reader->spans;
    const int64_t stride = tile.reader->stride();
    const int64_t* span_of_chunk = tile.reader->span_of_chunk();
    const float* steps = tile.steps;
    for (int64_t first = 0, end; first < spans.chunks; first = end, steps += Tokens) {
      end = segment_end(first, spans.chunks);
      for (int row = 0; row < kTileRows; row += kRows) {
        Floats sums[Tokens][kRows];
        HFQ_UNROLLED for (int i = 0; i < Tokens * kRows; ++i)
          sums[i / kRows][i % kRows] = kHasSteps ? Floats{} : tile.totals[i / kRows][row + i % kRows];
        for (int64_t chunk = first; chunk < end; ++chunk) {
          if (row == 0) prefetch_ahead<C::kChunkBytes>(tile.codes, stride, chunk);
          Sum dots[Tokens][kRows];
          multiply_chunk(tile.codes + row * stride, stride, chunk,
                         reloaded(tile.inputs + chunk * Tokens * kParts), dots);
          const float* scales = tile.scales + row * tile.scale_stride + span_of_chunk[chunk];
          HFQ_UNROLLED for (int r = 0; r < kRows; ++r) {
            const Floats scale = spans.spread<C>(scales + r * tile.scale_stride);
            HFQ_UNROLLED for (int t = 0; t < Tokens; ++t) sums[t][r] += Dot::finish(dots[t][r]) * scale;
          }
        }
        HFQ_UNROLLED for (int i = 0; i < Tokens * kRows; ++i) {
          Floats& total = tile.totals[i / kRows][row + i % kRows];
          const Floats sum = sums[i / kRows][i % kRows];
          total = kHasSteps ? total + sum * steps[i / kRows] : sum;
        }
      }
    }
  }

  // All rows and tokens advance side by side, a part at a time. One sum's instructions wait for
  // each other, and a processor cannot look far enough ahead to find another sum's.
  template <int Tokens, int Rows>
  HFQ_INLINE static void multiply_chunk(const uint8_t* codes, int64_t stride, int64_t chunk,
                                        const Words* x, Sum (&dots)[Tokens][Rows]) {
    C words[Rows];
    HFQ_UNROLLED for (int r = 0; r < Rows; ++r) {
      words[r] = C::at(codes + r * stride, chunk);
      words[r].low = in_register(words[r].low);
    }
    unroll<kParts>([&](auto i) HFQ_LAMBDA {
      constexpr int part = Dot::order(i.value);
      Words inputs[Tokens];
      HFQ_UNROLLED for (int t = 0; t < Tokens; ++t)
        inputs[t] = Rows > 1 ? in_register(x[t * kParts + part]) : x[t * kParts + part];
      HFQ_UNROLLED for (int r = 0; r < Rows; ++r) {
        const Words weights = Dot::template part<part>(words[r]);
        HFQ_UNROLLED for (int t = 0; t < Tokens; ++t) {
          dots[t][r] = in_order(i.value ? Dot::add(dots[t][r], weights, inputs[t])
                                        : Dot::first(weights, inputs[t]));
        }
      }
    });
  }

  // Keeps the weights in registers, and the sums in memory.
  static void for_any_tokens(const DirectTile& shared) {
    const DirectTile tile = shared;
    const ScaleSpans spans = tile.reader->spans;
    const float* steps = tile.steps;
    Floats segment_sums[kLongestRun][kTileRows];
    if (kHasSteps) std::memset(segment_sums, 0, tile.tokens * sizeof segment_sums[0]);
    const auto sums = kHasSteps ? segment_sums : tile.totals;
    for (int64_t chunk = 0; chunk < spans.chunks; steps += tile.tokens) {
      const int64_t end = segment_end(chunk, spans.chunks);
      if constexpr (kHasSteps && kBlockChunks == kSegmentChunks) {
        if (end - chunk == kBlockChunks) {
          add_block<kBlockChunks, true>(tile, spans, std::exchange(chunk, end), steps, tile.totals);
          continue;
        }
      } else {
        for (; chunk + kBlockChunks <= end; chunk += kBlockChunks)
          add_block<kBlockChunks, false>(tile, spans, chunk, steps, sums);
      }
      for (; kBlockChunks > 1 && chunk < end; ++chunk)
        add_block<1, false>(tile, spans, chunk, steps, sums);
      for (int64_t token = 0; kHasSteps && token < tile.tokens; ++token) {
        const Floats step = splat(steps[token]);
        HFQ_UNROLLED for (int r = 0; r < kTileRows; ++r)
          tile.totals[token][r] += std::exchange(sums[token][r], Floats{}) * step;
      }
    }
  }

  // Decodes a block of each row once, and adds every token's products with it to `sums`. A block
  // that IsSegment multiplies them by their steps.
  template <int Chunks, bool IsSegment>
  HFQ_INLINE static void add_block(const DirectTile& tile, const ScaleSpans& spans, int64_t first,
                                   const float* steps, Floats (*sums)[kTileRows]) {
    constexpr int kRows = kRegisters == 32 && kParts <= 8 ? 2 : 1;
    const int64_t stride = tile.reader->stride(), tokens = tile.tokens;
    const int64_t* span_of_chunk = tile.reader->span_of_chunk() + first;
    const Words* inputs = tile.inputs + first * tokens * kParts;
    // Each pass over the tokens fetches its share of the next block's activations.
    constexpr int kShare = Chunks * kParts * sizeof(Words) * kRows / kTileRows;
    int64_t next = tokens * Chunks * kParts * sizeof(Words);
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
      const Words* x = inputs;
      for (int64_t token = 0; token < tokens; ++token, x += Chunks * kParts, next += kShare) {
        HFQ_UNROLLED for (int line = 0; line < kShare; line += 64) prefetch<1>(inputs, next + line);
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
          Floats sum = IsSegment ? Floats{} : sums[token][row + r];
          HFQ_UNROLLED for (int i = r * Chunks; i < (r + 1) * Chunks; ++i)
            sum += Dot::finish(dots[i]) * scales[i];
          sums[token][row + r] = IsSegment ? sums[token][row + r] + sum * steps[token] : sum;
        }
      }
    }
  }
};

}  // namespace hfq
