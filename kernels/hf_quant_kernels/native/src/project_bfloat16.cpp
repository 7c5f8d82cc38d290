// The products that only a bfloat16 model has, on the processor's bfloat16 instructions or on AMX.
#include "amx_int16_kernel.h"
#include "amx_kernel.h"
#include "direct_kernel.h"
#include "project.h"

namespace hfq {

// With fewer tokens, VNNI multiplies int8 activations as quickly as AMX does.
constexpr int kLeastInt8Tokens = 48;
// With fewer tokens, the direct kernel's 16-bit integers beat the bfloat16 instructions.
constexpr int kLeastOverPairs = 23;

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
    using Kernel = WideFloatKernel<Bfloat16Operands>;
    const int least = pair_loops(layout).for_any_tokens ? kLeastOverPairs : Kernel::kLeastTokens;
    add_kernel<Kernel>(tasks, p, take_batches(batches, least), layout.rows);
  }
}

}  // namespace hfq
