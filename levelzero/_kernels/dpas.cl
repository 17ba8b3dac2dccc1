// The kernels for the matrix unit. The build defines WIDTH, the device's smallest sub-group size.
//
// One DPAS takes a step of 32 bytes along K, for a block of 8 rows and WIDTH columns. Lane i holds
// column i of B and of C, and the i-th part of each row of A. A sub-group keeps several blocks of C
// in registers.
//
// LAYOUT_blocks  A is [m/8][steps][8 rows][32 bytes] and B is [n/WIDTH][steps][8][WIDTH] words, both
//                padded with zeros, so that one block read fetches an operand.
// LAYOUT_plain   A and B are row-major and unpadded. The partial tile of 32 along K comes first.
// LAYOUT_int4    A is in blocks. DPAS takes code - zero, which is exact; the sums are then scaled.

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

// The blocks of C that a sub-group holds, down and across, and the sub-groups of a group, across.
#if defined LAYOUT_blocks
#define DOWN 4
#define ACROSS 2
#elif defined LAYOUT_plain
#define DOWN 2
#define ACROSS 2
#else
#define DOWN 3  // 4 spills on Nova Lake P
#define ACROSS 1
#endif
#define SUB_GROUPS 4

#define LANE get_sub_group_local_id()

// Past the last row or column the loads repeat it, and those sums are never stored. Past the end of
// K they give zeros, or for int4 a finite B beside a zero A.

#ifdef LAYOUT_plain

// `count` elements from `first`, `stride` apart, in one word. `at` is the first one's place in K.
INLINE uint gather(global const ushort *first, uint stride, uint count, uint at, uint end,
                   bool partial) {
    uint word = 0;
    UNROLL for (uint i = 0; i < count; i++)
        if (!partial || at + i < end) word |= (uint)first[(at + i) * stride] << (16 * i);
    return word;
}

INLINE a_block_t load_a(PARAMETERS, uint block, uint at, uint end, bool partial) {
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

INLINE uint block_offset(uint block, uint blocks, uint k, uint at) {
    return (min(block, blocks - 1) * BLOCKS(k, STEP) + at / STEP) * 8 * WIDTH;
}

INLINE a_block_t load_a(PARAMETERS, uint block, uint at, uint end, bool partial) {
    return AS_A_BLOCK(READ_A(a + block_offset(block, BLOCKS(m, 8), k, at)));
}

#ifdef LAYOUT_blocks

INLINE int8 load_b(PARAMETERS, uint block, uint at, uint end, bool partial) {
    return as_int8(intel_sub_group_block_read8(b + block_offset(block, BLOCKS(n, WIDTH), k, at)));
}

#else

// The power of two in a scale that goes into B, which stays exact. bfloat16 has the range of the
// sums, so without it they could overflow before a small scale is applied. 16 times it is finite.
INLINE float early_factor(float scale) {
#ifdef TYPE_float16
    return 1;
#else
    return as_float(clamp(as_uint(scale) & 0xffu << 23, 1u << 23, 247u << 23));
#endif
}

// The rest of the scale, exactly, which a GPU's division need not give.
INLINE float late_factor(float scale) {
    return scale * as_float((254u << 23) - as_uint(early_factor(scale)));
}

// Two neighbouring codes, less the zero point and times `factor`, in A's type.
INLINE int decode_pair(uint word, uint index, int zero, float factor) {
    float2 pair = (float2)(code_minus_zero(word, index, zero), code_minus_zero(word, index + 1, zero));
    pair *= factor;
#ifdef TYPE_float16
    ushort2 halves;
    vstore_half2(pair, 0, (private half *)&halves);
    return as_int(halves);
#else
    return as_int(as_ushort4(pair).odd);
#endif
}

INLINE int8 load_b(PARAMETERS, uint block, uint at, uint end, bool partial) {
    uint column = min(block * WIDTH + LANE, n - 1);
    uint low = b[at / 8 * n + column], high = b[(at / 8 + 1) * n + column];
    uint shared = (end - 1) / group * n + column;
    int zero = zeros[shared];
    float factor = early_factor(scales[shared]);
#define WORD(i) decode_pair(i < 4 ? low : high, 2 * (i % 4), zero, factor)
    return (int8)(EIGHT(WORD));
}

#endif
#endif

// The part of C that one sub-group computes, counted in blocks.
typedef struct {
    uint top, left, down, across;
} place_t;

#define EACH_BLOCK                               \
    UNROLL for (uint i = 0; i < DOWN; i++)       \
        UNROLL for (uint j = 0; j < ACROSS; j++) \
            if (i < place.down && j < place.across)

// Add the products from `start` to `end` along K. `partial` says that this may end within a step.
INLINE void accumulate(PARAMETERS, place_t place, uint start, uint end, bool partial,
                       sum8_t sums[DOWN][ACROSS]) {
    for (uint at = start; at < end; at += STEP) {
        a_block_t a_blocks[DOWN];
        int8 b_blocks[ACROSS];
        UNROLL for (uint i = 0; i < DOWN; i++)
            if (i < place.down) a_blocks[i] = load_a(ARGUMENTS, place.top + i, at, end, partial);
        UNROLL for (uint j = 0; j < ACROSS; j++)
            if (j < place.across) b_blocks[j] = load_b(ARGUMENTS, place.left + j, at, end, partial);
        EACH_BLOCK sums[i][j] = DPAS(a_blocks[i], b_blocks[j], sums[i][j]);
    }
}

INLINE void store(PARAMETERS, uint top, uint column, sum8_t block) {
    sum_t rows[8];
    vstore8(block, 0, rows);
    UNROLL for (uint i = 0; i < 8; i++)
        if (top + i < m && column < n) c[(top + i) * n + column] = rows[i];
}

INLINE void multiply(PARAMETERS, uint down, uint across) {
    uint sub_group = get_group_id(0) * SUB_GROUPS + get_sub_group_id();
    place_t place = {get_group_id(1) * down, sub_group * across, down, across};
    sum8_t sums[DOWN][ACROSS];
    EACH_BLOCK sums[i][j] = 0;

#if defined LAYOUT_blocks
    accumulate(ARGUMENTS, place, 0, k, false, sums);
#elif defined LAYOUT_plain
    accumulate(ARGUMENTS, place, 0, k % 32, true, sums);
    accumulate(ARGUMENTS, place, k % 32, k, false, sums);
#else
    for (uint start = 0; start < k; start += group) {
        sum8_t unscaled[DOWN][ACROSS];
        EACH_BLOCK unscaled[i][j] = 0;
        accumulate(ARGUMENTS, place, start, min(start + group, k), false, unscaled);
        EACH_BLOCK {
            float scale = scales[start / group * n + min((place.left + j) * WIDTH + LANE, n - 1)];
            sums[i][j] = fma(unscaled[i][j], (float8)late_factor(scale), sums[i][j]);
        }
    }
#endif

    EACH_BLOCK store(ARGUMENTS, (place.top + i) * 8, (place.left + j) * WIDTH + LANE, sums[i][j]);
}

#define ENTRY                                         \
    __attribute__((intel_reqd_sub_group_size(WIDTH))) \
    __attribute__((reqd_work_group_size(WIDTH * SUB_GROUPS, 1, 1))) kernel void

ENTRY NAME(PARAMETERS) { multiply(ARGUMENTS, DOWN, ACROSS); }

ENTRY JOIN(NAME, _rows)(PARAMETERS) { multiply(ARGUMENTS, 1, 1); }
