// The kernels for the matrix unit. The build defines WIDTH, the device's smallest sub-group size.
//
// One DPAS takes a step of 32 bytes along K, for a block of 8 rows and WIDTH columns. Lane i holds
// column i of B and of C, and the i-th part of each row of A. A sub-group keeps several blocks of C
// in registers.
//
// LAYOUT_blocks  A is [m/8][steps][8 rows][32 bytes] and B is [n/WIDTH][steps][8][WIDTH] words, so
//                that one block read fetches an operand. K is padded with zeros. For NAME_rows, A
//                is [steps][m rows][32 bytes] and then 8 - m rows more, since each read takes 8.
// LAYOUT_plain   A and B are row-major and unpadded. The partial tile of 32 along K comes first.
// LAYOUT_int4    A is in blocks, and B is [n/WIDTH][steps][2][WIDTH] words. DPAS takes code - zero,
//                which is exact; each group's sums are then scaled.

#include "common.cl"

#if defined TYPE_int8
#define STEP 32
#define DPAS intel_sub_group_i8_i8_matrix_mad_k32
#elif defined TYPE_float16
#define STEP 16
#define DPAS intel_sub_group_f16_f16_matrix_mad_k16
#elif defined TYPE_bfloat16
#define STEP 16
#define DPAS intel_sub_group_bf16_bf16_matrix_mad_k16
#endif

#if WIDTH == 8
typedef uint part_t;
typedef int8 a_block_t;
#define AS_A_BLOCK as_int8
#define READ_A intel_sub_group_block_read8
#else
typedef ushort part_t;
typedef short8 a_block_t;
#define AS_A_BLOCK as_short8
#define READ_A intel_sub_group_block_read_us8
#endif

#ifdef LAYOUT_plain
typedef ushort a_t;
typedef ushort b_t;
#else
typedef part_t a_t;
typedef uint b_t;
#endif

// The blocks of C that a sub-group of NAME holds, down and across, and the sub-groups of a group,
// which lie side by side.
#define ACROSS 2
#if defined LAYOUT_blocks
#define DOWN 4
#define USED_ACROSS 2
#elif defined LAYOUT_plain
#define DOWN 2
#define USED_ACROSS 2
#else
#define DOWN 3  // 4 spills on Nova Lake P
#define USED_ACROSS 1
#endif
#define SUB_GROUPS 4
// A group of NAME_rows has one row of ACROSS blocks. Each sub-group sums a slice of K for all of
// them, and then adds up the slices for one row of one block.
#define SLICES (8 * ACROSS)

#define LANE get_sub_group_local_id()
#define STEPS BLOCKS(k, STEP)

// The part of C that one sub-group computes, counted in blocks, and the rows in a block of A.
typedef struct {
    uint top, left, down, across, height;
} place_t;

#define EACH_DOWN UNROLL for (uint i = 0; i < DOWN; i++) if (i < place.down)
#define EACH_ACROSS UNROLL for (uint j = 0; j < ACROSS; j++) if (j < place.across)
#define EACH_BLOCK EACH_DOWN EACH_ACROSS

// Past the last row or column the loads give any values, and those sums are never stored. Past the
// end of K they give zeros, or for int4 a finite B beside a zero A.

#ifdef LAYOUT_plain

#define A_SIZE(height) (m * k)
#define B_SIZE (k * n)
#define RESIDUE (k % 32)

// `count` elements from `first`, `stride` apart, in one word. `at` is the first one's place in K.
INLINE uint gather(global const ushort *first, uint stride, uint count, uint at, uint end,
                   bool partial) {
    uint word = 0;
    UNROLL for (uint i = 0; i < count; i++)
        if (!partial || at + i < end) word |= (uint)first[(at + i) * stride] << (16 * i);
    return word;
}

INLINE a_block_t load_a(PARAMETERS, uint block, uint height, uint at, uint end, bool partial) {
    uint count = STEP / WIDTH;
#define PART(i) gather(a + min(block * 8 + i, m - 1) * k, 1, count, at + LANE * count, end, partial)
    return (a_block_t)(EIGHT(PART));
}

INLINE int8 load_b(PARAMETERS, uint block, uint at, uint end, bool partial) {
    global const ushort *column = b + min(block * WIDTH + LANE, n - 1);
#define WORD(i) gather(column, n, 2, at + 2 * i, end, partial)
    return (int8)(EIGHT(WORD));
}

#else

