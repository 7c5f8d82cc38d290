// The products that only a bfloat16 model has, on the processor's bfloat16 instructions or on AMX.
#include "amx_int16_kernel.h"
#include "amx_kernel.h"
#include "project.h"

namespace hfq {

// With fewer tokens, VNNI multiplies int8 activations as quickly as AMX does.
constexpr int kLeastInt8Tokens = 48;

void add_bfloat16_projection(Tasks& tasks, const Projection& p, std::vector<Batch>& batches) {
  const Layout& layout = *p.weight.layout;
  if (layout.int8_activations) {
    if constexpr (kHasAmx)
      add_kernel<AmxKernel>(tasks, p, take_batches(batches, kLeastInt8Tokens), layout.rows);
  } else if constexpr (kHasAmx) {
    add_kernel_for_many<AmxKernel>(tasks, p, batches, layout.rows);
    if (!layout.exponent_bits && layout.group_size >= AmxInt16Kernel::kLeastGroup)
      add_kernel_for_many<AmxInt16Kernel>(tasks, p, batches, layout.rows);
  } else if constexpr (kHasBfloat16) {
    add_kernel_for_many<WideFloatKernel<Bfloat16Operands>>(tasks, p, batches, layout.rows);
  }
}

}  // namespace hfq
