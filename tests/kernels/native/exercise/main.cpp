// Runs every native kernel on ragged shapes, in allocations of exactly the stated size, and
// compares it with scalar code. It needs no Python, so it runs under sanitizers and emulators.
#include "checks.h"

int main() {
  hfq_processor_has("amx-tile");  // asks Linux for the use of AMX
  check_products();
  check_blocks();
  std::printf("%d checks passed on %d lanes\n", checks, hfq::kLanes);
}
