/* The operands of a product in blocks (block_product.h), and rounding A to its int8 blocks.
 *
 * B is panels of PANEL columns: [panel][block of K][vector of columns][word][lane]. A word has
 * four int8 codes of one column, or eight 4-bit ones as they are stored. Scales, zero points and
 * offsets are [panel][group][PANEL]. Groups that are half a block are padded to an even number. */

enum { BLOCK_DOTS = BLOCK / 4, PANEL_VECTORS = PANEL / LANES };

/* What a block of B has besides a scale. With HALVES, that is a second scale, for its second half. */
enum { SYMMETRIC, ZERO_POINTS, OFFSETS, HALVES };

/* A is tiles of up to BLOCK_ROWS rows. Each block of a tile has these arrays, of an item a row. */
typedef struct {
    int8_t (*codes)[RECORD_BYTES];
    float *scales;
    union {
        float *totals;          /* the sum of the values for OFFSETS, and minus it for ZERO_POINTS */
        int32_t *second_starts; /* for HALVES */
    };
    int32_t *starts; /* what a dot product starts from: it takes out B's code_offset */
} a_block;

INLINE ptrdiff_t a_block_bytes(ptrdiff_t rows) { return rows * (RECORD_BYTES + 12); }

INLINE a_block a_block_at(char *at, ptrdiff_t rows) {
    float *scales = (float *)(at + rows * RECORD_BYTES);
    return (a_block){(void *)at, scales, {scales + rows}, (int32_t *)(scales + 2 * rows)};
}

/* The dot product sees a weight's code times `code_gain`, plus `code_offset`. */
INLINE int code_gain(int format) { return is_fp4(format) ? 2 : format == AFFINE4 ? INT4_GAIN : 1; }
INLINE int code_offset(int format) {
    if (format == AFFINE8) return UNSIGNED_B ? 128 : 0;
    if (format == OFFSET8) return UNSIGNED_B ? 0 : -128;
    return !UNSIGNED_NIBBLES || format == OFFSET4 ? 0 : is_fp4(format) ? 12 : 8;
}

/* One block of one vector of columns, a byte to a code. A 4-bit word gives two: its even elements,
 * and then its odd ones. */
INLINE void unpack_block(int format, const char *from, vu out[BLOCK_DOTS]) {
    static const int8_t doubled[64] = {
#define FP4_VALUES 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
        FP4_VALUES, FP4_VALUES, FP4_VALUES, FP4_VALUES
#undef FP4_VALUES
    };
    const vb table = (vb)load(doubled) + (uint8_t)code_offset(FP4);
    vu stored[4] = {0};
    if (bits_of(format) == 4) load_four(from, stored);
    UNROLLED for (int i = 0; i < bits_of(format); i++) {
        vu x = bits_of(format) == 8 ? load(from + i * VECTOR_BYTES) : stored[i];
        vu *pair = out + 2 * i % BLOCK_DOTS;
        if (bits_of(format) == 8) {
            out[i] = code_offset(format) ? x ^ 0x80808080 : x;
        } else if (format == OFFSET4) {
            pair[0] = x & 0x0f0f0f0f;
            pair[1] = (vu)((vb)x >> 4);
        } else if (is_fp4(format)) {
            pair[0] = (vu)look_up(table, (vb)x & 15);
            pair[1] = (vu)look_up(table, NM_X86 ? (vb)(x >> 4) & 15 : (vb)x >> 4);
        } else if (UNSIGNED_NIBBLES) {
            pair[0] = (x & 0x0f0f0f0f) ^ 0x08080808;
            pair[1] = (x >> 4 & 0x0f0f0f0f) ^ 0x08080808;
        } else if (INT4_GAIN == 16) {
            pair[0] = (vu)((vb)x << 4);
            pair[1] = (vu)((vb)x & 0xf0);
        } else {
            pair[0] = (vu)((vsb)((vb)x << 4) >> 4);
            pair[1] = (vu)((vsb)x >> 4);
        }
    }
}

/* The power of two that brings a row's peak to between 2^-30 and 2^31, so that no block's scale
 * leaves float32's range. It is 1 for an ordinary row, and NaN if the row is not finite. */
INLINE float row_factor(const float *x, ptrdiff_t count) {
    int32_t peak = peak_bits(FLOAT32, (const char *)x, count);
    if (peak >= INFINITE) return __builtin_nanf("");
    int exponent = NM_MAX(peak >> 23, 1) - 127;
    return nm_float((127 + exponent - NM_MIN(NM_MAX(exponent, -30), 30)) << 23);
}

/* Row `i` of a block, from BLOCK values times `shrink`. */
INLINE void round_block(int format, int halves, const float *from, float shrink, a_block to, int i) {
    enum { VECTORS = BLOCK / LANES };
    vf x[VECTORS];
    vi peaks = (vi)splat(0x1p-60f), sums[2] = {0};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        x[v] = (vf)load(from + v * LANES) * shrink;
        peaks = larger(peaks, magnitude_bits(x[v]));
    }
    UNROLLED for (int step = 1; step < LANES; step *= 2)
        peaks = larger(peaks, (vi)swap_lanes((vu)peaks, step));
    /* The scale's last bits are cleared, so that it can be multiplied by MAGIC exactly. */
    float scale = nm_float(nm_bits(nm_float(peaks[0]) * (1.0f / 127)) & ~3u), inverse = 1 / scale;
    int8_t codes[BLOCK];
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        vi whole = rounded(x[v] * inverse);
        sums[2 * v / VECTORS] += whole;
        store_i8(codes + v * LANES, whole);
    }
    if (bits_of(format) == 8) {
        memcpy(to.codes[i], codes, BLOCK);
    } else { /* in the order of unpack_block */
        UNROLLED for (int k = 0; k < BLOCK; k += 16) deal_bytes(to.codes[i] + k, codes + k);
    }
    int32_t sum = total((vu)(halves ? sums[0] : sums[0] + sums[1]), 1);
    to.scales[i] = scale / code_gain(format);
    to.starts[i] = -sum * code_offset(format);
    if (halves)
        to.second_starts[i] = -(int32_t)total((vu)sums[1], 1) * code_offset(format);
    else
        to.totals[i] = (has_offsets(format) ? sum : -sum) * scale;
#if ARM_LEVEL == 2 /* for dot_four_rows */
    store(to.codes[i] + BLOCK, open_dot(to.starts[i]).wide[0]);
    store(to.codes[i] + BLOCK + VECTOR_BYTES, (vu)splat(-MAGIC * to.scales[i]));
#endif
}

/* Writes row `i` of a tile of `rows`, and returns its factor. */
APART float round_row(const product *p, const float *x, char *tile, int rows, int i) {
    const int format = p->format, halves = in_halves(p);
    const ptrdiff_t count = p->a.cols;
    float factor = row_factor(x, count), shrink = 1 / factor;
    for (ptrdiff_t k = 0; k < count; k += BLOCK, tile += a_block_bytes(rows)) {
        const float *from = x + k;
        float padded[BLOCK];
        if (k + BLOCK > count || factor != factor) {
            memset(padded, 0, sizeof padded);
            if (factor == factor) memcpy(padded, from, 4 * (count - k));
            from = padded;
        }
        round_block(format, halves, from, factor == factor ? shrink : 1, a_block_at(tile, rows), i);
    }
    return factor;
}
