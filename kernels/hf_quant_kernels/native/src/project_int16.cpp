// The kernels for 16-bit activations, in a file of their own so that they compile beside the
// others.
#include "amx_int16_kernel.h"
#include "project.h"

namespace hfq {

void add_int16_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches) {
  with_codec(*p.weight.layout, [&](auto codec) {
    using C = decltype(codec);
    const int64_t rows = p.weight.layout->rows;
    if constexpr (kHasAmx && !C::kIsFloat) {
      if (p.weight.layout->group_size >= AmxInt16Kernel<C>::kLeastGroup)
        batches = add_wide_kernel<AmxInt16Kernel<C>>(tasks, p, batches, rows);
    }
    if constexpr (kHasInt16Kernels && !C::kIsFloat)
      add_kernel<Int16Kernel<C>>(tasks, p, std::move(batches), rows);
  });
}

}  // namespace hfq
