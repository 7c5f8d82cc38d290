// Given to the compiler with `-include`, this leaves the library only the codecs of int4 and of
// symmetric int8. Every kernel is compiled once for each codec, which is most of a build's time.
#pragma once

#include "codec.h"

namespace hfq {

inline bool is_one_of_two_codecs(const Layout& layout) {
  return layout.twos_complement || (layout.bits == 4 && !layout.exponent_bits);
}

template <class F>
bool with_one_of_two_codecs(const Layout& layout, F&& f) {
  if (!is_one_of_two_codecs(layout)) return false;
  if (layout.twos_complement)
    f(Int8Codec{});
  else
    f(Codec<4>{});
  return true;
}

}  // namespace hfq

#define with_codec with_one_of_two_codecs
#define TWO_CODECS
