/* Packs B. The destination gets only whole vectors; edges are padded on the stack. */
#include "layout.h"

enum {
    PANEL = 512, /* bytes of a row of [K,N] that are taken at a time */
    STRIP = 256, /* and of a row of [N,K] */
    TILE_K = 32,
    MAX_TILE_N = 64,
    STREAMED = 2 << 20, /* a B this large would not stay in the caches */
};

typedef struct {
    const nm_array *b;
    char *out;
    ptrdiff_t k, n, tile_n, tile_k;
    int nibbles;
    int streams; /* whether to write past the caches, where the CPU can */
    _Atomic int non_finite;
} packing;

static char *place(const packing *job, ptrdiff_t row, ptrdiff_t column) {
    return job->out + ((column * job->k + row * job->tile_n) * job->b->itemsize >> job->nibbles);
}

/* Stores `bytes` bytes of tiles that were put together on the stack. */
static void emit(const packing *job, char *to, const char *from, ptrdiff_t bytes) {
    if (job->nibbles)
        for (ptrdiff_t i = 0; i < bytes; i += 32) pack_nibbles(to + i / 2, from + i);
    else
        memcpy(to, from, bytes);
}

/* Tiles read and write in more places at once than a CPU's own prefetcher follows. */
NM_INLINE void prefetch(const char *from, ptrdiff_t ahead, ptrdiff_t bytes, int writing) {
    for (ptrdiff_t i = 0; i < bytes; i += 64) {
        const void *line = (const void *)((uintptr_t)from + ahead + i);
        writing ? __builtin_prefetch(line, 1, 3) : __builtin_prefetch(line, 0, 2);
    }
}

/* Prefetches `bytes` from `offset` on, of the rows of `length` bytes that start at row `first`.
 * Memory serves that order twice as fast as the one in which the rows are then read. */
NM_INLINE void prefetch_rows(const char *data, ptrdiff_t stride, ptrdiff_t first, ptrdiff_t length,
                             ptrdiff_t offset, ptrdiff_t bytes) {
    ptrdiff_t row = first + offset / length, start = offset % length;
    ptrdiff_t here = NM_MIN(bytes, length - start);
    prefetch(data, row * stride + start, here, 0);
    prefetch(data, (row + 1) * stride, bytes - here, 0);
}

/* ---- Transposes of `rows` rows of PANEL bytes, of which `width` bytes count ----
 * Zipping row i with row i + count / 2, log2(count) times over, transposes count by count. */

static void transpose_portable(char *to, const char *from, int rows, int width, int size,
                               int stream) {
    for (int column = 0; column < width; column += size)
        for (int row = 0; row < rows; row++)
            for (int byte = 0; byte < size; byte++) *to++ = from[row * PANEL + column + byte];
}

#if NM_X86
/* Each half of a vector transposes its own square, the lower half's above the upper half's. */
NM_TARGET_AVX2 NM_INLINE void squares_avx2(char *to, const char *from, int pitch, int size,
                                           int stream) {
    const int count = 16 / size;
    __m256i x[16], y[16];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) {
        __m128i low = _mm_load_si128((const __m128i *)(from + i * PANEL));
        __m128i high = _mm_load_si128((const __m128i *)(from + (count + i) * PANEL));
        x[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
    }
#pragma GCC unroll 4
    for (int done = 1; done < count; done *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < count / 2; i++) {
            __m256i a = x[i], b = x[i + count / 2];
            y[2 * i] = size == 1 ? _mm256_unpacklo_epi8(a, b) : _mm256_unpacklo_epi16(a, b);
            y[2 * i + 1] = size == 1 ? _mm256_unpackhi_epi8(a, b) : _mm256_unpackhi_epi16(a, b);
        }
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) x[i] = y[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) {
        __m256i *row = (__m256i *)(to + i * pitch);
        stream ? _mm256_stream_si256(row, x[i]) : _mm256_storeu_si256(row, x[i]);
    }
}

