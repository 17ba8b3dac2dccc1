/* The rotation of npumat/_kernels/rotation.py: signs, and then a Hadamard transform. */

INLINE void butterfly(vf *x, vf *y) {
    vf sum = *x + *y;
    *y = *x - *y, *x = sum;
}

/* The steps of the transform that stay inside a vector. */
INLINE vf mix_lanes(vf x) {
    UNROLLED for (int step = 1; step < LANES; step *= 2) {
        vu signs = (vu)((lane_numbers() & step) != 0) << 31;
        x = (vf)swap_lanes((vu)x, step) + (vf)((vu)x ^ signs);
    }
    return x;
}

/* Two steps at once, on four vectors that are `step` values apart. */
INLINE void mix_four(float *x, ptrdiff_t step, const float *signs) {
    vf y[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        y[i] = (vf)load(x + i * step);
        if (signs) y[i] = mix_lanes(y[i] * (vf)load(signs + i * step));
    }
    butterfly(y, y + 1), butterfly(y + 2, y + 3);
    butterfly(y, y + 2), butterfly(y + 1, y + 3);
    UNROLLED for (int i = 0; i < 4; i++) store(x + i * step, (vu)y[i]);
}

INLINE void rotate_run(float *x, const float *signs, ptrdiff_t size) {
    ptrdiff_t step = 1;
    if (size < 4 * LANES) {
        for (ptrdiff_t i = 0; i < size; i++) x[i] *= signs[i];
    } else {
        for (ptrdiff_t i = 0; i < size; i += 4 * LANES) mix_four(x + i, LANES, signs + i);
        for (step = 4 * LANES; 4 * step <= size; step *= 4) {
            for (ptrdiff_t first = 0; first < size; first += 4 * step) {
                for (ptrdiff_t i = 0; i < step; i += LANES) mix_four(x + first + i, step, NULL);
            }
        }
    }
    for (; step < size; step *= 2) {
        for (float *low = x; low < x + size; low += 2 * step) {
            for (ptrdiff_t i = 0; i < step; i++) {
                float sum = low[i] + low[i + step];
                low[i + step] = low[i] - low[i + step], low[i] = sum;
            }
        }
    }
}

APART void rotate_rows(void *context, ptrdiff_t begin, ptrdiff_t end) {
    quantization *q = context;
    const ptrdiff_t k = q->x.cols, size = q->signs.cols;
    float *row = aligned_alloc(64, NM_ROUND_UP(4 * k, 64));
    if (!row) q->failed = 1;
    for (ptrdiff_t i = begin; row && i < end; i++) {
        if (q->format == FLOAT32)
            memcpy(row, nm_row(&q->x, i), 4 * k);
        else
            convert_run(q->format, FLOAT32, nm_row(&q->x, i), (char *)row, k);
        for (ptrdiff_t first = 0; first < k; first += size)
            rotate_run(row + NM_MIN(first, k - size), (float *)q->signs.data, size);
        float *scale = (float *)q->scales.data + i;
        *scale = quantize_row(FLOAT32, (char *)row, nm_row(&q->codes, i), k, 1);
    }
    free(row);
}
