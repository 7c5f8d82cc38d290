// The direct kernel's loops for float activations.
#include "direct_loops.h"

namespace hfq {
namespace {

template <class C>
struct FloatDot {
  using Codec = C;
  using Sum = Floats;
  static constexpr int kPerWord = 1, kParts = C::kSteps, kExcess = 0;

  static constexpr int order(int i) { return C::cheap_order(i); }
  static constexpr float unit(int part) { return C::unit(part); }

  template <int Part>
  HFQ_INLINE static Words part(const C& words) {
    return (Words)words.template values<Part>();
  }

  HFQ_INLINE static Sum first(Words weights, Words x) { return (Floats)weights * (Floats)x; }
  HFQ_INLINE static Sum add(Sum sum, Words weights, Words x) { return sum + first(weights, x); }
  HFQ_INLINE static Floats finish(Sum sum) { return sum; }
};

}  // namespace

DirectLoops float_loops(const Layout& layout) {
  DirectLoops loops{};
  with_codec(layout, [&](auto codec) { loops = Loops<FloatDot<decltype(codec)>>::table(); });
  return loops;
}

}  // namespace hfq
