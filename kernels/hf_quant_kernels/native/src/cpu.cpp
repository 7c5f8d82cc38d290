// What the library tells Python about itself and about the processor.
#include <cstring>

#include "block_api.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// Linux kills a process that uses AMX without having asked. The permission covers all its threads.
[[maybe_unused]] static bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr long kArchPrctl = 158, kRequestPermission = 0x1023, kTileData = 18;
  return syscall(kArchPrctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

int32_t hfq_interface_version() { return 7; }

int64_t hfq_size_of(const char* name) {
#define HFQ_STRUCT(type) \
  if (std::strcmp(name, #type) == 0) return sizeof(type)
  HFQ_STRUCT(Layout);
  HFQ_STRUCT(Weight);
  HFQ_STRUCT(Product);
  HFQ_STRUCT(ExpertsBlock);
  HFQ_STRUCT(GroupedMatmul);
  HFQ_STRUCT(GridSearch);
  HFQ_STRUCT(Values);
  HFQ_STRUCT(Strided);
  HFQ_STRUCT(Matrix);
  HFQ_STRUCT(Norm);
  HFQ_STRUCT(Mlp);
  HFQ_STRUCT(Router);
  HFQ_STRUCT(Moe);
  HFQ_STRUCT(Heads);
  HFQ_STRUCT(Scoring);
  HFQ_STRUCT(Layer);
  HFQ_STRUCT(Positions);
  HFQ_STRUCT(CodedSpan);
  HFQ_STRUCT(LayerCache);
  HFQ_STRUCT(Rows);
#undef HFQ_STRUCT
  return -1;
}

int32_t hfq_has_openmp() {
#if defined(_OPENMP)
  return true;
#else
  return false;
#endif
}

int32_t hfq_processor_has(const char* feature) {
  [[maybe_unused]] auto is = [&](const char* name) { return std::strcmp(feature, name) == 0; };
#if defined(__x86_64__)
  // The builtin also checks that the operating system saves the feature's registers.
#define HFQ_FEATURE(name) \
  if (is(name)) return __builtin_cpu_supports(name) != 0
  HFQ_FEATURE("avx2");
  HFQ_FEATURE("fma");
  HFQ_FEATURE("avx512f");
  HFQ_FEATURE("avx512bw");
  HFQ_FEATURE("avx512dq");
  HFQ_FEATURE("avx512vl");
  HFQ_FEATURE("avx512vnni");
#undef HFQ_FEATURE
  // Older compilers, such as GCC 9, reject the names below in the builtin, so ask CPUID.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  if (is("f16c"))
    return __builtin_cpu_supports("avx") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx >> 29 & 1;
  if (is("avx512bf16")) {
    // Leaf 7 gives the number of its last subleaf in EAX, and subleaf 1 has the flag.
    return __builtin_cpu_supports("avx512f") && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
  }
  if (const int bit = is("amx-bf16") ? 22 : is("amx-tile") ? 24 : is("amx-int8") ? 25 : 0)
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx >> bit & 1 && request_amx();
  if (is("amd")) return __builtin_cpu_is("amd") != 0;
#elif defined(__aarch64__) && defined(__linux__)
  if (is("dotprod")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (is("dotprod")) return true;
#endif
  return -1;
}
