/* One row of A by int4 in long groups, on AVX-512. Widening the bytes is a quarter of the work in
 * few_rows.h. A table lookup reads only the low nibble of each word, so here the same 64 bytes are
 * loaded at four offsets instead. */

enum { SPAN = 8 * LANES }; /* the elements in a vector of nibbles */

INLINE int suits_wide_int4(const product *p) {
    return p->format == AFFINE4 && p->a.rows == 1 && p->a.cols % SPAN == 0 &&
           p->group_size % SPAN == 0;
}

/* Vector i of a span meets nibble i of every word. */
INLINE void pack_wide_int4(const job *j) {
    for (ptrdiff_t k = 0; k < j->p->a.cols; k += SPAN)
        transpose(j->a + k, VECTOR_BYTES, j->p->a.data + 4 * k, 4 * 8, LANES, 8, 4);
}

/* The `last` span of a row shifts its words, because a load at an offset would run past it. */
INLINE void dot_span(const uint32_t *a, const char *const b[], ptrdiff_t k, const vf tables[],
                     int last, vu sums[][STRIP]) {
    UNROLLED for (int byte = 0; byte < 4; byte++) {
        vu even = load(a + k + 2 * byte * LANES), odd = load(a + k + (2 * byte + 1) * LANES);
        UNROLLED for (int c = 0; c < STRIP; c++) {
            vu words = last ? load(b[c] + k / 2) >> 8 * byte : load(b[c] + k / 2 + byte);
            __asm__("" : "+v"(words)); /* load it once */
            sums[0][c] = product_add(even, (vu)fp4_values(words, tables[c]), sums[0][c]);
            sums[1][c] = product_add(odd, (vu)fp4_values(words >> 4, tables[c]), sums[1][c]);
        }
    }
}

APART void wide_int4_strips(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const job *j = context;
    const product *p = j->p;
    const size_t length = p->a.cols, group_size = p->group_size;
    for (ptrdiff_t n = begin * STRIP; n < end * STRIP; n += STRIP) {
        const char *b[STRIP];
        window windows[STRIP];
        vf tables[STRIP] = {0};
        vu sums[2][STRIP] = {0};
        UNROLLED for (int c = 0; c < STRIP; c++) b[c] = nm_row(&p->b, NM_MIN(n + c, p->b.rows - 1));
        uintptr_t ahead = (uintptr_t)b[0] + STRIP * p->b.row_stride;
        for (size_t k = 0, g = 0;; k += SPAN) {
            if (k == g * group_size) {
                for (int c = 0; c < STRIP && g % WINDOW == 0; c++)
                    fill_window(p, NM_MIN(n + c, p->b.rows - 1), g, WINDOW, &windows[c]);
                UNROLLED for (int c = 0; c < STRIP; c++)
                    tables[c] = open_group(AFFINE4, &windows[c], g % WINDOW, 0).table;
                g++;
            }
            UNROLLED for (int c = 0; c < STRIP; c++, ahead += 64)
                __builtin_prefetch((void *)ahead, 0, 2);
            if (k + SPAN == length) break;
            dot_span(j->a, b, k, tables, 0, sums);
        }
        dot_span(j->a, b, length - SPAN, tables, 1, sums);
        UNROLLED for (int c = 0; c < STRIP; c++) {
            float sum = nm_float(total(add_words(sums[0][c], sums[1][c], 0), 0));
            if (n + c < p->b.rows) ((float *)p->out.data)[n + c] = sum;
        }
    }
}