NM_TARGET_AVX2 static void transpose_simd(char *to, const char *from, int rows, int width,
                                          int size, int stream) {
    for (int column = 0; column < width; column += 16)
        for (int row = 0; row < rows; row += 32 / size) {
            char *square = to + column * rows + row * size;
            if (size == 1)
                squares_avx2(square, from + row * PANEL + column, rows, 1, stream);
            else
                squares_avx2(square, from + row * PANEL + column, rows * 2, 2, stream);
        }
}
#elif NM_ARM
NM_INLINE void square_neon(char *to, const char *from, int pitch, int size) {
    const int count = 16 / size;
    uint8x16_t x[16], y[16];
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) x[i] = vld1q_u8((const uint8_t *)from + i * PANEL);
#pragma GCC unroll 4
    for (int done = 1; done < count; done *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < count / 2; i++) {
            uint8x16_t a = x[i], b = x[i + count / 2];
            uint16x8_t c = vreinterpretq_u16_u8(a), d = vreinterpretq_u16_u8(b);
            y[2 * i] = size == 1 ? vzip1q_u8(a, b) : vreinterpretq_u8_u16(vzip1q_u16(c, d));
            y[2 * i + 1] = size == 1 ? vzip2q_u8(a, b) : vreinterpretq_u8_u16(vzip2q_u16(c, d));
        }
#pragma GCC unroll 16
        for (int i = 0; i < count; i++) x[i] = y[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < count; i++) vst1q_u8((uint8_t *)to + i * pitch, x[i]);
}

static void transpose_simd(char *to, const char *from, int rows, int width, int size, int stream) {
    for (int column = 0; column < width; column += 16)
        for (int row = 0; row < rows; row += 16 / size) {
            char *square = to + column * rows + row * size;
            if (size == 1)
                square_neon(square, from + row * PANEL + column, rows, 1);
            else
                square_neon(square, from + row * PANEL + column, rows * 2, 2);
        }
}
#else
#define transpose_simd transpose_portable
#endif

/* ---- From [K,N]: an item is one row of tiles ---- */

static void pack_panel(packing *job, ptrdiff_t row, ptrdiff_t column, ptrdiff_t columns) {
    _Alignas(64) char staged[TILE_K * PANEL], tile[2 * TILE_K * MAX_TILE_N];
    const nm_array *b = job->b;
    ptrdiff_t size = b->itemsize, width = columns * size, tile_width = job->tile_n * size;
    ptrdiff_t present = NM_MAX(0, NM_MIN(columns, b->cols - column)) * size;
    for (ptrdiff_t i = 0; i < job->tile_k; i++) {
        ptrdiff_t copied = row + i < b->rows ? present : 0;
        prefetch_rows(b->data, b->row_stride, row + job->tile_k, job->n * size,
                      column * size * job->tile_k + i * width, width);
        if (copied) memcpy(staged + i * PANEL, (char *)nm_row(b, row + i) + column * size, copied);
        if (copied < width) memset(staged + i * PANEL + copied, 0, width - copied);
        if (size == 2 && has_non_finite(staged + i * PANEL, width)) job->non_finite = 1;
    }
    int simd = nm_has(1) && tile_width >= 16, direct = simd && !job->nibbles;
    int stream = direct && job->streams;
    for (ptrdiff_t i = 0; i < columns; i += job->tile_n) {
        char *to = place(job, row, column + i);
        if (!stream) prefetch(to, 2 * job->k * tile_width, job->tile_k * tile_width, 1);
        (simd ? transpose_simd : transpose_portable)(direct ? to : tile, staged + i * size,
                                                     job->tile_k, tile_width, size, stream);
        if (!direct) emit(job, to, tile, job->tile_k * tile_width);
    }
}

static void pack_rows(void *context, ptrdiff_t begin, ptrdiff_t end) {
    packing *job = context;
    ptrdiff_t panel = PANEL / job->b->itemsize;
    for (ptrdiff_t tile = begin; tile < end; tile++)
        for (ptrdiff_t column = 0; column < job->n; column += panel)
            pack_panel(job, tile * job->tile_k, column, NM_MIN(panel, job->n - column));
#if NM_X86
    _mm_sfence();
#endif
}

/* ---- From [N,K]: an item is one column of tiles ---- */

