#include "common.h"
#if NM_ARM
#define KERNELS dotprod_kernels
#define TARGET NM_TARGET_DOTPROD
#define ARM_LEVEL 2
#include "neon.h"

INLINE vu dot_add(vu a, vu b, vu sums) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

#include "kernels.h"
#endif
