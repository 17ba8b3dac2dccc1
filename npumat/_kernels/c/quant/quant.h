/* The jobs of this family. Their loops are plain, branch-free C that the compiler vectorises: once
 * for the baseline (NEON, SSE2), and once more for AVX2. */
#ifndef NPUMAT_QUANT_H
#define NPUMAT_QUANT_H

#include "common.h"

enum { BLOCK = 32, NVFP4_BLOCK = 16, NAN_SCALE = 255 };
enum { MAGNITUDE = 0x7fffffff, INFINITE = 0x7f800000, MANTISSA = 0x7fffff };
enum { FLOAT32, FLOAT16, BFLOAT16 }; /* the types of inputs and of affine scales */

/* An MX element type, as in npumat/_quant/formats.py. */
typedef struct {
    int bits, mantissa_bits, emin, emax;
    float largest;
    int fixed; /* two's complement, in 64ths */
} mx_element;

/* The arrays of npumat.backend.QuantizedRows, and the floats that they come from or go to. */
typedef struct {
    nm_array values, data, scales, zero_points, group_index;
    int value_type, scale_type, packed;
    ptrdiff_t group_size;
    mx_element element;
    int32_t carry; /* see _carry in npumat/_quant/encode_mx.py */
} quant_job;

NM_HIDDEN nm_task encode_mx_task(void), decode_mx_task(void), decode_nvfp4_task(void);
NM_HIDDEN nm_task encode_affine_task(void), decode_affine_task(void), extremes_task(void);
NM_HIDDEN nm_task decode_offset_task(void);

/* Defines name_task(), which picks the best build of `name(job, begin, end)` for this CPU. */
#define QUANT_BUILD(name, suffix, target)                                          \
    target static void name##suffix(void *job, ptrdiff_t begin, ptrdiff_t end) { \
        name(job, begin, end);                                                     \
    }
#if NM_X86
#define QUANT_TASK(name)                     \
    QUANT_BUILD(name, _baseline, )           \
    QUANT_BUILD(name, _avx2, NM_TARGET_AVX2) \
    nm_task name##_task(void) { return nm_has(NM_AVX2) ? name##_avx2 : name##_baseline; }
#else
#define QUANT_TASK(name)           \
    QUANT_BUILD(name, _baseline, ) \
    nm_task name##_task(void) { return name##_baseline; }
#endif

/* A loop of 32 that is unrolled first is no longer vectorised well. */
#define KEEP_LOOP _Pragma("GCC unroll 1")

NM_INLINE int32_t pick(int condition, int32_t yes, int32_t no) {
    return (-condition & yes) | (~-condition & no);
}

NM_INLINE float from_half(uint16_t half) {
    int32_t rest = half & 0x7fff;
    int32_t normal = (rest << 13) + pick(rest >= 0x7c00, 224 << 23, 112 << 23);
    int32_t bits = pick(rest < 0x400, nm_bits((float)rest * 0x1p-24f), normal);
    return nm_float(bits | (uint32_t)(half & 0x8000) << 16);
}

NM_INLINE float load_float(const char *place, int type) {
    if (type == FLOAT32) return *(const float *)place;
    uint16_t bits = *(const uint16_t *)place;
    return type == FLOAT16 ? from_half(bits) : nm_from_bfloat(bits);
}

NM_INLINE const char *item(const nm_array *array, ptrdiff_t row, ptrdiff_t column) {
    return (const char *)nm_row(array, row) + column * array->col_stride;
}

NM_INLINE int32_t zero_point(const quant_job *job, ptrdiff_t row, ptrdiff_t group) {
    return job->zero_points.data ? (int8_t)*item(&job->zero_points, row, group) : 0;
}

/* A row is worked through in spans that stay in the first-level cache. */
enum { SPAN = 1024 };

/* The end of the run of columns that are in `group` and lie before `stop`. */
NM_INLINE ptrdiff_t run_end(const quant_job *job, ptrdiff_t group, ptrdiff_t stop) {
    return NM_MIN((group + 1) * job->group_size, stop);
}

#endif
