/* Reads a row of B a step at a time. A step gives two vectors of words: float32 weights, or
 * integers for dot_add. Four-bit formats give the even elements and then the odd ones, and
 * pack_a orders A to match. */

enum { STEP_WORDS = 2 * LANES, WINDOW = 32 };

INLINE int per_word(int format) { return is_integer(format) ? PER_WORD : format == PAIRS ? 2 : 1; }
INLINE int step_length(int format) { return STEP_WORDS * per_word(format); }
INLINE int step_bytes(int format) { return step_length(format) * bits_of(format) / 8; }

INLINE ptrdiff_t steps_per_group(const product *p, int format) {
    if (format == FP4 || format == MINIFLOAT) return MX_GROUP / STEP_WORDS;
    if (format == NVFP4) return NM_CEIL_DIV(HALF_GROUP, STEP_WORDS);
    return NM_CEIL_DIV(p->group_size, step_length(format));
}

/* The scales, and the zero points or offsets, of up to WINDOW groups of a row. */
typedef struct {
    float scale[WINDOW], zero[WINDOW];
} window;

INLINE vf load_scales(int type, const void *from) {
    if (type < E8M0) return load_floats(type, from);
    vf power = (vf)larger((vi)(load_u8(from) << 23), (vi)splat(0x1p-127f));
    power = multiply_add(power, splat(0), power); /* 255 has become inf, and stands for NaN */
    return type == E8M0 ? power : power * 0x1p-6f;
}

/* A vector's worth of `row` from `first`: in place if it is inside the array, else gathered. */
INLINE const void *items(const nm_array *x, ptrdiff_t row, ptrdiff_t first, char *spare) {
    const char *from = (char *)nm_row(x, row) + first * x->col_stride;
    ptrdiff_t count = NM_MIN(LANES, x->cols - first);
    int dense = x->row_stride == x->cols * x->itemsize;
    ptrdiff_t readable = dense ? (x->rows - row) * x->cols - first : count;
    if (readable >= LANES && x->col_stride == x->itemsize) return from;
    store(spare, (vu){0});
    for (ptrdiff_t i = 0; i < count; i++, from += x->col_stride) {
        if (x->itemsize == 1) spare[i] = *from;
        if (x->itemsize == 2) memcpy(spare + 2 * i, from, 2);
        if (x->itemsize == 4) memcpy(spare + 4 * i, from, 4);
    }
    return spare;
}

APART void fill_window(const product *p, ptrdiff_t row, ptrdiff_t first, ptrdiff_t count,
                       window *w) {
    char spare[VECTOR_BYTES];
    count = NM_MIN(count, p->scales.cols - first);
    for (ptrdiff_t i = 0; i < count; i += LANES) {
        vf scale = load_scales(p->scale_type, items(&p->scales, row, first + i, spare)), zero = {0};
        if (p->zero_points.data) {
            const void *from = items(&p->zero_points, row, first + i, spare);
            zero = load_floats(has_offsets(p->format) ? p->scale_type : INT8, from);
        }
        store(w->scale + i, (vu)scale);
        store(w->zero + i, (vu)zero);
    }
}

/* One group's scale and zero point or offset, in the form that `decode` wants. An affine group
 * that is `unscaled` gives code - zero point. */
typedef struct {
    vf scale, zero, odd_zero, table;
} group;

INLINE group open_group(int format, const window *w, ptrdiff_t index, int unscaled) {
    group g = {0};
    if (!is_scaled(format)) return g;
    g.scale = splat(unscaled ? 1 : w->scale[index]);
    g.zero = splat(w->zero[index]);
    if (is_fp4(format)) g.table = fp4_table(g.scale);
    if (format == OFFSET4) g.table = multiply_add(to_float((vi)lane_numbers()), g.scale, g.zero);
    if (format != AFFINE4) return g;
#if LANES == 16
    g.table = ((vf){0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1} - g.zero) * g.scale;
#endif
    g.odd_zero = g.zero + (0x1p19f + 8);
    g.zero += 0x1p23f + 8;
    return g;
}

