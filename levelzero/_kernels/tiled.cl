// The kernels for every GPU: tiles in local memory, summed in float or int.
//
// LAYOUT_plain  A and B are row-major and unpadded.
// LAYOUT_quads  int8, four of K to a word: A is [m][k/4], B is [k/4][n]. Compiles to DP4A.
// LAYOUT_int4   A is plain; B is words [k/8][n], decoded as they are loaded.

#include "common.cl"

// An item is what one multiply-add takes from each side: an element, or a word of four.
#if defined LAYOUT_quads
typedef int a_t;
#define ITEM(p, i) p[i]
#elif defined TYPE_int8
typedef char a_t;
#define ITEM(p, i) p[i]
#elif defined TYPE_float32
typedef float a_t;
#define ITEM(p, i) p[i]
#elif defined TYPE_float16
typedef ushort a_t;
#define ITEM(p, i) vload_half(i, (global const half *)p)
#elif defined TYPE_bfloat16
typedef ushort a_t;
#define ITEM(p, i) as_float((uint)p[i] << 16)
#endif

#ifdef LAYOUT_quads
#define DEPTH BLOCKS(k, 4)
#else
#define DEPTH k
#endif

#ifdef LAYOUT_int4
typedef uint b_t;
#define B_DEPTH (BLOCKS(k, 16) * 2)
#define CODE(word, i) (as_int(word << (28 - 4 * i)) >> 28)
#else
typedef a_t b_t;
#define B_DEPTH DEPTH
#endif

#define RUN 8  // items of one column that are loaded together

INLINE sum_t multiply_add(sum_t x, sum_t y, sum_t sum) {
#if defined LAYOUT_quads
    char4 p = as_char4(x), q = as_char4(y);
    return sum + p.s0 * q.s0 + p.s1 * q.s1 + p.s2 * q.s2 + p.s3 * q.s3;
#elif defined TYPE_int8
    return sum + x * y;
#else
    return fma(x, y, sum);
#endif
}

// Past the end of K both sides read as zero, so padding adds exactly nothing. Past the last row or
// column they repeat it, and those sums are never stored.
INLINE sum_t load_a(PARAMETERS, uint row, uint at) {
    return at < DEPTH ? ITEM(a, min(row, m - 1) * DEPTH + at) : 0;
}

INLINE sum8_t load_b(PARAMETERS, uint start, uint column) {
    column = min(column, n - 1);
#ifdef LAYOUT_int4
    uint first = min(start, k - 1), shared = first / group * n + column;
    uint word = b[first / 8 * n + column];
    int zero = zeros[shared];
    float scale = scales[shared];
#define B_ITEM(i) (start + i < k ? (CODE(word, i) - zero) * scale : 0)
#else
#define B_ITEM(i) (start + i < DEPTH ? ITEM(b, (start + i) * n + column) : 0)
#endif
    return (sum8_t)(EIGHT(B_ITEM));
}

INLINE void store(PARAMETERS, uint row, uint column, sum_t sum) {
    if (row < m && column < n) c[row * n + column] = sum;
}

#define SIDE 16  // work items along each side of a group; each has 4 x 4 sums
#define TILE (SIDE * 4)
#define TILE_DEPTH (SIDE * SIDE * RUN / TILE)

#if defined TYPE_int8 && defined LAYOUT_plain
#define AHEAD 2  // 4 spills on Ponte Vecchio
#else
#define AHEAD 4
#endif

// Not loops: older compilers may leave those rolled, and then keep the sums in memory.
#define EACH_IN_ROW(f, i) f(i, 0), f(i, 1), f(i, 2), f(i, 3)
#define EACH_SUM(f) EACH_IN_ROW(f, 0), EACH_IN_ROW(f, 1), EACH_IN_ROW(f, 2), EACH_IN_ROW(f, 3)

__attribute__((reqd_work_group_size(SIDE, SIDE, 1))) kernel void NAME(PARAMETERS) {
    local sum_t a_tile[TILE][TILE_DEPTH], b_tile[TILE_DEPTH][TILE];
    GO_TO_MATRIX(m * DEPTH, B_DEPTH * n);
    uint x = get_local_id(0), y = get_local_id(1), id = y * SIDE + x;
    uint left = get_group_id(0) * TILE, top = get_group_id(1) * TILE;
    sum_t sums[4][4];
#define CLEAR(i, j) sums[i][j] = 0
    EACH_SUM(CLEAR);

    for (uint start = 0; start < DEPTH; start += TILE_DEPTH) {
        sum8_t run = load_b(ARGUMENTS, start + id / TILE * RUN, left + id % TILE);
#define SHARE(i) b_tile[id / TILE * RUN + i][id % TILE] = run.s##i
        EIGHT(SHARE);
        __attribute__((opencl_unroll_hint(2))) for (uint i = 0; i < RUN; i++) {
            uint row = id / TILE_DEPTH * RUN + i, at = id % TILE_DEPTH;
            a_tile[row][at] = load_a(ARGUMENTS, top + row, start + at);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#define ADD(i, j) \
    sums[i][j] = multiply_add(a_tile[y + i * SIDE][at], b_tile[at][x + j * SIDE], sums[i][j])
        __attribute__((opencl_unroll_hint(AHEAD))) for (uint at = 0; at < TILE_DEPTH; at++)
            EACH_SUM(ADD);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
#define STORE(i, j) store(ARGUMENTS, top + y + i * SIDE, left + x + j * SIDE, sums[i][j])
    EACH_SUM(STORE);
}

#define ROWS 4
#define COLUMNS 32
#define SLICES 8

// With few rows, reading B is the cost: a group shares K out among its slices, and adds them up.
__attribute__((reqd_work_group_size(COLUMNS, SLICES, 1))) kernel void JOIN(NAME, _rows)(PARAMETERS) {
    local sum_t parts[SLICES][ROWS][COLUMNS];
    GO_TO_MATRIX(m * DEPTH, B_DEPTH * n);
    uint x = get_local_id(0), slice = get_local_id(1);
    uint column = get_group_id(0) * COLUMNS + x, top = get_group_id(1) * ROWS;
    sum_t sums[ROWS];
    UNROLL for (uint row = 0; row < ROWS; row++) sums[row] = 0;

    for (uint start = slice * RUN; start < DEPTH; start += SLICES * RUN) {
        sum_t run[RUN];
        vstore8(load_b(ARGUMENTS, start, column), 0, run);
        UNROLL for (uint row = 0; row < ROWS; row++)
            if (top + row < m)
                UNROLL for (uint i = 0; i < RUN; i++)
                    sums[row] =
                        multiply_add(load_a(ARGUMENTS, top + row, start + i), run[i], sums[row]);
    }
    UNROLL for (uint row = 0; row < ROWS; row++) parts[slice][row][x] = sums[row];
    barrier(CLK_LOCAL_MEM_FENCE);

    uint row = slice;
    if (row < ROWS) {
        sum_t sum = 0;
        UNROLL for (uint i = 0; i < SLICES; i++) sum += parts[i][row][x];
        store(ARGUMENTS, top + row, column, sum);
    }
}
