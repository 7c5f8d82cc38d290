// The two kinds of number that kernels for many tokens multiply. Each says what a 32-bit word
// holds.
#pragma once

#include "types.h"

namespace hfq {

struct Float32Operands {
  static constexpr int kPerWord = 1;
  // WideFloatKernel is only a tenth faster than PanelKernel. With fewer tokens, the unused lanes of
  // the last vector cost more than that.
  static constexpr int kLeastTokens = 128;

  HFQ_INLINE static Words pack(const Floats* values) { return (Words)values[0]; }

  HFQ_INLINE static Floats add(Floats sum, Words weights, Words x) {
    return sum + (Floats)weights * (Floats)x;
  }
};

// Used only for bfloat16 models. Their activations stay exact, and their weights are rounded as
// `dequantize` rounds them. Sums are float32. The instructions take subnormals as zero.
struct Bfloat16Operands {
  static constexpr int kPerWord = 2, kLeastTokens = 14;

  // Packs two vectors into one. The order does not matter, as weights and activations share it.
  HFQ_INLINE static Words pack(const Floats* values) {
#if defined(__AVX512BF16__)
    return (Words)_mm512_cvtne2ps_pbh((__m512)values[1], (__m512)values[0]);
#else
    return widen(to_bfloat16(values[0])) | widen(to_bfloat16(values[1])) << 16;
#endif
  }

  HFQ_INLINE static Floats add(Floats sum, Words weights, Words x) {
#if defined(__AVX512BF16__)
    return (Floats)_mm512_dpbf16_ps((__m512)sum, (__m512bh)weights, (__m512bh)x);
#else
    return sum + (Floats)(weights << 16) * (Floats)(x << 16) +
           (Floats)(weights & 0xFFFF0000) * (Floats)(x & 0xFFFF0000);
#endif
  }
};

}  // namespace hfq
