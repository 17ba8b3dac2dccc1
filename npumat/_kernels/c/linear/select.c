/* The best scores of each row so far, in a heap that has the worst of them on top. */
#include "linear.h"

enum { STRIDE = 32 }; /* scores that are passed over together, if none is good enough */

/* An integer that orders scores: NaN is least, and the two zeros are equal. */
NM_INLINE int32_t rank_of(int integers, int32_t bits) {
    int32_t size = bits & 0x7fffffff, sign = bits >> 31;
    return integers ? bits : size > 0x7f800000 ? INT32_MIN : (size ^ sign) - sign;
}

typedef struct {
    int integers;
    int32_t *scores;
    int64_t *indices;
} heap;

NM_INLINE int is_worse(heap h, ptrdiff_t i, ptrdiff_t j) {
    int32_t x = rank_of(h.integers, h.scores[i]), y = rank_of(h.integers, h.scores[j]);
    return x < y || (x == y && h.indices[i] > h.indices[j]);
}

NM_INLINE void exchange(heap h, ptrdiff_t i, ptrdiff_t j) {
    int32_t score = h.scores[i];
    int64_t index = h.indices[i];
    h.scores[i] = h.scores[j], h.indices[i] = h.indices[j];
    h.scores[j] = score, h.indices[j] = index;
}

static void push(heap h, ptrdiff_t size, int32_t score, int64_t index) {
    h.scores[size] = score, h.indices[size] = index;
    for (ptrdiff_t i = size; i && is_worse(h, i, (i - 1) / 2); i = (i - 1) / 2)
        exchange(h, i, (i - 1) / 2);
}

static void replace_worst(heap h, ptrdiff_t size, int32_t score, int64_t index) {
    h.scores[0] = score, h.indices[0] = index;
    for (ptrdiff_t i = 0, child; (child = 2 * i + 1) < size; i = child) {
        child += child + 1 < size && is_worse(h, child + 1, child);
        if (!is_worse(h, child, i)) break;
        exchange(h, i, child);
    }
}

NM_INLINE void add_row(int integers, heap h, ptrdiff_t k, const int32_t *row, ptrdiff_t n,
                       ptrdiff_t start) {
    ptrdiff_t i = 0;
    for (; i < n && start + i < k; i++) push(h, start + i, row[i], start + i);
    while (i < n) {
        int32_t worst = rank_of(integers, h.scores[0]), any = n - i < STRIDE;
        if (!any) {
            for (int j = 0; j < STRIDE; j++) any |= rank_of(integers, row[i + j]) > worst;
        }
        ptrdiff_t end = NM_MIN(n, i + STRIDE);
        for (; any && i < end; i++) {
            if (rank_of(integers, row[i]) > rank_of(integers, h.scores[0]))
                replace_worst(h, k, row[i], start + i);
        }
        i = end;
    }
}

NM_INLINE void *row_of(const nm_array *x, ptrdiff_t i) {
    return (char *)nm_row(x, i % x->rows) + i / x->rows * x->matrix_stride;
}

void keep_best(void *context, ptrdiff_t begin, ptrdiff_t end) {
    const selection *s = context;
    for (ptrdiff_t i = begin; i < end; i++) {
        heap h = {s->integers, row_of(&s->scores, i), row_of(&s->indices, i)};
        if (s->integers)
            add_row(1, h, s->scores.cols, row_of(&s->block, i), s->block.cols, s->start);
        else
            add_row(0, h, s->scores.cols, row_of(&s->block, i), s->block.cols, s->start);
    }
}
