// The one place that knows how codes lie in words and what they mean.
//
// A code of 3, 5 or 6 bits is split between a low and a high *plane*; ../../formats/packing.py has
// the layout. A *chunk* is the codes whose low planes fill one vector, so each lane holds kSteps
// consecutive codes. *Step* j decodes code j of every lane. Kernels rearrange the activations into
// this *step order* once, so that they never have to shuffle the weights.
#pragma once

#include <array>

#include "types.h"

namespace hfq {

// A chunk may read this far past its row: callers make sure that the memory is there.
constexpr int kOverreadBytes = 8 * kLanes;

template <int Bits, int ExponentBits = 0, bool TwosComplement = false>
struct Codec {
  static constexpr int kBits = Bits;
  static constexpr bool kIsFloat = ExponentBits > 0, kTwosComplement = TwosComplement;
  static constexpr int kLow = Bits == 8 ? 8 : Bits >= 4 ? 4 : 2, kHigh = Bits - kLow;
  static constexpr int kSteps = 32 / kLow, kParts = 8 / kLow, kPairs = kSteps / 2;
  static constexpr int kChunkCodes = kSteps * kLanes, kChunkBytes = kChunkCodes * Bits / 8;

  Words low, high;

  HFQ_INLINE static Codec at(const uint8_t* row, uint64_t chunk) {
    if constexpr (kHigh == 0) {
      return {load<Words>(row + chunk * kChunkBytes), Words{}};
#if defined(HFQ_AVX2)
      // These two cases move no word between the halves of a vector, which is slow on AMD.
    } else if constexpr (kLowWords == kLanes) {
      const uint8_t* block = row + chunk * kChunkBytes;
      const __m256 shared = _mm256_broadcast_ps((const __m128*)(block + sizeof(Words)));
      return {load<Words>(block),
              align((Words)_mm256_permutevar_ps(shared, (__m256i)(lane_numbers() / kRatio)))};
    } else if constexpr (kLowWords == kLanes / 2) {
      const auto of_both_blocks = [&](int word) HFQ_LAMBDA {
        const uint8_t* first = row + chunk * kChunkBytes + 4 * word;
        return _mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(first)),
                                       load<__m128i>(first + 4 * kBlockWords), 1);
      };
      return {(Words)of_both_blocks(0),
              align((Words)_mm256_shuffle_epi32(of_both_blocks(kLowWords), 0x50))};
#endif
    } else if constexpr (kLanes <= kLowWords) {
      const uint8_t* block = row + chunk * kLanes / kLowWords * kBlockWords * 4;
      const uint64_t word = chunk * kLanes % kLowWords;
      const Words shared = load<Words>(block + 4 * (kLowWords + word / kRatio));
      return {load<Words>(block + 4 * word), align(shuffle<Repeat>(shared, shared))};
    } else {
      const Words a = load<Words>(row + chunk * kChunkBytes);
      const Words b = load<Words>(row + chunk * kChunkBytes + sizeof a);
      return {shuffle<LowWord>(a, b), align(shuffle<HighWord>(a, b))};
    }
  }

  // Returns four whole codes in each lane: byte b holds the code of step Part + kParts * b.
  template <int Part>
  HFQ_INLINE Words bytes() const {
    constexpr int shift = kLow * Part;
    const Words codes = (low >> shift) & every_byte((1 << kLow) - 1);
    if constexpr (kHigh == 0)
      return codes;
    else if constexpr (Part == 0)
      return codes | ((high << kLow) & every_byte(kHighMask));
    else
      return codes | ((high >> (shift - kLow)) & every_byte(kHighMask));
  }

  // Every element but the 8-bit float is a whole multiple of kWholeUnit that fits 16 bits.
  static constexpr bool kHasPairs = !kIsFloat || Bits < 8;
  static constexpr float kWholeUnit =
      kIsFloat && kHasPairs ? 1.f / (1 << ((1 << ExponentBits) / 2 - 3 + Bits - ExponentBits)) : 1;

  // Returns two such multiples a lane, as 16-bit numbers: those of steps Pair and Pair + kPairs.
  template <int Pair>
  HFQ_INLINE Words pairs() const {
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Words))));
    if constexpr (kIsFloat) {
      return small_float_pairs<Pair>();
    } else if constexpr (TwosComplement) {
      return (Words)((Shorts)((Unsigned)low << (8 - 8 * Pair)) >> 8);
    } else if constexpr (kHigh > 0) {
      const Unsigned codes = (Unsigned)bytes<Pair % kParts>();
      return (Words)(Pair < kParts ? codes & 0xFF : codes >> 8);
    } else {
      const Unsigned codes = (Unsigned)low >> int(Bits * Pair);
      return (Words)(Pair == kPairs - 1 ? codes : codes & uint16_t((1 << Bits) - 1));
    }
  }

  // Returns the step's values divided by unit(Step), a power of two. Masking a field where it lies
  // saves a shift. The caller multiplies the activations or the values by the unit, which is exact.
  template <int Step>
  HFQ_INLINE Floats values() const {
    if constexpr (kInTable) {
      return from_table<Step>();
    } else if constexpr (kLookedUp) {
      return to_floats(top_byte<Step / kParts>(doubled_fp4(bytes<Step % kParts>())));
    } else if constexpr (kIsFloat) {
      return small_floats<Step / kParts>(bytes<Step % kParts>());
    } else if constexpr (TwosComplement) {
      return to_floats(top_byte<Step>(low));
    } else if constexpr (kHigh > 0) {
      return to_floats(bytes<Step % kParts>() & (0xFFu << position(Step)));
    } else if constexpr (Step == kSteps - 1) {
      return to_floats(low >> (32 - Bits));  // in place it would reach the sign bit
    } else {
      return to_floats(low & (((1u << Bits) - 1) << position(Step)));
    }
  }

  // An order of the steps in which those that share work are neighbours.
  static constexpr int cheap_order(int i) { return i / 4 + kParts * (i % 4 / 2 + i % 2 * 2); }

  static constexpr float unit(int step) {
    if constexpr (kInTable) return 1;
    if constexpr (kLookedUp) return 0x1p-25f;
    if constexpr (kIsFloat) return 1 << (16 - (1 << (ExponentBits - 1)));
    return TwosComplement ? 0x1p-24f : 1.f / (1u << position(step));
  }

 private:
