#include "common.h"
#if NM_ARM
#define KERNELS dotprod_kernels
#define TARGET NM_TARGET_DOTPROD
#define ARM_LEVEL 2
enum { UNSIGNED_NIBBLES = 0, INT4_GAIN = 16, BLOCK_ROWS = 16, RECORD_BYTES = 64 };
enum { DOT_ROWS = 2, DOT_VECTORS = 1 };
#include "neon.h"

/* Add an integer below 2^22 to this float's bits, and its value grows by that integer. */
#define MAGIC 0x1.8p23f

INLINE vu dot_add(vu a, vu b, vu sums) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

INLINE vu dot_lane_add(vu a, vu b, int lane, vu sums) {
#define CALL(n) __asm__("sdot %0.4s, %1.16b, %2.4b[" #n "]" : "+w"(sums) : "w"(a), "w"(b))
    WITH_LANE(lane, CALL)
#undef CALL
    return sums;
}

INLINE void dot_word(int format, int word, const int8_t *a, vu b, partial *dot) {
    dot->wide[0] = dot_lane_add(b, load(a + word / 4 * VECTOR_BYTES), word % 4, dot->wide[0]);
}
INLINE partial open_dot(int32_t start) { return (partial){{(vu)splat(MAGIC) + start}}; }
INLINE vf close_dot(partial dot) { return (vf)dot.wide[0] - MAGIC; } /* quicker than converting */

#include "kernels.h"
#endif
