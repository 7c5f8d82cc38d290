// Which builds this machine can run. Only the baseline build's answer is ever asked for.
#include <cstring>

#include "api.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

int32_t hfq_interface_version() { return 2; }

int32_t hfq_supports(const char* build) {
  auto is = [&](const char* name) { return std::strcmp(build, name) == 0; };
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which older compilers cannot ask about.
  if (is("avx2")) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  // Intel's processors have this instruction too, but it has been timed on AMD's alone.
  if (is("avx512_bf16"))
    return hfq_supports("avx512") && __builtin_cpu_supports("avx512bf16") &&
           __builtin_cpu_is("amd");
  if (is("avx512")) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (is("neon_dot")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (is("neon_dot")) return true;
#endif
  return is("baseline");
}
