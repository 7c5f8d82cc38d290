// The product with 16-bit activations (see activations.h) on Intel's matrix unit, for the few
// tokens of a batch that decodes.
//
// The unit multiplies bytes, so each activation is split into a low and a high signed byte. A *run*
// of eight tokens then fills the lanes: their low bytes, then their high ones. The unit sums one
// *piece* of a row at a time, which is as many columns as share both a scale and a segment.
#pragma once

#include "amx.h"
#include "byte_decoder.h"
#include "projection.h"

namespace hfq {

class AmxInt16Kernel {
 public:
  // With fewer tokens or smaller groups, DirectKernel is as quick.
  static constexpr int kLeastTokens = 5, kLeastGroup = 32;

  AmxInt16Kernel(const Projection& projection, int64_t longest_batch)
      : p_(projection),
        decoder_(*projection.weight.layout),
        reader_(projection.weight, decoder_.chunk_codes(), 0, kSquare, kSquare),
        length_(reader_.spans.chunks * decoder_.chunk_codes()),
        segment_chunks_(kSegmentColumns / decoder_.chunk_codes()),
        segments_(ceil_div(length_, kSegmentColumns)),
        piece_(std::gcd<int64_t>(reader_.spans.size, kSegmentColumns)),
        pieces_(ceil_div(projection.weight.layout->columns, piece_)),
        runs_(ceil_div(longest_batch, kRun)),
        row_(length_),
        by_lane_(kLanes * lane_stride()),
        inputs_(runs_ * length_ / 4),
        input_sums_(runs_ * pieces_),
        segment_scales_(runs_ * segments_),
        span_of_piece_(pieces_),
        amx_(int(std::min<int64_t>(piece_ / 4, kSquare))) {
    for (int64_t i = 0; i < pieces_; ++i) span_of_piece_[i] = i * piece_ / reader_.spans.size;
  }

  void prepare(const Batch& batch) {
    for (int64_t run = 0; run * kRun < batch.count; ++run) {
      Floats* segment_scales = &segment_scales_[run * segments_];
      std::fill_n(segment_scales, segments_, Floats{});
      for (int lane = 0; lane < kRun; ++lane) {
        uint32_t *low = &by_lane_[lane * lane_stride()], *high = low + kRun * lane_stride();
        if (run * kRun + lane < batch.count) {
          p_.read_input(batch, run * kRun + lane, row_.data(), length_);
          split_row(lane, low, high, segment_scales);
        } else {
          std::fill_n(low, length_ / 4, 0), std::fill_n(high, length_ / 4, 0);
        }
      }
      Words* inputs = &inputs_[run * length_ / 4];
      for (int64_t word = 0; word < length_ / 4; word += kLanes)
        transpose_words(&by_lane_[word], lane_stride(), inputs + word, kLanes);
      // The zero points multiply each piece's sum, which is its product with a row of ones.
      uint32_t ones[kSegmentColumns / 4];
      std::fill_n(ones, piece_ / 4, 0x01010101);
      for (int64_t i = 0; i < pieces_; ++i) {
        amx_.multiply_bytes<0, false>(ones, 0, inputs + i * piece_ / 4, piece_ / 4, dots_[0][0]);
        input_sums_[run * pieces_ + i] = to_floats(dots_[0][0][0]);
      }
    }
  }

  void compute(const Batch& batch, int64_t first_row, int64_t rows) {
    const bool is_signed = p_.weight.layout->twos_complement;
    for (int64_t row = first_row; row < first_row + rows; row += kSquare) {
      reader_.seek(batch.expert * p_.weight.layout->rows + row, kSquare);
      for (int64_t run = 0; run * kRun < batch.count; ++run) {
        Floats totals[kSquare] = {};
        // While the unit multiplies one segment, the vector registers decode the next and scale
        // the previous one.
        decode(0);
        for (int64_t segment = 0; segment <= segments_; ++segment) {
          if (segment + 1 < segments_) decode(segment + 1);
          if (segment < segments_)
            is_signed ? multiply<true>(run, segment) : multiply<false>(run, segment);
          if (segment > 0) add_scaled(run, segment - 1, totals);
        }
        alignas(64) Floats by_lane[kLanes];
        transpose_words(totals, kLanes, by_lane, kLanes);
        for (int64_t lane = 0; lane < kRun && run * kRun + lane < batch.count; ++lane) {
          const Floats results = by_lane[lane] + by_lane[lane + kRun];
          p_.write_output(batch, run * kRun + lane, row,
                          std::min<int64_t>(kSquare, first_row + rows - row),
                          reinterpret_cast<const float*>(&results));
        }
      }
    }
  }

