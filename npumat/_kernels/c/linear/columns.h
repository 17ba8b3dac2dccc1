/* B as [K,N], read in place: multiples of its rows are added up. int8 goes through float32, which
 * holds the sum of RUN products exactly. */

enum { WIDTH = 1024, RUN = 256, DEPTH = 4, HEIGHT = 4 };

typedef vf strip_sums[HEIGHT][WIDTH / LANES + 1];

INLINE void add_multiples(int rows, float a[][DEPTH], const vf b[DEPTH], strip_sums sums, int v) {
    for (int i = 0; i < rows; i++) {
        vf sum = sums[i][v];
        UNROLLED for (int d = 0; d < DEPTH; d++) sum = multiply_add(splat(a[i][d]), b[d], sum);
        sums[i][v] = sum;
    }
}

/* sums += a[m : m + rows, k : k + DEPTH] @ b[k : k + DEPTH, n : n + width] */
INLINE void add_rows(const product *p, int format, int rows, ptrdiff_t m, ptrdiff_t k, ptrdiff_t n,
                     int width, strip_sums sums) {
    static const char zeros[4 * WIDTH];
    const int size = bits_of(format) / 8;
    const ptrdiff_t ahead = 2 * DEPTH * p->b.row_stride;
    const char *from[DEPTH];
    float a[HEIGHT][DEPTH];
    vf b[DEPTH];
    UNROLLED for (int d = 0; d < DEPTH; d++) {
        int inside = k + d < p->a.cols;
        from[d] = inside ? (char *)nm_row(&p->b, k + d) + n * size : zeros;
        for (int i = 0; i < rows; i++) {
            const void *row = nm_row(&p->a, m + i);
            a[i][d] = !inside ? 0 : format == INT8 ? ((int8_t *)row)[k + d] : ((float *)row)[k + d];
        }
    }
    int v = 0;
    for (; v < width / LANES; v++) {
        UNROLLED for (int d = 0; d < DEPTH; d++) {
            __builtin_prefetch((void *)((uintptr_t)from[d] + v * LANES * size + ahead), 0, 2);
            b[d] = load_floats(format, from[d] + v * LANES * size);
        }
        add_multiples(rows, a, b, sums, v);
    }
    if (width % LANES == 0) return;
    UNROLLED for (int d = 0; d < DEPTH; d++)
        b[d] = load_last_floats(format, from[d] + v * LANES * size, width % LANES);
    add_multiples(rows, a, b, sums, v);
}

/* HEIGHT rows of one or two vectors of out, summed in registers. */
INLINE void column_tile(const product *p, int format, ptrdiff_t m, ptrdiff_t n, int vectors) {
    const int size = bits_of(format) / 8;
    vf sums[HEIGHT][2] = {0};
    for (ptrdiff_t k = 0; k < p->a.cols; k++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            vf b = load_floats(format, (char *)nm_row(&p->b, k) + (n + v * LANES) * size);
            UNROLLED for (int i = 0; i < HEIGHT; i++)
                sums[i][v] = multiply_add(splat(((float *)nm_row(&p->a, m + i))[k]), b, sums[i][v]);
        }
    }
    UNROLLED for (int i = 0; i < HEIGHT * vectors; i++) {
        float *out = (float *)nm_row(&p->out, m + i / vectors) + n + i % vectors * LANES;
        store(out, (vu)sums[i / vectors][i % vectors]);
    }
}

INLINE void column_strip(const product *p, int format, ptrdiff_t m, ptrdiff_t n, int width) {
    int rows = NM_MIN(HEIGHT, p->a.rows - m);
    if (format != INT8 && rows == HEIGHT && p->a.cols <= RUN && p->b.cols <= 128) { /* B is cached */
        for (; width >= 2 * LANES; n += 2 * LANES, width -= 2 * LANES) column_tile(p, format, m, n, 2);
        for (; width >= LANES; n += LANES, width -= LANES) column_tile(p, format, m, n, 1);
        if (!width) return;
    }
    int vectors = NM_CEIL_DIV(width, LANES);
    strip_sums sums;
    for (ptrdiff_t start = 0; start < p->a.cols; start += RUN) {
        for (int v = 0; v < vectors; v++) {
            UNROLLED for (int i = 0; i < HEIGHT; i++) sums[i][v] = splat(0);
        }
        for (ptrdiff_t k = start; k < NM_MIN(start + RUN, p->a.cols); k += DEPTH) {
            if (rows == 1)
                add_rows(p, format, 1, m, k, n, width, sums);
            else
                add_rows(p, format, rows, m, k, n, width, sums);
        }
        for (int i = 0; i < rows; i++) {
            void *out = (char *)nm_row(&p->out, m + i) + 4 * n;
            const float *run = (float *)sums[i];
            for (int c = 0; c < width; c++) {
                if (format == INT8)
                    ((uint32_t *)out)[c] = (start ? ((uint32_t *)out)[c] : 0) + (int32_t)run[c];
                else
                    ((float *)out)[c] = start ? ((float *)out)[c] + run[c] : run[c];
            }
        }
    }
}

APART void column_strips(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const product *p = context;
    for (ptrdiff_t n = begin; n < end; n += WIDTH) {
        int width = NM_MIN(WIDTH, end - n);
        for (ptrdiff_t m = 0; m < p->a.rows; m += HEIGHT) {
            if (p->format == FLOAT32) column_strip(p, FLOAT32, m, n, width);
            if (p->format == FLOAT16) column_strip(p, FLOAT16, m, n, width);
            if (p->format == BFLOAT16) column_strip(p, BFLOAT16, m, n, width);
            if (p->format == INT8) column_strip(p, INT8, m, n, width);
        }
    }
}

static void multiply_columns(const product *p) {
    ptrdiff_t grain = NM_MAX(nm_grain(p->b.rows * p->b.itemsize), p->b.cols / (2 * nm_threads()));
    nm_parallel_for(p->b.cols, NM_ROUND_UP(grain, 128), column_strips, (void *)p);
}
