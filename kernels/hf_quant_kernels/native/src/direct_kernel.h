// The *direct* kernel, which multiplies codes in the registers where it decodes them. This part is
// the same for every codec. The inner loops, which are not, are in direct_loops.h.
#pragma once

#include <optional>

#include "activations.h"
#include "compact_tiles.h"
#include "projection.h"

namespace hfq {

// A *run* of tokens shares each decoded chunk.
constexpr int kLongestRun = 32;

// The work of an inner loop: it adds the products of kTileRows rows and a run of tokens to
// `totals`.
struct DirectTile {
  const RowReader* reader;
  const uint8_t* codes;
  const float* scales;
  int64_t scale_stride, tokens;
  const Words* inputs;          // block by block, and within a block token by token
  const float* segment_scales;  // segment by segment, and then token by token
  Floats (*totals)[kTileRows];
};

// One codec with one dot (see direct_loops.h).
struct DirectLoops {
  using Loop = void (*)(const DirectTile&);

  int steps, per_word;
  // A *block* of `for_any_tokens` is as many chunks as the registers hold once they are decoded.
  // That loop takes a *stretch* of blocks at a time. Chunks that are left over at the end of a row,
  // and all those of the other loops, are each a block.
  int block_chunks, stretch_chunks;
  int excess;          // what the dot adds to each code
  const float* units;  // for each part, the factor by which its activations are multiplied
  Loop for_one_token, for_two_tokens, for_four_tokens;  // the last two may be null
  Loop for_any_tokens;

  Loop for_tokens(int64_t count) const {
    const Loop own = count == 1   ? for_one_token
                     : count == 2 ? for_two_tokens
                     : count == 4 ? for_four_tokens
                                  : nullptr;
    return own ? own : for_any_tokens;
  }
};

DirectLoops float_loops(const Layout& layout);
DirectLoops pair_loops(const Layout& layout);  // all null for 8-bit floats, and with four lanes
DirectLoops int8_loops(const Layout& layout);  // for integer weights

struct DirectProduct {
  Projection projection;
  DirectLoops loops;
};

class DirectKernel {
 public:
  DirectKernel(const DirectProduct& product, int64_t longest_batch)
      : p_(product.projection),
        loops_(product.loops),
        reader_(p_.weight, loops_.steps * kLanes, loops_.excess, kTaskRows),
        chunks_(reader_.spans.chunks),
        parts_(loops_.steps / loops_.per_word),
        length_(chunks_ * loops_.steps * kLanes),
        segments_(ceil_div(length_, kSegmentColumns)),
        longest_run_(
            std::clamp<int64_t>(kRunBytes / (chunks_ * parts_ * sizeof(Words)), 8, kLongestRun)),
        row_(length_),
        sums_(longest_batch * reader_.spans.stride),
        segment_scales_(longest_batch * segments_),
        inputs_(longest_batch * chunks_ * parts_) {
    // Only reader_ corrects for a dot's excess.
    if (!loops_.excess && CompactTiles::can_read(*p_.weight.layout, reader_.spans))
      compact_.emplace(p_.weight, reader_.spans);
  }

