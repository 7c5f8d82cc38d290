// The direct kernel's loops for float activations.
#include "direct_loops.h"

namespace hfq {

DirectLoops float_loops(const Layout& layout) {
  DirectLoops loops{};
  with_codec(layout, [&](auto codec) { loops = Loops<FloatDot<decltype(codec)>>::table(); });
  return loops;
}

}  // namespace hfq
