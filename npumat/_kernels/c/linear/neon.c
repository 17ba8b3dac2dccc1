#include "common.h"
#if NM_ARM
#define KERNELS neon_kernels
#define TARGET
#define ARM_LEVEL 1
#include "neon.h"

INLINE vu dot_add(vu a, vu b, vu sums) {
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
    int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y)), high = vmull_high_s8(x, y);
    return sums + (vu)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}

#include "kernels.h"
#endif
