/* The tiled layouts of Rockchip's NPUs. rknpu/_host/layout.py describes them. */
#ifndef NPUMAT_LAYOUT_H
#define NPUMAT_LAYOUT_H

#include "common.h"

/* Moves the corner of a C buffer into the rows of a result. */
typedef struct {
    const char *c;
    ptrdiff_t group, m, itemsize;
    char *out;
    ptrdiff_t rows, cols, row_stride;
    int add, is_float;
} unpacking;

/* Fills `job` for columns `column` to `column + width` of `out`, or sets a ValueError. */
NM_HIDDEN int plan_unpacking(unpacking *job, const nm_array *c, ptrdiff_t group, ptrdiff_t m,
                             const nm_array *out, ptrdiff_t column, ptrdiff_t width, int add,
                             int is_float);
NM_HIDDEN void unpack(const unpacking *job);

NM_HIDDEN PyObject *py_pack_a(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_pack_b(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_unpack_c(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_dispatcher(PyObject *self, PyObject *args);
NM_HIDDEN PyObject *py_run(PyObject *self, PyObject *args);

static inline int require(int holds, const char *message) {
    if (!holds) PyErr_SetString(PyExc_ValueError, message);
    return holds;
}

/* Whether `out` is exactly `rows` by `cols` elements, with no overflow on the way. */
static inline int holds_exactly(const nm_array *out, ptrdiff_t rows, ptrdiff_t cols,
                                ptrdiff_t itemsize, int nibbles) {
    ptrdiff_t bytes;
    return nm_check(out, "out", 1, -1, 1, NM_DENSE) &&
           require(itemsize == 1 || (itemsize == 2 && !nibbles), "the item size is unsupported") &&
           require(!__builtin_mul_overflow(rows, cols, &bytes) &&
                       !__builtin_mul_overflow(bytes, itemsize, &bytes) &&
                       bytes >> nibbles == out->cols,
                   "out has the wrong size");
}

/* 32 values to 16 bytes. */
NM_INLINE void pack_nibbles(char *to, const char *from) {
#if NM_ARM
    uint8x16x2_t pairs = vld2q_u8((const uint8_t *)from);
    vst1q_u8((uint8_t *)to, vsliq_n_u8(pairs.val[0], pairs.val[1], 4));
#elif NM_X86
    __m128i halves[2];
    for (int i = 0; i < 2; i++) {
        __m128i x = _mm_and_si128(_mm_loadu_si128((const __m128i *)from + i), _mm_set1_epi8(15));
        halves[i] = _mm_and_si128(_mm_or_si128(x, _mm_srli_epi16(x, 4)), _mm_set1_epi16(255));
    }
    _mm_storeu_si128((__m128i *)to, _mm_packus_epi16(halves[0], halves[1]));
#else
    for (int i = 0; i < 16; i++) to[i] = (from[2 * i] & 15) | (from[2 * i + 1] & 15) << 4;
#endif
}

#endif
