#include "common.h"
#if NM_ARM
#define KERNELS neon_kernels
#define TARGET
#define ARM_LEVEL 1
enum { UNSIGNED_NIBBLES = 0, INT4_GAIN = 1, BLOCK_ROWS = 16, RECORD_BYTES = 32 };
enum { DOT_ROWS = 2, DOT_VECTORS = 1 };
#include "neon.h"

INLINE vu dot_add(vu a, vu b, vu sums) {
    int8x16_t x = (int8x16_t)a, y = (int8x16_t)b;
    int16x8_t low = vmull_s8(vget_low_s8(x), vget_low_s8(y)), high = vmull_high_s8(x, y);
    return sums + (vu)vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(high));
}

INLINE vu dot_lane_add(vu a, vu b, int lane, vu sums) {
    return dot_add(a, splat_word(b[lane]), sums);
}

/* The 16-bit sums of the widening products have room for two words of int8, or all of 4 bits.
 * NVFP4's are closed halfway. */
INLINE void dot_word(int format, int word, const int8_t *a, vu b, partial *dot) {
    const int run = bits_of(format) == 8 ? 2 : format == NVFP4 ? 4 : 8;
    int8x16_t x = (int8x16_t)splat_word_of(a, word), y = (int8x16_t)b;
    int16x8_t low = (int16x8_t)dot->narrow[0], high = (int16x8_t)dot->narrow[1];
    if (word % run) {
        low = vmlal_s8(low, vget_low_s8(x), vget_low_s8(y)), high = vmlal_high_s8(high, x, y);
    } else {
        low = vmull_s8(vget_low_s8(x), vget_low_s8(y)), high = vmull_high_s8(x, y);
    }
    dot->narrow[0] = (vu)low, dot->narrow[1] = (vu)high;
    if (word % run < run - 1) return;
    dot->wide[0] = (vu)vpadalq_s16((int32x4_t)dot->wide[0], low);
    dot->wide[1] = (vu)vpadalq_s16((int32x4_t)dot->wide[1], high);
}
INLINE partial open_dot(int32_t start) { /* two lanes make up each column */
    vu first_lanes = {start, 0, start, 0};
    return (partial){{first_lanes, first_lanes}};
}
INLINE vf close_dot(partial dot) {
    return to_float((vi)vpaddq_s32((int32x4_t)dot.wide[0], (int32x4_t)dot.wide[1]));
}

#include "kernels.h"
#endif