  void prepare(const Batch& batch) {
    run_ = ceil_div(batch.count, ceil_div(batch.count, longest_run_));
    for (int64_t token = 0; token < batch.count; ++token) {
      float* row = row_.data();
      p_.read_input(batch, token, row, length_);
      const bool is_int8 = p_.weight.layout->int8_activations;
      token_scales_[token] = is_int8 ? quantize_row(row, length_) : 1;
      const int64_t first = token / run_ * run_, run = std::min(run_, batch.count - first);
      float* segment_scales = &segment_scales_[first * segments_ + token - first];
      if (loops_.per_word == 2) round_segments(!is_int8, segment_scales, run);
      if (reader_.has_zeros()) {
        sum_spans(reader_.spans, row, &sums_[token * reader_.spans.stride],
                  compact_ ? compact_->sum_factor() : 1);
      }
      to_step_order(row, length_, loops_.steps);
      pack_row(&inputs_[first * chunks_ * parts_], segment_scales, token - first, run);
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    alignas(64) float results[kLongestRun][kTaskRows];
    const int64_t start = batch.expert * p_.weight.layout->rows + first_row;
    for (int64_t first = 0; first < batch.count; first += run_) {
      const int64_t run = std::min(run_, batch.count - first);
      for (int64_t t = 0; run > 1 && t < run; ++t)
        p_.fetch_output(batch, first + t, first_row, rows);
      for (int64_t row = 0, count; row < rows; row += count) {
        count = seek(start + row, round_up(rows - row, kTileRows));
        run == 1 ? multiply_rows<true>(first, 1, count, &results[0][row])
                 : multiply_rows<false>(first, run, count, &results[0][row]);
      }
      for (int64_t t = 0; t < run; ++t)
        p_.write_output(batch, first + t, first_row, rows, results[t], token_scales_[first + t]);
    }
  }

 private:
  // A run's activations should fit the second-level cache.
  static constexpr int kRunBytes = 256 << 10;

  // Writes each segment's scale, `stride` floats apart. Activations that are already whole stay so.
  void round_segments(bool rounds, float* segment_scales, int64_t stride) {
    for (int64_t first = 0; first < length_; first += kSegmentColumns, segment_scales += stride) {
      const int64_t count = std::min<int64_t>(kSegmentColumns, length_ - first);
      *segment_scales = rounds ? round_segment(&row_[first], count) : 1;
    }
  }

  // Writes row_ as the activations of one token of a run. Its scales get the unit of the codes.
  void pack_row(Words* inputs, float* segment_scales, int64_t token, int64_t run) const {
    const int parts = parts_, chunk_codes = loops_.steps * kLanes;
    const int block = loops_.for_tokens(run) == loops_.for_any_tokens ? loops_.block_chunks : 1;
    const int64_t stretches_end = chunks_ - chunks_ % loops_.stretch_chunks;
    const float *row = row_.data(), *units = loops_.units;
    float inverse = 1;
    for (int64_t first = 0, k = 0, count; first < chunks_; first += count) {
      count = first < stretches_end ? block : 1;
      Words* to = inputs + (first * run + token * count) * parts;
      if (loops_.per_word == 2 && k % kSegmentColumns == 0) {
        inverse = *segment_scales == *segment_scales ? 1 / *segment_scales : 0;
        *segment_scales *= units[0], segment_scales += run;
      }
      for (int64_t i = 0; i < count; ++i, k += chunk_codes, to += parts) {
        if (loops_.per_word == 2) {
          pack_steps<2>(row + k, parts, inverse, to);
        } else if (loops_.per_word == 4) {
          pack_steps<4>(row + k, parts, 1, to);
        } else {
          for (int j = 0; j < parts; ++j)
            to[j] = (Words)(load<Floats>(row + k + j * kLanes) * units[j]);
        }
      }
    }
  }

  // Turns to as many of `rows` rows as there is room for, and returns their number.
  int64_t seek(int64_t first, int64_t rows) {
    if (!compact_) {
      rows = std::min(rows, reader_.most_rows());
      reader_.seek(first, rows);
      return rows;
    }
    // The tensor's last tile is copied (see SafeRows), and should not take other tiles with it.
    if (rows > kTileRows && first + rows >= reader_.stack_rows()) rows -= kTileRows;
    reader_.seek_codes(first, rows);
    compact_->seek(first, rows);
    return rows;
  }

  // Multiplies the run that starts at token `first` by the reader's rows. Every result is summed in
  // the same order whatever the run's length, so it does not depend on the size of the batch.
  template <bool OneToken>
  void multiply_rows(int64_t first, int64_t run, int64_t rows, float* out) {
    if (OneToken) run = 1;
    Floats totals[kLongestRun][kTileRows];
    const int64_t sum_stride = reader_.spans.stride;
    const float* sums = &sums_[first * sum_stride];
    const auto multiply = loops_.for_tokens(run);
    DirectTile tile{&reader_,
                    reader_.codes,
                    nullptr,
                    compact_ ? compact_->table_stride() : reader_.spans.count,
                    run,
                    &inputs_[first * chunks_ * parts_],
                    &segment_scales_[first * segments_],
                    totals};
    for (int64_t row = 0; row < rows;
         row += kTileRows, tile.codes += kTileRows * reader_.stride()) {
      if (compact_) {
        compact_->start<OneToken>(row, sums, run, totals);
      } else {
        for (int64_t t = 0; t < run; ++t)
          reader_.start_totals(row, sums + t * sum_stride, totals[t]);
      }
      tile.scales = compact_ ? compact_->scales() : reader_.scales(row);
      const Floats row_scales = compact_ ? compact_->row_scales(row) : splat(1);
      multiply(tile);
      for (int64_t t = 0; t < run; ++t) {
        const Floats* each = totals[t];
        store_four(out + t * kTaskRows + row,
                   sum_lanes(each[0], each[1], each[2], each[3]) * row_scales);
      }
    }
  }

  const Projection p_;
  const DirectLoops loops_;
  RowReader reader_;
  std::optional<CompactTiles> compact_;  // reads the scales in place of reader_, where it can
  const int64_t chunks_, parts_, length_, segments_, longest_run_;
  int64_t run_ = 0;  // the length of the prepared batch's runs
  Buffer<float> row_, sums_, segment_scales_;
  Buffer<Words> inputs_;
  float token_scales_[kBatchTokens];
};

}  // namespace hfq
