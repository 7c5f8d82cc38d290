// The dots (see direct_loops.h) that multiply codes by 16-bit or 8-bit integers. They differ with
// VNNI, so `units` in ../builds.py lists the sources that include this.
#pragma once

#include <type_traits>

#include "codec.h"

namespace hfq {

// x86 multiplies any bytes only with VNNI. Without it, sums of two products must fit 16 bits.
#if defined(HFQ_AVX2) || (defined(HFQ_AVX512) && !defined(__AVX512VNNI__))
#define HFQ_NARROW_BYTE_SUMS 1
constexpr bool kMultipliesAnyBytes = false;
#else
constexpr bool kMultipliesAnyBytes = true;
#endif

constexpr bool kHasWideByteKernels = kHasWideKernels && kMultipliesAnyBytes;

// An instruction for pairs of 16-bit numbers does twice the work of a float one, and the codes need
// no conversion.
template <class C>
struct PairDot {
  using Codec = C;
  using Sum = Words;
  static constexpr int kPerWord = 2, kParts = C::kPairs, kExcess = 0;

  // Parts that come from the same bytes are neighbours.
  static constexpr int order(int i) { return i / 2 + i % 2 * C::kParts; }
  static constexpr float unit(int) { return C::kWholeUnit; }

  template <int Part>
  HFQ_INLINE static Words part(const C& words) {
    return words.template pairs<Part>();
  }

  HFQ_INLINE static Sum first(Words a, Words b) {
#if defined(HFQ_AVX512)
    return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(HFQ_AVX2)
    return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
    return (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) +
                   ((Ints)a >> 16) * ((Ints)b >> 16));
#endif
  }

  HFQ_INLINE static Sum add(Sum sum, Words a, Words b) {
#if defined(HFQ_AVX512) && defined(__AVX512VNNI__)
    return (Words)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
    return in_register(sum + first(a, b));
#endif
  }

  HFQ_INLINE static Floats finish(Sum sum) { return to_floats(sum); }
};

// The products of four bytes a lane. Sums wrap, as int32 does.
struct ByteOperands {
#if defined(HFQ_NEON)
  static constexpr bool kSignedWeights = true;
#else
  static constexpr bool kSignedWeights = false;
#endif

  HFQ_INLINE static Words add(Words sum, Words codes, Words x) {
#if defined(HFQ_AVX512) && defined(__AVX512VNNI__)
    return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes, (__m512i)x);
#elif defined(HFQ_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)codes, (int8x16_t)x);
#elif defined(HFQ_NEON)
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)x));
    const int16x8_t high = vmull_high_s8((int8x16_t)codes, (int8x16_t)x);
    return sum + (Words)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
#else
    for (int b = 0; b < 4; ++b)
      sum += (codes >> 8 * b & 0xFF) * (Words)((Ints)(x << (24 - 8 * b)) >> 24);
    return sum;
#endif
  }
};

template <class C>
struct ByteDot {
  using Codec = C;
  static constexpr int kPerWord = 4, kParts = C::kParts;
  // If the instruction takes unsigned bytes and the codes are signed, or the reverse, each code's
  // top bit is flipped. That adds kExcess to its value, which the caller must correct for.
  static constexpr int kExcess = C::kBits < 8 || ByteOperands::kSignedWeights == C::kTwosComplement
                                     ? 0
                                 : C::kTwosComplement ? 128
                                                      : -128;

  static constexpr int order(int i) { return i; }
  static constexpr float unit(int) { return 1; }

  template <int Part>
  HFQ_INLINE static Words part(const C& words) {
    return words.template bytes<Part>() ^ (kExcess ? 0x80808080u : 0u);
  }

#if defined(HFQ_NARROW_BYTE_SUMS)
  using Sum = Shorts;  // four products of a 6-bit code and an activation of at most 127 still fit

  HFQ_INLINE static Sum first(Words codes, Words x) {
#if defined(HFQ_AVX512)
    return (Shorts)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#else
    return (Shorts)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#endif
  }

  HFQ_INLINE static Sum add(Sum sum, Words codes, Words x) { return sum + first(codes, x); }

  HFQ_INLINE static Floats finish(Sum sum) {
    return to_floats(PairDot<C>::first((Words)sum, Words{} + 0x00010001));
  }
#else
  using Sum = Words;

  HFQ_INLINE static Sum first(Words codes, Words x) { return add(Words{}, codes, x); }
  HFQ_INLINE static Sum add(Sum sum, Words codes, Words x) {
    return ByteOperands::add(sum, codes, x);
  }
  HFQ_INLINE static Floats finish(Sum sum) { return to_floats(sum); }
#endif
};

// The quickest exact dot for int8 activations.
template <class C>
using Int8Dot = std::conditional_t<(kMultipliesAnyBytes || C::kBits < 8), ByteDot<C>, PairDot<C>>;

}  // namespace hfq
