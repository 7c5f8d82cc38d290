// Scales of one byte for each group, which a scale at the end of their row multiplies.
#pragma once

#include "types.h"

namespace hfq {

template <Type Stored>
struct ByteScales;

// A byte is an unsigned integer, and the row scale a bfloat16.
template <>
struct ByteScales<kCompact> {
  static constexpr int kTailBytes = 2;

  HFQ_INLINE static Floats values(Bytes bytes) { return to_floats(widen(bytes)); }

  // The number that multiplies `values`, from the bytes after a row's last group.
  HFQ_INLINE static float factor(const uint8_t* tail) {
    const uint32_t bits = uint32_t(load<uint16_t>(tail)) << 16;
    return load<float>(&bits);
  }
};

// A byte is an E4M3 float, and the row scale a float32.
template <>
struct ByteScales<kE4m3> {
  static constexpr int kTailBytes = 4;

  // The byte's fields move into a float16, whose subnormals then work as its own do. That divides
  // it by 256, which `factor` makes up for.
  HFQ_INLINE static Floats values(Bytes bytes) {
#if defined(HFQ_AVX512)
    const Halves extended = (Halves)_mm256_cvtepi8_epi16((__m128i)bytes);
#elif defined(HFQ_AVX2)
    const Halves extended = (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((int64_t)bytes));
#else
    using Signed = int8_t __attribute__((vector_size(kLanes)));
    const Halves extended = __builtin_convertvector((Signed)bytes, Halves);
#endif
    return from_float16(extended << 7 & 0xBF80);
  }

  HFQ_INLINE static float factor(const uint8_t* tail) { return load<float>(tail) * 256; }
};

}  // namespace hfq