#if defined(HFQ_AVX512)
  static constexpr bool kInTable = kIsFloat && Bits < 8;
#else
  static constexpr bool kInTable = false;
#endif
#if defined(HFQ_AVX2) || defined(HFQ_NEON)
  static constexpr bool kLookedUp = kIsFloat && Bits == 4;
#else
  static constexpr bool kLookedUp = false;
#endif
  static constexpr int kLowWords = 2 * kLow, kBlockWords = 2 * Bits;
  static constexpr int kRatio = kHigh ? kLow / kHigh : 1;
  static constexpr uint32_t kHighMask = ((1 << kHigh) - 1) << kLow;

  static constexpr uint32_t every_byte(uint32_t byte) { return byte * 0x01010101u; }

  static constexpr int position(int step) {
    return kHigh ? step / kParts * 8 : step == kSteps - 1 ? 0 : step * Bits;
  }

  struct Repeat {
    static constexpr int lane(int i) { return i / kRatio; }
  };
  struct LowWord {
    static constexpr int lane(int i) { return i / kLowWords * kBlockWords + i % kLowWords; }
  };
  struct HighWord {
    static constexpr int lane(int i) {
      return i / kLowWords * kBlockWords + kLowWords + i % kLowWords / kRatio;
    }
  };

  // Brings each lane's share of a high word to the bottom of its fields.
  HFQ_INLINE static Words align(Words shared) {
    return shared >> (Words)((lane_numbers() & (kRatio - 1)) * kHigh);
  }

  // A small float's value as a multiple of kWholeUnit.
  static constexpr int whole(int code) {
    constexpr int one = 1 << (Bits - 1 - ExponentBits), sign = 1 << (Bits - 1);
    const int size = code % sign;
    return (code & sign ? -1 : 1) * (size < one ? size : (one + size % one) << (size / one - 1));
  }

  template <class T, int Count, class F>
  static constexpr std::array<T, Count> table_of(F entry) {
    std::array<T, Count> table{};
    for (int i = 0; i < Count; ++i) table[i] = T(entry(i));
    return table;
  }

  template <int Pair>
  HFQ_INLINE Words small_float_pairs() const {
    constexpr int part = Pair % kParts, byte = Pair / kParts;
#if defined(HFQ_AVX2)
    // AVX2 looks up bytes alone, in tables of 16, which the low plane indexes. This code knows only
    // FP4, E2M3 and E3M2: another small float needs a case of its own.
    static constexpr auto lower = table_of<int8_t, 32>([](int i) { return whole(i % 16); });
    const Words nibbles = low >> kLow * part & every_byte(15);
    if constexpr (Bits == 4) {
      const Words values = look_up(load<Words>(&lower), nibbles);
      return (Words)((Shorts)(byte ? values : values << 8) >> 8);
    } else {
      // The high plane has the sign, and picks the table. E3M2's larger half fits bytes only when
      // halved.
      constexpr int kHalving = ExponentBits == 3 ? 2 : 1;
      static constexpr auto upper =
          table_of<uint8_t, 32>([](int i) { return whole(16 + i % 16) / kHalving; });
      const Words small = ExponentBits == 2 ? nibbles : look_up(load<Words>(&lower), nibbles);
      const __m256i sizes =
          _mm256_blendv_epi8((__m256i)small, (__m256i)look_up(load<Words>(&upper), nibbles),
                             (__m256i)(high << (7 - kLow * part)));
      // A product of bytes widens one byte of each two, where the other meets a zero.
      constexpr uint32_t kPicked = 0x00FF00FFu << 8 * byte;
      if constexpr (kHalving == 1) {
        const Words signs = high << (6 - kLow * part) | every_byte(1);
        return (Words)_mm256_maddubs_epi16((__m256i)(Words{} + (every_byte(1) & kPicked)),
                                           _mm256_sign_epi8(sizes, (__m256i)signs));
      } else {
        const Words factors = look_up(Words{} + 0xFEFF0201, high >> kLow * part & every_byte(3));
        return (Words)_mm256_maddubs_epi16(sizes, (__m256i)(factors & kPicked));
      }
    }
#else
    static constexpr auto table =
        table_of<int16_t, 64>([](int i) { return whole(i % (1 << Bits)); });
    // The lookup reads only the low six bits of each half of a lane.
    const Words codes = Bits == 4 ? low >> kLow * Pair : bytes<part>() >> 8 * byte;
    return look_up_halves(table, codes);
#endif
  }

  // Each half of each lane of `index` picks an entry by its low six bits.
  template <class T>
  HFQ_INLINE static Words look_up_halves(const std::array<T, 64>& table, Words index) {
#if defined(HFQ_AVX512)
    return (Words)_mm512_permutex2var_epi16(load<__m512i>(&table[0]), (__m512i)index,
                                            load<__m512i>(&table[32]));
#else
    Shorts halves = (Shorts)index;
    for (int i = 0; i < 2 * kLanes; ++i) halves[i] = table[halves[i] & 63];
    return (Words)halves;
#endif
  }

  // Every code's value as a bfloat16, which holds it exactly.
  static constexpr std::array<uint16_t, 64> bfloat16_table() {
    constexpr int mantissa_bits = Bits - 1 - ExponentBits, one = 1 << mantissa_bits;
    constexpr int bias = (1 << (ExponentBits - 1)) - 1, sign = 1 << (Bits - 1);
    std::array<uint16_t, 64> table{};
    for (int code = 1; code < sign; ++code) {
      int exponent = std::max(code / one, 1), significand = code < one ? code : one + code % one;
      for (; significand < one; significand *= 2) --exponent;
      table[code] = (exponent - bias + 127) << 7 | (significand - one) << (7 - mantissa_bits);
    }
    for (int code = 0; code < sign; ++code) table[sign + code] = table[code] | 0x8000;
    return table;
  }

  // AVX-512 permutes whole tables, and reads only as many bits of an index as it needs.
  template <int Step>
  HFQ_INLINE Floats from_table() const {
#if defined(HFQ_AVX512)
    static constexpr auto table = bfloat16_table();
    if constexpr (Bits == 4) {
      const Words values = widen(load<Halves>(&table[0])) << 16;
      return _mm512_permutexvar_ps((__m512i)(low >> 4 * Step), (__m512)values);
    } else {
      constexpr int byte = Step / kParts;
      const Words pair = look_up_halves(table, bytes<Step % kParts>() >> byte % 2 * 8);
      return (Floats)(byte < 2 ? pair << 16 : pair & 0xFFFF0000);
    }
#else
    __builtin_trap();
#endif
  }

  // Returns one signed byte of each lane, times 2^24.
  template <int Byte>
  HFQ_INLINE static Words top_byte(Words words) {
    if constexpr (Byte == 0) return words << 24;
#if defined(HFQ_AVX2) || defined(HFQ_AVX512)
    if constexpr (Byte < 3)
      return look_up(words, (Words)((lane_numbers() % 4 * 4 + Byte) << 24) | 0x808080);
#endif
    return (words << (24 - 8 * Byte)) & 0xFF000000;
  }

  // Twice any 4-bit float is a small integer: 0, 1, 2, 3, 4, 6, 8, 12 and their negatives.
  HFQ_INLINE static Words doubled_fp4(Words codes) {
    constexpr uint32_t values[] = {0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC};
    Words table;
    unroll<kLanes>([&](auto i) HFQ_LAMBDA { table[i.value] = values[i % 4]; });
    return look_up(table, codes);
  }

  // Each byte of `index` picks a byte from its own 16 of `table`; 0x80 picks zero.
  HFQ_INLINE static Words look_up(Words table, Words index) {
#if defined(HFQ_AVX512)
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
#elif defined(HFQ_AVX2)
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
#elif defined(HFQ_NEON)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)index);
#else
    __builtin_trap();
#endif
  }

  // Moves sign, exponent and mantissa into a float16, whose subnormals then work as the code's do.
  template <int Byte>
  HFQ_INLINE static Floats small_floats(Words codes) {
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Words))));
    constexpr int mantissa_bits = Bits - 1 - ExponentBits;
    constexpr int16_t mask = 0x8000 | (((1 << (Bits - 1)) - 1) << (10 - mantissa_bits));
    const Shorts signs_on_top =
        (Shorts)((Unsigned)split_halves(codes) << (16 - Bits - Byte % 2 * 8));
    const Shorts placed = (signs_on_top >> (5 - ExponentBits)) & mask;