#ifdef LAYOUT_int4
#define B_WORDS 2  // of one column, in a step
#else
#define B_WORDS 8
#endif
#define A_SIZE(height) ((BLOCKS(m, 8) * STEPS * (height) + 8 - (height)) * WIDTH)
#define B_SIZE (BLOCKS(n, WIDTH) * STEPS * B_WORDS * WIDTH)
#define RESIDUE 0

INLINE global const a_t *a_block(PARAMETERS, uint block, uint height, uint at) {
    return a + (min(block, BLOCKS(m, 8) - 1) * STEPS + at / STEP) * height * WIDTH;
}

INLINE global const b_t *b_block(PARAMETERS, uint block, uint at) {
    return b + (min(block, BLOCKS(n, WIDTH) - 1) * STEPS + at / STEP) * B_WORDS * WIDTH;
}

INLINE a_block_t load_a(PARAMETERS, uint block, uint height, uint at, uint end, bool partial) {
    return AS_A_BLOCK(READ_A(a_block(ARGUMENTS, block, height, at)));
}

INLINE int8 load_b(PARAMETERS, uint block, uint at, uint end, bool partial) {
    return as_int8(intel_sub_group_block_read8(b_block(ARGUMENTS, block, at)));
}

#endif

#ifdef LAYOUT_int4
#include "dpas_int4.cl"
#else

// Add the products from `start` to `end` along K. `partial` says that this may end within a step.
INLINE void accumulate(PARAMETERS, place_t place, uint start, uint end, bool partial,
                       sum8_t sums[DOWN][ACROSS]) {
    for (uint at = start; at < end; at += STEP) {
        a_block_t a_blocks[DOWN];
        int8 b_blocks[ACROSS];
        EACH_DOWN a_blocks[i] = load_a(ARGUMENTS, place.top + i, place.height, at, end, partial);
        EACH_ACROSS b_blocks[j] = load_b(ARGUMENTS, place.left + j, at, end, partial);
        EACH_BLOCK sums[i][j] = DPAS(a_blocks[i], b_blocks[j], sums[i][j]);
    }
}

#endif

// The sums over one of `slices` parts of K. The first also has the residue.
INLINE void multiply(PARAMETERS, place_t place, uint slice, uint slices,
                     sum8_t sums[DOWN][ACROSS]) {
    uint length = BLOCKS(k - RESIDUE, slices * STEP) * STEP, start = RESIDUE + slice * length;
    EACH_BLOCK sums[i][j] = 0;
    accumulate(ARGUMENTS, place, 0, slice ? 0 : RESIDUE, true, sums);
    accumulate(ARGUMENTS, place, start, min(start + length, k), false, sums);
}

#define ENTRY(sub_groups)                             \
    __attribute__((intel_reqd_sub_group_size(WIDTH))) \
    __attribute__((reqd_work_group_size(WIDTH * sub_groups, 1, 1))) kernel void

ENTRY(SUB_GROUPS) NAME(PARAMETERS) {
    GO_TO_MATRIX(A_SIZE(8), B_SIZE);
    uint sub_group = get_group_id(0) * SUB_GROUPS + get_sub_group_id();
    place_t place = {get_group_id(1) * DOWN, sub_group * USED_ACROSS, DOWN, USED_ACROSS, 8};
    sum8_t sums[DOWN][ACROSS];
    multiply(ARGUMENTS, place, 0, 1, sums);

    EACH_BLOCK {
        uint top = (place.top + i) * 8, column = (place.left + j) * WIDTH + LANE;
        sum_t rows[8];
        vstore8(sums[i][j], 0, rows);
        UNROLL for (uint row = 0; row < 8; row++)
            if (top + row < m && column < n) c[(top + row) * n + column] = rows[row];
    }
}

ENTRY(SLICES) JOIN(NAME, _rows)(PARAMETERS) {
    local sum_t parts[SLICES][8][ACROSS][WIDTH];
    GO_TO_MATRIX(A_SIZE(m), B_SIZE);
    place_t place = {0, get_group_id(0) * ACROSS, 1, ACROSS, m};
    uint slice = get_sub_group_id();
    sum8_t sums[DOWN][ACROSS];
    multiply(ARGUMENTS, place, slice, SLICES, sums);
#define SHARE(row) parts[slice][row][j][LANE] = sums[0][j].s##row
    EACH_ACROSS EIGHT(SHARE);
    barrier(CLK_LOCAL_MEM_FENCE);

    uint row = slice / ACROSS, block = slice % ACROSS, column = (place.left + block) * WIDTH + LANE;
    if (row < m && column < n) {
        sum_t sum = 0;
        UNROLL for (uint i = 0; i < SLICES; i++) sum += parts[i][row][block][LANE];
        c[row * n + column] = sum;
    }
}
