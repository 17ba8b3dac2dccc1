// Software for the matrix_mad built-ins, from the text of cl_intel_subgroup_matrix_multiply_accumulate.
// Lane i holds column i of B and of the sums, and the i-th part of each row of A.

// The word at `index` of the 32 bytes of a row that the lanes hold between them.
static uint row_word_8(int part, uint index) { return sub_group_broadcast((uint)part, index); }

static uint row_word_16(short part, uint index) {
    uint bits = as_ushort(part);
    return sub_group_broadcast(bits, 2 * index) | sub_group_broadcast(bits, 2 * index + 1) << 16;
}

static float dot_f16(uint x, uint y, float sum) {
    float2 p = vload_half2(0, (private half *)&x) * vload_half2(0, (private half *)&y);
    return sum + p.s0 + p.s1;
}

static float dot_bf16(uint x, uint y, float sum) {
    sum += as_float(x << 16) * as_float(y << 16);
    return sum + as_float(x & 0xffff0000) * as_float(y & 0xffff0000);
}

static int dot_i8(uint x, uint y, int sum) {
    int4 p = convert_int4(as_char4(x)) * convert_int4(as_char4(y));
    return sum + p.s0 + p.s1 + p.s2 + p.s3;
}

#define STAND_IN(name, part, sum, row_word, dot)                                  \
    __attribute__((overloadable)) sum##8 name(part##8 a, int8 b, sum##8 sums) {   \
        for (uint row = 0; row < 8; row++)                                        \
            for (uint index = 0; index < 8; index++)                              \
                sums[row] = dot(row_word(a[row], index), b[index], sums[row]);    \
        return sums;                                                              \
    }

#define BOTH_WIDTHS(name, sum, dot)           \
    STAND_IN(name, int, sum, row_word_8, dot) \
    STAND_IN(name, short, sum, row_word_16, dot)

BOTH_WIDTHS(intel_sub_group_f16_f16_matrix_mad_k16, float, dot_f16)
BOTH_WIDTHS(intel_sub_group_bf16_bf16_matrix_mad_k16, float, dot_bf16)
BOTH_WIDTHS(intel_sub_group_i8_i8_matrix_mad_k32, int, dot_i8)
