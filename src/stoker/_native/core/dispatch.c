/* The choice between the AVX2 kernels and the plain ones. */
#include "core.h"

#if HAS_AVX2_KERNELS
#include <cpuid.h>

static int has_avx2(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_FMA)) return 0;
    /* The operating system must also save the wide registers. */
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & 6) != 6 || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return 0;
    return (b & bit_AVX2) && (b & bit_BMI2);
}
#else
static int has_avx2(void) { return 0; }
#endif

int use_avx2;

int stoker_dispatch(int wanted) { return use_avx2 = wanted && has_avx2(); }
