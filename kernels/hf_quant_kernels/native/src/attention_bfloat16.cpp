// Attention of many tokens on the processor's bfloat16 instructions, or on AMX.
#include "amx.h"
#include "many_queries.h"

namespace hfq {
namespace {

// See multipliers.h.
class AmxMultiplier {
 public:
  static constexpr int kPerWord = 2, kWords = kSquare, kRows = kAmxRows, kVectors = 2;
  using Line = Floats[kVectors];

  void multiply(const uint32_t* rows, int64_t row_stride, int64_t count, const Line* lines,
                int64_t words, Line* sums, const Line* kept) {
    for (int64_t row = 0; kept && row < count; ++row)
      HFQ_UNROLLED(v, kVectors) sums[row][v] *= (*kept)[v];
    const Words* lanes = reinterpret_cast<const Words*>(lines);
    for (int64_t row = 0; row < count; row += kRows) {
      amx_.multiply<kVectors>(
          {rows + row * row_stride, row_stride, lanes, 1, kVectors, sums[row], kVectors}, words,
          kept, [] {});
    }
  }

 private:
  Amx amx_;
};

}  // namespace

bool attend_many_in_bfloat16(Call& call, const Attention& a, const Visibility& visibility) {
  using Multiplier = std::conditional_t<kHasAmx, AmxMultiplier, VectorMultiplier<Bfloat16Operands>>;
  if constexpr (kHasBfloat16) attend_many<Multiplier>(call, a, visibility);
  return kHasBfloat16;
}

}  // namespace hfq
