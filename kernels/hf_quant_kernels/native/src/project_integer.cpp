// The products that multiply integers, which differ between processors with and without VNNI.
#include "direct_loops.h"
#include "integer_dots.h"
#include "project.h"
#include "w8a8_kernel.h"
#include "wide_integer_kernel.h"

namespace hfq {

DirectLoops pair_loops(const Layout& layout) {
  DirectLoops loops{};
  with_codec(layout, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (kHasPairDots && C::kHasPairs) loops = Loops<PairDot<C>>::table();
  });
  return loops;
}

DirectLoops int8_loops(const Layout& layout) {
  DirectLoops loops{};
  with_codec(layout, [&](auto codec) {
    using C = decltype(codec);
    if constexpr (!C::kIsFloat) loops = Loops<Int8Dot<C>>::table();
  });
  return loops;
}

void add_w8a8_projection(Tasks& tasks, const Projection& p, std::vector<Batch> batches) {
  const int64_t rows = p.weight.layout->rows;
  if constexpr (kHasWideByteKernels)
    add_kernel_for_many<W8A8Kernel<WideInt8Matmul>>(tasks, p, batches, rows);
  add_kernel<W8A8Kernel<Int8Matmul>>(tasks, p, std::move(batches), rows);
}

void add_wide_int8_projection(Tasks& tasks, const Projection& p, std::vector<Batch>& batches) {
  if constexpr (kHasWideByteKernels)
    add_kernel_for_many<WideIntegerKernel>(tasks, p, batches, p.weight.layout->rows);
}

}  // namespace hfq
