// The kernels of int16_kernel.h, in a file of their own so that they compile beside the others.
#include "int16_kernel.h"
#include "project.h"

namespace hfq {

void add_int16_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches) {
  with_codec(*p.weight.layout, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (kHasInt16Kernels && !C::kIsFloat)
      add_kernel<Int16Kernel<C>>(tasks, p, std::move(batches), p.weight.layout->rows);
  });
}

}  // namespace hfq
