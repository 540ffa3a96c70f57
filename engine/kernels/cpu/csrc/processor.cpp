// Says which instruction sets this processor runs. It is a library of its own, so that it can be
// asked before any kernels are loaded, and whichever of them were built.
#include <cstring>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

extern "C" __attribute__((visibility("default"))) int td_supports(const char* name) {
  auto is = [&](const char* other) { return !std::strcmp(name, other); };
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  unsigned eax = 0, unused;
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  if (is("avx2")) return avx2;
  if (is("avx_vnni")) return avx2 && eax >> 4 & 1;
  if (is("avx512")) return avx512;
  if (is("avx512_vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (is("neon_dot")) return getauxval(AT_HWCAP) >> 20 & 1;
  if (is("neon_i8mm")) return td_supports("neon_dot") && getauxval(AT_HWCAP2) >> 13 & 1;
#elif defined(__aarch64__) && defined(__APPLE__)
  int has_i8mm = 0;
  size_t size = sizeof has_i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
  if (is("neon_dot")) return true;
  if (is("neon_i8mm")) return has_i8mm;
#endif
  return is("portable");
}
