/* From sums to the result in one pass: the scales, the bias, the activation, and the rounding. */

INLINE void finish_vector(int type, int integers, int activation, float factor, vu sums,
                          const float *columns, const float *bias, char *out) {
    vf x = (integers ? to_float((vi)sums) : (vf)sums) * factor;
    if (columns) x *= (vf)load(columns);
    if (bias) x += (vf)load(bias);
    store_floats(type, out, activation ? activate(activation, x) : x);
}

INLINE void finish_run_as(int type, int activation, const epilogue *e, float factor,
                          const uint32_t *sums, ptrdiff_t n, ptrdiff_t count, char *out) {
    const float *columns = (float *)e->columns.data, *bias = (float *)e->bias.data;
    const int integers = e->integers, size = bits_of(type) / 8;
    for (; count >= LANES; count -= LANES, n += LANES, sums += LANES, out += LANES * size)
        finish_vector(type, integers, activation, factor, load(sums), columns ? columns + n : NULL,
                      bias ? bias + n : NULL, out);
    if (!count) return;
    float last[3][LANES] = {0};
    memcpy(last[0], sums, 4 * count);
    if (columns) memcpy(last[1], columns + n, 4 * count);
    if (bias) memcpy(last[2], bias + n, 4 * count);
    finish_vector(type, integers, activation, factor, load(last[0]), columns ? last[1] : NULL,
                  bias ? last[2] : NULL, (char *)last[0]);
    memcpy(out, last[0], count * size);
}

/* out[m, n : n + count], from its `sums`, which may be there already, times `factor`. */
APART void finish_run(const epilogue *e, const nm_array *out, float factor, const void *sums,
                      ptrdiff_t m, ptrdiff_t n, ptrdiff_t count) {
    char *to = (char *)nm_row(out, m) + n * out->itemsize;
    if (e->rows.data) factor *= ((float *)e->rows.data)[m];
#define CALL(type, activation) finish_run_as(type, activation, e, factor, sums, n, count, to)
    if (e->activation)
        CALL(e->type, e->activation);
    else if (e->type == FLOAT32)
        CALL(FLOAT32, NO_ACTIVATION);
    else if (e->type == FLOAT16)
        CALL(FLOAT16, NO_ACTIVATION);
    else
        CALL(BFLOAT16, NO_ACTIVATION);
#undef CALL
}

APART void finish_rows(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const finishing *f = context;
    for (ptrdiff_t i = begin; i < end; i++)
        finish_run(f->epilogue, f->out, 1, nm_row(f->sums, i), i, 0, f->out->cols);
}