 private:
  static constexpr int kRun = kLanes / 2;
  static constexpr int kSegmentWords = kSegmentColumns / 4,
                       kMostPieces = kSegmentColumns / kLeastGroup;

  int64_t lane_stride() const { return length_ / 4 + kLanes; }
  int64_t first_piece(int64_t segment) const {
    return std::min((segment * kSegmentColumns) >> __builtin_ctzll(piece_), pieces_);
  }

  // Writes one token's two rows of bytes, in the order in which `decode` writes the codes.
  void split_row(int lane, uint32_t* low, uint32_t* high, Floats* segment_scales) {
    for (int64_t first = 0; first < length_; first += kSegmentColumns, ++segment_scales) {
      const int64_t end = std::min(first + kSegmentColumns, length_);
      const float scale = round_segment(&row_[first], end - first),
                  inverse = scale == scale ? 1 / scale : 0;
      (*segment_scales)[lane] = scale, (*segment_scales)[lane + kRun] = 256 * scale;
      alignas(64) float lows[kSegmentColumns], highs[kSegmentColumns];
      for (int64_t k = 0; k < end - first; k += kLanes) {
        const Floats whole = load<Floats>(&row_[first + k]) * inverse;
        // Packing keeps a number's low byte, as a signed one. The high byte makes up for its sign.
        store(lows + k, whole), store(highs + k, round_small((whole + 0.5f) * 0x1p-8f));
      }
      decoder_.pack_activations(lows, end - first, low + first / 4);
      decoder_.pack_activations(highs, end - first, high + first / 4);
    }
  }

  // Writes a segment of the reader's rows with a byte for each code, and fetches the next rows.
  void decode(int64_t segment) {
    const int64_t first = segment * segment_chunks_, stride = reader_.stride();
    const int64_t end = std::min(first + segment_chunks_, reader_.spans.chunks);
    decoder_.decode({reader_.codes, stride, kSquare, first, end, codes_[segment % 2][0],
                     kSegmentWords, 0, kSquare * stride});
  }

  template <bool SignedCodes>
  void multiply(int64_t run, int64_t segment) {
    const int64_t words = piece_ / 4, count = first_piece(segment + 1) - first_piece(segment);
    const Words* inputs = &inputs_[run * length_ / 4 + segment * kSegmentWords];
    for (int64_t i = 0; i < count; ++i) {
      with_count<2>(i % 2 + 1, [&](auto turn) HFQ_LAMBDA {
        amx_.multiply_bytes<turn.value - 1, SignedCodes>(codes_[segment % 2][0] + i * words,
                                                         kSegmentWords, inputs + i * words, words,
                                                         dots_[segment % 2][i]);
      });
    }
  }

  void add_scaled(int64_t run, int64_t segment, Floats* totals) const {
    const int64_t first = first_piece(segment), end = first_piece(segment + 1),
                  spans = reader_.spans.count;
    Floats sums[kSquare] = {};
    for (int64_t piece = first; piece < end; ++piece) {
      const float *scales = reader_.scales(0) + span_of_piece_[piece],
                  *zeros = reader_.zeros(0) + span_of_piece_[piece];
      const Floats input_sum = input_sums_[run * pieces_ + piece];
      const Ints* dots = dots_[segment % 2][piece - first];
      HFQ_UNROLLED(r, kSquare)
        sums[r] += (to_floats(dots[r]) - zeros[r * spans] * input_sum) * scales[r * spans];
    }
    const Floats scale = segment_scales_[run * segments_ + segment];
    HFQ_UNROLLED(r, kSquare) totals[r] += sums[r] * scale;
  }

  const Projection p_;
  const ByteDecoder decoder_;
  RowReader reader_;
  const int64_t length_, segment_chunks_, segments_, piece_, pieces_, runs_;
  Buffer<float> row_;
  Buffer<uint32_t> by_lane_;
  Buffer<Words> inputs_;
  Buffer<Floats> input_sums_, segment_scales_;
  Buffer<int64_t> span_of_piece_;
  // Two segments are under way at a time.
  Buffer<uint32_t[kSquare][kSegmentWords]> codes_{2};
  Buffer<Ints[kMostPieces][kSquare]> dots_{2};
  Amx amx_;
};

}  // namespace hfq