/* Deals `present` bytes, and then zeros, into `count` pieces that lie `pitch` apart. */
NM_INLINE void deal(char *to, ptrdiff_t pitch, const char *from, ptrdiff_t present,
                    ptrdiff_t count, ptrdiff_t piece) {
    ptrdiff_t i = 0;
    for (; (i + 1) * piece <= present; i++) memcpy(to + i * pitch, from + i * piece, piece);
    for (; i < count; i++) {
        memset(to + i * pitch, 0, piece);
        if (i * piece < present) memcpy(to + i * pitch, from + i * piece, present - i * piece);
    }
}

static void pack_strip(packing *job, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t column) {
    _Alignas(64) char tiles[MAX_TILE_N * STRIP];
    const nm_array *b = job->b;
    ptrdiff_t size = b->itemsize, piece = job->tile_k * size, pitch = piece * job->tile_n;
    ptrdiff_t count = rows / job->tile_k, present = NM_MIN(rows, b->rows - row) * size;
    int whole = present == rows * size && column + job->tile_n <= b->cols;
    char *to = place(job, row, column), *built = whole && !job->nibbles ? to : tiles;
    for (ptrdiff_t i = 0; i < job->tile_n; i++) {
        int inside = column + i < b->cols && present > 0;
        const char *from = inside ? b->data + (column + i) * b->col_stride + row * size : NULL;
        prefetch_rows(b->data, b->col_stride, column + job->tile_n, job->k * size,
                      (row * job->tile_n + i * rows) * size, rows * size);
        prefetch(to, count * pitch + i * STRIP, STRIP, 1);
        if (piece == 32)
            deal(built + i * 32, pitch, from, inside * present, count, 32);
        else
            deal(built + i * 64, pitch, from, inside * present, count, 64);
    }
    if (size == 2 && has_non_finite(built, count * pitch)) job->non_finite = 1;
    if (built == tiles) emit(job, to, tiles, count * pitch);
}

static void pack_columns(void *context, ptrdiff_t begin, ptrdiff_t end) {
    packing *job = context;
    ptrdiff_t step = STRIP / job->b->itemsize;
    for (ptrdiff_t tile = begin; tile < end; tile++)
        for (ptrdiff_t row = 0; row < job->k; row += step)
            pack_strip(job, row, NM_MIN(step, job->k - row), tile * job->tile_n);
}

static int is_valid(const packing *job, const nm_array *out) {
    const nm_array *b = job->b;
    ptrdiff_t size = b->itemsize, n = job->tile_n, k = job->tile_k;
    return holds_exactly(out, job->k, job->n, size, job->nibbles) &&
           require((k == TILE_K || (k == 16 && size == 2)) && n >= 8 && n <= MAX_TILE_N &&
                       !(n & (n - 1)),
                   "the tile is unsupported") &&
           require(job->k >= b->rows && job->n >= b->cols && job->k % k == 0 && job->n % n == 0,
                   "k and n must be whole tiles that cover b") &&
           require(b->col_stride == size || b->row_stride == size || b->rows == 1,
                   "b is not contiguous");
}

PyObject *py_pack_b(PyObject *self, PyObject *args) {
    nm_array b = {0}, out = {0};
    packing job = {&b};
    PyObject *result = NULL;
    if (PyArg_ParseTuple(args, "O&O&nnnnp", nm_input, &b, nm_output, &out, &job.k, &job.n,
                         &job.tile_n, &job.tile_k, &job.nibbles) &&
        is_valid(&job, &out)) {
        job.out = out.data;
        job.streams = NM_X86 && out.cols >= STREAMED && (uintptr_t)out.data % 32 == 0;
        Py_BEGIN_ALLOW_THREADS
        if (b.col_stride == b.itemsize)
            nm_parallel_for(job.k / job.tile_k, nm_grain(job.tile_k * job.n), pack_rows, &job);
        else
            nm_parallel_for(job.n / job.tile_n, nm_grain(job.tile_n * job.k), pack_columns, &job);
        Py_END_ALLOW_THREADS
        result = PyBool_FromLong(job.non_finite);
    }
    nm_release(&b);
    nm_release(&out);
    return result;
}