#if defined(HFQ_AVX2)
    return from_float16((Halves)_mm256_extracti128_si256((__m256i)placed, Byte / 2));
#else
    return from_float16(
        load<Halves>(reinterpret_cast<const char*>(&placed) + Byte / 2 * sizeof(Halves)));
#endif
  }

  // Returns the low 16 bits of every lane, then the high 16 bits of every lane.
  HFQ_INLINE static Shorts split_halves(Words words) {
#if defined(HFQ_AVX2)
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    return (Shorts)_mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)words, order), 0xD8);
#else
    struct Split {
      static constexpr int lane(int i) { return i % kLanes * 2 + i / kLanes; }
    };
    return shuffle<Split>((Shorts)words, (Shorts)words);
#endif
  }
};

using Int8Codec = Codec<8, 0, true>;

// Calls f with a value of the layout's codec type. Returns false if no codec fits the layout.
template <class F>
bool with_codec(const Layout& layout, F&& f) {
  auto is = [&](int bits, int exponent_bits) {
    return layout.bits == bits && layout.exponent_bits == exponent_bits;
  };
  if (is(8, 0) && layout.twos_complement)
    f(Int8Codec{});
  else if (is(2, 0))
    f(Codec<2>{});
  else if (is(3, 0))
    f(Codec<3>{});
  else if (is(4, 0))
    f(Codec<4>{});
  else if (is(5, 0))
    f(Codec<5>{});
  else if (is(6, 0))
    f(Codec<6>{});
  else if (is(8, 0))
    f(Codec<8>{});
  else if (is(4, 2))
    f(Codec<4, 2>{});
  else if (is(6, 2))
    f(Codec<6, 2>{});
  else if (is(6, 3))
    f(Codec<6, 3>{});
  else if (is(8, 4))
    f(Codec<8, 4>{});
  else
    return false;
  return true;
}

}  // namespace hfq