INLINE void int4_values(vu bytes, group g, vu out[2]) {
#if LANES == 16 /* a vector holds all 16 values, as it does for FP4 */
    out[0] = (vu)fp4_values(bytes, g.table);
    out[1] = (vu)fp4_values(bytes >> 4, g.table);
#else /* Each nibble, as code + 8, becomes the units of a float of 2^23 or of 2^19. */
    vu both = bytes ^ 0x4b000088;
    out[0] = (vu)(((vf)(both & 0x4b00000f) - g.zero) * g.scale);
    out[1] = (vu)(((vf)(both & 0x490000f0) - g.odd_zero) * g.scale);
#endif
}

INLINE void offset4_values(vu bytes, group g, vu out[2]) {
#if LANES == 16
    int4_values(bytes, g, out);
#else
    out[0] = (vu)multiply_add(to_float((vi)bytes & 0x0f), g.scale, g.zero);
    out[1] = (vu)multiply_add(to_float((vi)bytes >> 4), g.scale, g.zero);
#endif
}

INLINE vf minifloat_values(vu codes, minifloat f) {
    int width = f.exponent_bits + f.mantissa_bits, bias = (1 << (f.exponent_bits - 1)) - 1;
    vu magnitude = codes & ((1u << width) - 1);
    vf as_normal = (vf)((magnitude << (23 - f.mantissa_bits)) + ((127u - bias) << 23));
    vf least_normal = (vf)splat_word((128u - bias) << 23);
    vf value = minimum(as_normal, multiply_add(as_normal, splat(2), -least_normal));
    vu special = (vu)((vi)magnitude > f.largest) & 0x7f800000;
    return (vf)((vu)value | special | (codes << (31 - width) & 0x80000000));
}

INLINE void decode(int format, minifloat f, const char *from, group g, vu out[2]) {
    if (format == AFFINE4) {
        int4_values(load_u8(from), g, out);
    } else if (format == OFFSET4) {
        offset4_values(load_u8(from), g, out);
    } else if (is_fp4(format)) {
        vu bytes = load_u8(from);
        out[0] = (vu)fp4_values(bytes, g.table);
        out[1] = (vu)fp4_values(bytes >> 4, g.table);
    } else if (format == INT4) {
        vs bytes = load_small(from);
        out[0] = (vu)(((bytes & 15) ^ 8) - 8);
        out[1] = (vu)(bytes >> 4);
#if ARM_LEVEL >= 1
    } else if (format == FLOAT16) {
        float16x8_t halves = (float16x8_t)load(from);
        out[0] = (vu)vcvt_f32_f16(vget_low_f16(halves));
        out[1] = (vu)vcvt_high_f32_f16(halves);
#endif
    } else {
        UNROLLED for (int i = 0; i < 2; i++, from += step_bytes(format) / 2) {
            if (format == INT8)
                out[i] = (vu)load_small(from);
            else if (format == PAIRS)
                out[i] = load(from);
            else if (format == AFFINE8)
                out[i] = (vu)((to_float(load_i8(from)) - g.zero) * g.scale);
            else if (format == OFFSET8)
                out[i] = (vu)multiply_add(to_float((vi)load_u8(from)), g.scale, g.zero);
            else if (format == MINIFLOAT)
                out[i] = (vu)(minifloat_values(load_u8(from), f) * g.scale);
            else
                out[i] = (vu)load_floats(format, from);
        }
    }
    if (is_integer(format) && UNSIGNED_B) out[0] ^= 0x80808080, out[1] ^= 0x80808080;
}

/* The ragged last step of a row. Floats after K are zero; integers there meet A's zeros. */
APART void decode_last(const product *p, ptrdiff_t row, vu out[2]) {
    int format = p->format;
    ptrdiff_t step = p->a.cols / step_length(format), count = p->a.cols % step_length(format);
    char padded[2 * VECTOR_BYTES] = {0};
    window w;
    memcpy(padded, (char *)nm_row(&p->b, row) + step * step_bytes(format),
           NM_CEIL_DIV(count * bits_of(format), 8));
    if (is_scaled(format)) fill_window(p, row, p->scales.cols - 1, 1, &w);
    decode(format, p->element, padded, open_group(format, &w, 0, 0), out);
    if (!is_scaled(format)) return;
    for (ptrdiff_t i = count; i < STEP_WORDS; i++) {
        if (bits_of(format) == 4)
            out[i % 2][i / 2] = 0;
        else
            out[i / LANES][i % LANES] = 0;
    }
}

