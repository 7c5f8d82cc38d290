// See byte_decoder.h. Only builds with wide kernels use it.
#include "byte_decoder.h"

#if HFQ_LANES == 16
namespace hfq {
namespace {

template <int Parts>
HFQ_INLINE void store_by_lane(Words (&parts)[Parts], uint32_t* to) {
  interleave(parts);
  HFQ_UNROLLED(i, Parts) store(to + i * kLanes, parts[i]);
}

template <class C>
void decode_bytes(const BytePanel& shared) {
  const BytePanel p = shared;  // the compiler knows that no store changes a copy
  for (int64_t chunk = p.first; chunk < p.end; ++chunk) {
    uint32_t* to = p.to + (chunk - p.first) * C::kChunkCodes / 4;
    for (int64_t row = 0; row < p.rows; ++row, to += p.to_stride) {
      for (int line = 0; p.next && line < C::kChunkBytes; line += 64)
        prefetch(p.codes, p.next + (chunk * p.rows + row) * C::kChunkBytes + line);
      const C words = C::at(p.codes + row * p.stride, chunk);
      Words parts[C::kParts];
      unroll<C::kParts>([&](auto i) HFQ_LAMBDA { parts[i] = words.template bytes<i.value>(); });
      if constexpr (C::kTwosComplement) parts[0] ^= p.flipped;
      store_by_lane(parts, to);
    }
  }
}

}  // namespace

ByteDecoder::ByteDecoder(const Layout& layout) {
  with_codec(layout, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (!C::kIsFloat) bits = C::kBits, steps = C::kSteps, decode = decode_bytes<C>;
  });
}

void ByteDecoder::pack_activations(float* x, int64_t length, uint32_t* to) const {
  to_step_order(x, length, steps);
  with_steps(steps, [&](auto count) {
    for (int64_t k = 0; k < length; k += count * kLanes) {
      Words parts[count.value / 4];
      pack_steps<4>(x + k, count / 4, 1, parts);
      store_by_lane(parts, to + k / 4);
    }
  });
}

}  // namespace hfq
#endif
