/* NEON, all but the integer dot product. */
#define LANES 4
#define PER_WORD 4
enum { UNSIGNED_B = 0, ROWS_BY_4 = 4, FEW_ROWS = 12, TILE_N = 8, TILE_VECTORS = 2 };
#include "vector.h"

/* Four bytes, each at `place` in its word: an index out of range gives zero. */
INLINE vu spread(const void *from, int place) {
    uint32_t bytes;
    memcpy(&bytes, from, 4);
    vu indices = ((vu){0, 1, 2, 3} << 8 * place) | ~(0xffu << 8 * place);
    return (vu)vqtbl1q_u8((uint8x16_t)vdupq_n_u32(bytes), (uint8x16_t)indices);
}

INLINE vu load_u8(const void *from) { return spread(from, 0); }
INLINE vi load_i8(const void *from) { return (vi)spread(from, 3) >> 24; }
INLINE vu load_u16(const void *from) { return (vu)vmovl_u16((uint16x4_t)vld1_u8(from)); }
INLINE vf load_half(const void *from) { return (vf)vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
INLINE vs load_small(const void *from) { return (vs)load(from); }
INLINE void store_i8(void *to, vi x) {
    int16x4_t words = vmovn_s32((int32x4_t)x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
    memcpy(to, &bytes, LANES);
}
INLINE void store_u16(void *to, vu x) { vst1_u8(to, (uint8x8_t)vmovn_u32((uint32x4_t)x)); }
INLINE void store_half(void *to, vf x) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32((float32x4_t)x)); }
INLINE vf multiply_add(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE vi larger(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vf minimum(vf a, vf b) { return (vf)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vu add_halves(vu x, int integers) { return x; }

INLINE vu product_add(vu a, vu b, vu sums) {
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(sums) : "w"(a), "w"(b));
    return sums;
}

/* Runs `call(N)` with `lane` as the literal that an instruction needs. */
#define WITH_LANE(lane, call)    \
    switch (lane) {              \
        case 0: call(0); break;  \
        case 1: call(1); break;  \
        case 2: call(2); break;  \
        default: call(3);        \
    }

INLINE vu product_lane_add(vu a, vu b, int lane, vu sums) {
#define CALL(n) __asm__("fmla %0.4s, %1.4s, %2.s[" #n "]" : "+w"(sums) : "w"(a), "w"(b))
    WITH_LANE(lane, CALL)
#undef CALL
    return sums;
}

INLINE vb look_up(vb table, vb indices) {
    return (vb)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

/* Twice each value is a small integer. It is looked up into the top byte of its word. */
INLINE vf fp4_table(vf scale) { return scale; }
INLINE vf fp4_values(vu codes, vf scale) {
    const int8x16_t doubled = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    int8x16_t found = vqtbl1q_s8(doubled, (uint8x16_t)(codes << 28 >> 4));
    return (vf)vcvtq_n_f32_s32((int32x4_t)found, 25) * scale;
}