INLINE void pack_step(int format, const void *restrict from, void *restrict to) {
    const uint32_t *words = from;
    const int8_t *bytes = from;
    enum { HALF = LANES * PER_WORD };
    if (format == INT8) {
        store(to, (vu)load_small(bytes));
        store((vu *)to + 1, (vu)load_small(bytes + HALF));
    } else if (format == INT4) {
        small dealt[2 * HALF];
        for (int i = 0; i < HALF; i++) dealt[i] = bytes[2 * i], dealt[HALF + i] = bytes[2 * i + 1];
        memcpy(to, dealt, sizeof dealt);
    } else if (format == PAIRS) {
        for (int i = 0; i < 4 * LANES; i += LANES)
            store_u16((uint16_t *)to + i, load(words + i) >> 16);
    } else if (bits_of(format) == 4) {
        uint32_t *even = to, *odd = even + LANES;
        for (int i = 0; i < LANES; i++) even[i] = words[2 * i], odd[i] = words[2 * i + 1];
    } else {
        store(to, load(words));
        store((vu *)to + 1, load(words + LANES));
    }
}

/* Writes `steps` steps of a row of A, from step `first`, as words. */
APART void pack_a(const product *p, ptrdiff_t row, ptrdiff_t first, ptrdiff_t steps, uint32_t *to) {
    ptrdiff_t bytes = step_length(p->format) * p->a.itemsize;
    ptrdiff_t left = p->a.cols * p->a.itemsize - first * bytes;
    const char *from = (char *)nm_row(&p->a, row) + first * bytes;
    for (; steps && left >= bytes; steps--, left -= bytes, from += bytes, to += STEP_WORDS)
        pack_step(p->format, from, to);
    if (!steps) return;
    uint32_t padded[2 * STEP_WORDS] = {0};
    memcpy(padded, from, left);
    pack_step(p->format, padded, to);
}

/* What a row's sums start from: it takes out the 128 that was added to B. */
APART uint32_t first_sum(const product *p, ptrdiff_t row) {
    if (!(UNSIGNED_B && is_integer(p->format))) return 0;
    const int8_t *a = nm_row(&p->a, row);
    ptrdiff_t k = 0;
    vu sums = {0};
    for (; k + VECTOR_BYTES <= p->a.cols; k += VECTOR_BYTES)
        sums = dot_add(load(a + k), splat_word(0x01010101), sums);
    uint32_t sum = total(sums, 1);
    for (; k < p->a.cols; k++) sum += a[k];
    return sum * -128u;
}

/* A product in progress: some rows of A, packed. */
typedef struct {
    const product *p;
    ptrdiff_t top, rows, steps;
    uint32_t *a, *first_sums;
    int scale_late; /* whether scales may be applied to sums, which then cannot overflow */
    _Atomic int *too_small; /* set if PAIRS meets a weight that it might flush */
} job;

/* Runs `call(FORMAT)` with the format as a constant, so that each gets its own loop. */
#define WITH_FORMAT(format, call)            \
    switch (format) {                        \
        case FLOAT32: call(FLOAT32); break;  \
        case FLOAT16: call(FLOAT16); break;  \
        case BFLOAT16: call(BFLOAT16); break; \
        case AFFINE8: call(AFFINE8); break;  \
        case AFFINE4: call(AFFINE4); break;  \
        case OFFSET8: call(OFFSET8); break;  \
        case OFFSET4: call(OFFSET4); break;  \
        case FP4: call(FP4); break;          \
        case NVFP4: if (LANES < 16) call(NVFP4); break; \
        case MINIFLOAT: call(MINIFLOAT); break; \
        case INT8: call(INT8); break;        \
        default: call(INT4);                 \
    }
