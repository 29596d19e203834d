// Which builds of the kernels this processor can run.
#include "ops.h"

#if defined(__x86_64__)
#include <cpuid.h>

const char* ls_instruction_sets(void) {
  // The builtin also checks that the system saves the wide registers; not every compiler has it for the other two.
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
  const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c)) return "portable";
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")))
    return avx_vnni ? "portable avx2 avx2_vnni" : "portable avx2";
  if (!__builtin_cpu_supports("avx512vnni")) return "portable avx2 avx512";
  return avx_vnni ? "portable avx2 avx2_vnni avx512 avx512_vnni" : "portable avx2 avx512 avx512_vnni";
}

#else

const char* ls_instruction_sets(void) { return "portable"; }

#endif
