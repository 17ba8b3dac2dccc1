/* bfloat16 by bfloat16, two products to a word: on AMD's AVX-512 twice as fast as widening them.
 * The instruction flushes subnormal inputs and sums, so it is used only where every value is zero
 * or at least 2^-56. Then every product, and so every sum, is a multiple of 2^-126. */
#if LANES == 16 && __GNUC__ >= 11

typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES)));

/* The lanes whose magnitude is above zero and below 2^-56. */
INLINE __mmask32 small_halves(vu x) {
    halves less_one = ((halves)x & 0x7fff) - 1;
    return _mm512_cmplt_epu16_mask((__m512i)less_one, _mm512_set1_epi16(((127 - 56) << 7) - 1));
}

INLINE int has_small_pairs(const vu *x, ptrdiff_t count) {
    __mmask32 found = 0;
    for (ptrdiff_t i = 0; i < count; i++) found |= small_halves(x[i]);
    return found != 0;
}

/* Whether this CPU gains by it, and float32 `a` holds only such bfloat16 values. */
APART int suits_pairs(const nm_array *a) {
    if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_is("amd")) return 0;
    for (ptrdiff_t row = 0; row < a->rows; row++) {
        const float *x = nm_row(a, row);
        __mmask32 found = 0;
        for (ptrdiff_t k = 0; k < a->cols; k += LANES) {
            vu words = k + LANES <= a->cols ? load(x + k)
                                            : (vu)load_last_floats(FLOAT32, x + k, a->cols - k);
            found |= small_halves(words) | _mm512_test_epi16_mask((__m512i)words,
                                                                  (__m512i)splat_word(0xffff));
        }
        if (found) return 0;
    }
    return 1;
}

INLINE vu pairs_add(vu a, vu b, vu sums) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
}

#else
INLINE int suits_pairs(const nm_array *a) { return 0; }
INLINE int has_small_pairs(const vu *x, ptrdiff_t count) { return 0; }
INLINE vu pairs_add(vu a, vu b, vu sums) { return sums; }
#endif
