// The inner loops of the direct kernel (see direct_kernel.h). They are compiled for every codec and
// dot, so they are kept small: whatever is added here adds to the time that an install takes.
//
// A *dot* is a way to multiply: as floats, 16-bit integers or bytes. It decodes a chunk into kParts
// vectors, each of whose words holds kPerWord weights, and the activations are packed to match.
// `first` and `add` sum each lane's products, and `finish` makes floats of the sums.
#pragma once

#include "direct_kernel.h"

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
    DirectLoops loops{C::kSteps,    Dot::kPerWord,     kBlockChunks, kStretch, Dot::kExcess,
                      units.data(), for_few_tokens<1>, {},           {},       for_any_tokens};
    // Sums that stay in registers repay a loop of their own only where decoding costs little.
    if constexpr (kHasSegments && C::kHigh == 0 && !C::kIsFloat)
      loops.for_two_tokens = for_few_tokens<2>, loops.for_four_tokens = for_few_tokens<4>;
    return loops;
  }

 private:
  using C = typename Dot::Codec;
  using Sum = typename Dot::Sum;
  static constexpr int kParts = Dot::kParts, kBlockChunks = std::clamp(8 / kParts, 1, 4);
  static constexpr bool kHasSegments = Dot::kPerWord == 2;
  static constexpr int kSegmentChunks = kSegmentColumns / C::kChunkCodes;
  static constexpr int kStretch = kHasSegments ? kSegmentChunks : kBlockChunks;
  static_assert(kStretch % kBlockChunks == 0);

  // Only 16-bit activations have segments. The others take a whole row as one.
  static int64_t segment_end(int64_t first, int64_t chunks) {
    return kHasSegments ? std::min(first + kSegmentChunks, chunks) : chunks;
  }

  // Keeps the sums of a segment in registers, where they take up to half of the room.
  template <int Tokens>
  static void for_few_tokens(const DirectTile& shared) {
    constexpr int kPlanes = C::kHigh ? 2 : 1;  // of a row's codes, each in a register
    constexpr int kRows = std::min(kTileRows, kRegisters / 4 / Tokens / kPlanes);
    const DirectTile tile = shared;  // the compiler knows that no store changes a copy
    const ScaleSpans spans = tile.reader->spans;
    const int64_t stride = tile.reader->stride();
    const int64_t* span_of_chunk = tile.reader->span_of_chunk();
    const float* segment_scales = tile.segment_scales;
    for (int64_t first = 0, end; first < spans.chunks; first = end, segment_scales += Tokens) {
      end = segment_end(first, spans.chunks);
      for (int row = 0; row < kTileRows; row += kRows) {
        Floats sums[Tokens][kRows];
        HFQ_UNROLLED(i, Tokens * kRows)
          sums[i / kRows][i % kRows] =
              kHasSegments ? Floats{} : tile.totals[i / kRows][row + i % kRows];
        for (int64_t chunk = first; chunk < end; ++chunk) {
          if (row == 0) prefetch_ahead<C::kChunkBytes>(tile.codes, stride, chunk);
          Sum dots[Tokens][kRows];
          multiply_chunk(tile.codes + row * stride, stride, chunk,
                         reloaded(tile.inputs + chunk * Tokens * kParts), dots);
          const float* scales = tile.scales + row * tile.scale_stride + span_of_chunk[chunk];
          HFQ_UNROLLED(r, kRows) {
            const Floats scale = spans.spread<C>(scales + r * tile.scale_stride);
            HFQ_UNROLLED(t, Tokens) sums[t][r] += Dot::finish(dots[t][r]) * scale;
          }
        }
        HFQ_UNROLLED(i, Tokens * kRows) {
          Floats& total = tile.totals[i / kRows][row + i % kRows];
          const Floats sum = sums[i / kRows][i % kRows];
          total = kHasSegments ? total + sum * segment_scales[i / kRows] : sum;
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
    HFQ_UNROLLED(r, Rows) {
      words[r] = C::at(codes + r * stride, chunk);
      words[r].low = in_register(words[r].low);
    }
    unroll<kParts>([&](auto i) HFQ_LAMBDA {
      constexpr int part = Dot::order(i.value);
      Words inputs[Tokens];
      HFQ_UNROLLED(t, Tokens)
        inputs[t] = Rows > 1 ? in_register(x[t * kParts + part]) : x[t * kParts + part];
      HFQ_UNROLLED(r, Rows) {
        const Words weights = Dot::template part<part>(words[r]);
        HFQ_UNROLLED(t, Tokens) {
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
    const float* segment_scales = tile.segment_scales;
    Floats sums[kLongestRun][kTileRows];  // of a segment, before they are multiplied by its scale
    int64_t chunk = 0;
    for (; chunk + kStretch <= spans.chunks;
         chunk += kStretch, segment_scales += kHasSegments * tile.tokens) {
      constexpr int kBlocks = kStretch / kBlockChunks;
      unroll<kBlocks>([&](auto i) HFQ_LAMBDA {
        add_block<kBlockChunks, kHasSegments && i == 0, kHasSegments && i == kBlocks - 1>(
            tile, spans, chunk + i * kBlockChunks, segment_scales,
            kHasSegments ? sums : tile.totals);
      });
    }
    if (kStretch == 1 || chunk == spans.chunks) return;
    if (kHasSegments) std::memset(sums, 0, tile.tokens * sizeof sums[0]);
    for (; chunk < spans.chunks; ++chunk)
      add_block<1, false, false>(tile, spans, chunk, segment_scales,
                                 kHasSegments ? sums : tile.totals);
    for (int64_t token = 0; kHasSegments && token < tile.tokens; ++token) {
      HFQ_UNROLLED(r, kTileRows) tile.totals[token][r] += sums[token][r] * segment_scales[token];
    }
  }

  // Decodes a block of each row once, and adds every token's products with it to `sums`. A
  // segment's first block starts them at zero, and its last one adds them to the totals, times
  // their scales.
  template <int Chunks, bool IsFirst, bool IsLast>
  HFQ_INLINE static void add_block(const DirectTile& tile, const ScaleSpans& spans, int64_t first,
                                   const float* segment_scales, Floats (*sums)[kTileRows]) {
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
      HFQ_UNROLLED(i, kRows * Chunks) {
        const int64_t r = row + i / Chunks, chunk = i % Chunks;
        const C words = C::at(tile.codes + r * stride, first + chunk);
        unroll<kParts>([&](auto part) HFQ_LAMBDA {
          weights[i][part] = Dot::template part<part.value>(words);
        });
        scales[i] = spans.spread<C>(tile.scales + r * tile.scale_stride + span_of_chunk[chunk]);
      }
      const Words* x = inputs;
      for (int64_t token = 0; token < tokens; ++token, x += Chunks * kParts, next += kShare) {
        HFQ_UNROLLED(line, (kShare + 63) / 64) prefetch<1>(inputs, next + 64 * line);
        Sum dots[kRows * Chunks];
        HFQ_UNROLLED(j, kParts * Chunks) {
          const int part = Dot::order(j / Chunks), chunk = j % Chunks;
          const Words input =
              kRows > 1 ? in_register(x[chunk * kParts + part]) : x[chunk * kParts + part];
          HFQ_UNROLLED(r, kRows) {
            const int i = r * Chunks + chunk;
            dots[i] = in_order(j < Chunks ? Dot::first(weights[i][part], input)
                                          : Dot::add(dots[i], weights[i][part], input));
          }
        }
        HFQ_UNROLLED(r, kRows) {
          Floats sum = IsFirst ? Floats{} : sums[token][row + r];
          HFQ_UNROLLED(i, Chunks) sum += Dot::finish(dots[r * Chunks + i]) * scales[r * Chunks + i];
          if (IsLast)
            tile.totals[token][row + r] += sum * segment_scales[token];
          else
            sums[token][row + r] = sum;
        }
      }
    }
  }
};

}  // namespace hfq
