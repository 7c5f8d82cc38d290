// Integer dot products of a chunk's codes with int8 activations, on the best instruction at hand.
#pragma once

#include <type_traits>

#include "codec.h"

namespace hfq {

// Multiplies 32-bit words that each hold four 8-bit operands, or on AVX2 two 16-bit ones.
struct ByteOperands {
  HFQ_INLINE static Words add(Words sum, Words codes, Words x) {
#if defined(HFQ_AVX512)
    return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#elif defined(HFQ_AVX2)
    return in_register(sum + (Words)_mm256_madd_epi16((__m256i)codes, (__m256i)x));
#elif defined(HFQ_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
#elif defined(HFQ_NEON)
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)x));
    const int16x8_t high = vmull_high_s8((int8x16_t)codes, (int8x16_t)x);
    return sum + (Words)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#else
    unroll<4>([&](auto b) HFQ_LAMBDA {
      sum += (codes >> 8 * b & 0xFF) * (Words)((Ints)(x << (24 - 8 * b)) >> 24);
    });
    return sum;
#endif
  }
};

template <class C>
struct IntegerDot {
#if defined(HFQ_AVX2)
  // AVX2's byte product saturates on 8-bit codes, so those are multiplied as 16-bit numbers.
  static constexpr bool kWide = C::kBits == 8, kSigned = C::kTwosComplement;
#elif defined(HFQ_NEON)
  static constexpr bool kWide = false, kSigned = true;
#else
  static constexpr bool kWide = false, kSigned = false;
#endif
  // If the instruction takes unsigned bytes and the codes are signed, or the reverse, each code's
  // top bit is flipped. That adds kExcess to its value, which the caller must correct for.
  static constexpr int kExcess = C::kBits < 8 || kSigned == C::kTwosComplement ? 0
                                 : kSigned                                     ? -128
                                                                               : 128;
  static constexpr int kParts = kWide ? 2 : C::kParts;
  using Input = std::conditional_t<kWide, int16_t, int8_t>;
  static constexpr int kPartInputs = sizeof(Words) / sizeof(Input);

  // Puts a whole number of chunks of activations in the order of the parts.
  template <class T>
  static void arrange(const T* from, int64_t length, Input* to) {
    for (int64_t k = 0; k < length; k += C::kChunkCodes) {
      for (int i = 0; i < kPartInputs; ++i) {
        for (int p = 0; p < kParts; ++p)
          to[k + p * kPartInputs + i] = Input(int32_t(from[k + i * kParts + p]));
      }
    }
  }

  Words parts[kParts];

  HFQ_INLINE static IntegerDot at(const uint8_t* row, int64_t chunk) {
    const C words = C::at(row, chunk);
    IntegerDot dot;
    if constexpr (kWide && kSigned) {
      dot.parts[0] = (Words)((Shorts)((words.low << 8)) >> 8);
      dot.parts[1] = (Words)((Shorts)words.low >> 8);
    } else if constexpr (kWide) {
      dot.parts[0] = words.low & 0x00FF00FF;
      dot.parts[1] = words.low >> 8 & 0x00FF00FF;
    } else {
      unroll<kParts>([&](auto p) HFQ_LAMBDA {
        dot.parts[p] = words.template bytes<p.value>() ^ (kExcess ? 0x80808080u : 0u);
      });
    }
    return dot;
  }

  // Adds to each lane of `sum` the products of that lane's codes. Sums wrap, as int32 does.
  HFQ_INLINE Words add_to(Words sum, const Input* x) const {
#if defined(HFQ_AVX2)
    if constexpr (!kWide) {
      Shorts pairs{};  // four products of a 6-bit code and an activation of at most 127 still fit
      unroll<kParts>([&](auto p) HFQ_LAMBDA {
        pairs +=
            (Shorts)_mm256_maddubs_epi16((__m256i)parts[p], load<__m256i>(x + p * kPartInputs));
      });
      return sum + (Words)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
    }
#endif
    unroll<kParts>([&](auto p) HFQ_LAMBDA {
      sum = ByteOperands::add(sum, parts[p], load<Words>(x + p * kPartInputs));
    });
    return sum;
  }
};

// Rounds `length` activations in place to whole numbers of at most 127, and returns their scale.
// It must agree with quantize_rows in ../../formats/activations.py.
inline float quantize_row(float* x, int64_t length) {
  const int32_t bits = largest_bits(x, length);
  const float scale = bits >= 0x7F800000 ? __builtin_nanf("") : load<float>(&bits) / 127;
  for (int64_t k = 0; k < length; k += kLanes) {
    store(x + k, scale > 0 ? round_small(clamp(load<Floats>(x + k) / scale, -127, 127)) : Floats{});
  }
  return scale;
}

}  // namespace hfq
