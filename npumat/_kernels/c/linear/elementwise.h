/* The kernels of elementwise.py, a row at a time. */

enum { INFINITE = 0x7f800000 };

INLINE vi magnitude_bits(vf x) { return (vi)x & 0x7fffffff; }

/* Returns the lanes in which float16 made a finite value infinite. */
INLINE vi store_floats(int format, void *to, vf x) {
    vu bits = (vu)x;
    if (format == FLOAT16) {
        store_half(to, x);
        return (magnitude_bits(x) >= (int32_t)nm_bits(65520.0f)) & (magnitude_bits(x) < INFINITE);
    }
    if (format == FLOAT32) {
        store(to, bits);
    } else {
        vu rounded = bits + 0x7fff + (bits >> 16 & 1);
        store_u16(to, pick(magnitude_bits(x) > INFINITE, bits | 0x400000, rounded) >> 16);
    }
    return (vi){0};
}

INLINE int convert_floats(int from, int to, const char *src, char *dst, ptrdiff_t count) {
    const int in = bits_of(from) / 8, out = bits_of(to) / 8;
    vi overflowed = {0};
    for (; count >= LANES; count -= LANES, src += LANES * in, dst += LANES * out)
        overflowed |= store_floats(to, dst, load_floats(from, src));
    if (count) {
        char last[VECTOR_BYTES];
        overflowed |= store_floats(to, last, load_last_floats(from, src, count));
        memcpy(dst, last, count * out);
    }
    return to == FLOAT16 && total((vu)overflowed, 1);
}

APART int convert_run(int from, int to, const char *src, char *dst, ptrdiff_t count) {
#define PAIR(FROM, TO) \
    if (from == FROM && to == TO) return convert_floats(FROM, TO, src, dst, count)
    PAIR(FLOAT16, FLOAT32);
    PAIR(BFLOAT16, FLOAT32);
    PAIR(FLOAT32, FLOAT16);
    PAIR(FLOAT32, BFLOAT16);
    PAIR(BFLOAT16, FLOAT16);
    return convert_floats(FLOAT16, BFLOAT16, src, dst, count);
#undef PAIR
}

/* The bits of the largest magnitude, which order NaN above inf. */
INLINE int32_t peak_bits(int format, const char *x, ptrdiff_t count) {
    const int bytes = LANES * bits_of(format) / 8;
    vi peaks = {0};
    for (; count >= LANES; count -= LANES, x += bytes)
        peaks = larger(peaks, magnitude_bits(load_floats(format, x)));
    if (count) peaks = larger(peaks, magnitude_bits(load_last_floats(format, x, count)));
    int32_t peak = 0;
    for (int i = 0; i < LANES; i++) peak = NM_MAX(peak, peaks[i]);
    return peak;
}

/* Adding 1.5 * 2^23 rounds to an integer, ties to even, and leaves it in the low bits. */
INLINE vi rounded(vf x) { return (vi)(x + 0x1.8p23f) - (int32_t)nm_bits(0x1.8p23f); }

/* A `short_scale` has eight significant bits, as elementwise.py explains. */
INLINE float quantize_row(int format, const char *x, int8_t *codes, ptrdiff_t count,
                          int short_scale) {
    int32_t bits = peak_bits(format, x, count);
    if (bits == 0 || bits >= INFINITE) {
        memset(codes, 0, count);
        return bits ? __builtin_nanf("") : 1;
    }
    float peak = nm_float(bits), scale = peak / 127;
    if (scale < 0x1p-126f && scale * 127.0 < peak) scale = nm_float(nm_bits(scale) + 1);
    if (short_scale && scale >= 0x1p-126f) scale = nm_float((nm_bits(scale) + 0x8000) & ~0xffffu);
    for (; count >= LANES; count -= LANES, x += LANES * bits_of(format) / 8, codes += LANES)
        store_i8(codes, rounded(load_floats(format, x) / scale));
    if (count) {
        int8_t last[LANES];
        store_i8(last, rounded(load_last_floats(format, x, count) / scale));
        memcpy(codes, last, count);
    }
    return scale;
}

APART void quantize_rows(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const quantization *q = context;
    for (ptrdiff_t i = begin; i < end; i++) {
        const char *x = nm_row(&q->x, i);
        int8_t *codes = nm_row(&q->codes, i);
        float *scale = (float *)q->scales.data + i;
        if (q->format == FLOAT32) *scale = quantize_row(FLOAT32, x, codes, q->x.cols, 0);
        if (q->format == FLOAT16) *scale = quantize_row(FLOAT16, x, codes, q->x.cols, 0);
        if (q->format == BFLOAT16) *scale = quantize_row(BFLOAT16, x, codes, q->x.cols, 0);
    }
}
