/* The scales, the bias and the rounding, a row of a tile at a time while it is in the cache. */
#include "layout.h"

NM_INLINE void scale_row(char *restrict sums, ptrdiff_t count, int is_float, float factor,
                         const float *restrict columns, const float *restrict bias) {
    for (ptrdiff_t i = 0; i < count; i++) {
        int32_t word;
        memcpy(&word, sums + 4 * i, 4);
        float x = (is_float ? nm_float(word) : (float)word) * factor;
        if (columns) x *= columns[i];
        if (bias) x += bias[i];
        memcpy(sums + 4 * i, &x, 4);
    }
}

NM_INLINE void round_to_bfloats(uint16_t *restrict to, const float *restrict x, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count; i++) {
        uint32_t bits = nm_bits(x[i]);
        to[i] = (x[i] != x[i] ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

/* Each rounds all the whole vectors of a row to float16, and returns how many values that is. */
#if NM_X86
NM_TARGET_AVX2 static ptrdiff_t round_vectors(uint16_t *to, const float *x, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i + 8 <= count; i += 8)
        _mm_storeu_si128((__m128i *)(to + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(x + i), _MM_FROUND_TO_NEAREST_INT));
    return count / 8 * 8;
}
#elif NM_ARM
static ptrdiff_t round_vectors(uint16_t *to, const float *x, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i + 4 <= count; i += 4)
        vst1_u16(to + i, vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32(x + i))));
    return count / 4 * 4;
}
#else
static ptrdiff_t round_vectors(uint16_t *to, const float *x, ptrdiff_t count) { return 0; }
#endif

NM_INLINE void scale_rows(const unpacking *job, const scaling *by, int has_vectors) {
    for (ptrdiff_t i = 0; i < job->rows; i++) {
        char *sums = job->out + i * job->row_stride;
        scale_row(sums, job->cols, job->is_float, by->rows ? by->rows[i] : 1, by->columns,
                  by->bias);
        if (!by->rounded) continue;
        uint16_t *to = (uint16_t *)(by->rounded + i * by->rounded_stride);
        const float *x = (float *)sums;
        if (by->is_bfloat) {
            round_to_bfloats(to, x, job->cols);
        } else {
            ptrdiff_t n = has_vectors ? round_vectors(to, x, job->cols) : 0;
            for (; n < job->cols; n++) to[n] = nm_to_half(x[n]);
        }
    }
}

#if NM_X86
NM_TARGET_AVX2 static void scale_avx2(const unpacking *job, const scaling *by) {
    scale_rows(job, by, 1);
}
#endif

void scale(const unpacking *job, const scaling *by) {
#if NM_X86
    if (nm_has(NM_AVX2)) return scale_avx2(job, by);
#endif
    scale_rows(job, by, NM_ARM);
}
