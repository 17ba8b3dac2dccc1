// Software for the matrix_mad built-ins, from the text of cl_intel_subgroup_matrix_multiply_accumulate.
// Lane i holds column i of B and of the sums, and the i-th part of each row of A.
//
// PoCL's sub-group functions go wrong when the sub-groups of a group loop unequally often. So lanes
// share A through a log instead: each call notes its own part there, and reads its neighbours' from
// an earlier run of the same launch. The global offset, which no kernel uses, gives the log's
// address and the entries for each work item. An item's first entry counts its calls.

static global uint8 *log_of_lane(uint lane) {
    size_t group = (get_group_id(2) * get_num_groups(1) + get_group_id(1)) * get_num_groups(0);
    size_t item = (group + get_group_id(0)) * get_local_size(0) + get_local_id(0);
    item += (size_t)lane - get_sub_group_local_id();
    return (global uint8 *)get_global_offset(0) + item * get_global_offset(1);
}

static uint note(uint8 parts) {
    global uint8 *log = log_of_lane(get_sub_group_local_id());
    uint call = min(++log->s0, (uint)get_global_offset(1) - 1);
    log[call] = parts;
    return call;
}

// For each row, the word at `index` of the 32 bytes that the lanes hold between them.
static uint8 words_of_8(uint call, uint index) { return log_of_lane(index)[call]; }

static uint8 words_of_16(uint call, uint index) {
    return log_of_lane(2 * index)[call] & 0xffff | log_of_lane(2 * index + 1)[call] << 16;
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

#define STAND_IN(name, part, sum, words_of, dot)                                \
    __attribute__((overloadable)) sum##8 name(part##8 a, int8 b, sum##8 sums) { \
        uint call = note(convert_uint8(a));                                     \
        for (uint index = 0; index < 8; index++) {                              \
            uint8 words = words_of(call, index);                                \
            for (uint row = 0; row < 8; row++)                                  \
                sums[row] = dot(words[row], b[index], sums[row]);               \
        }                                                                       \
        return sums;                                                            \
    }

#define BOTH_WIDTHS(name, sum, dot)           \
    STAND_IN(name, int, sum, words_of_8, dot) \
    STAND_IN(name, short, sum, words_of_16, dot)

BOTH_WIDTHS(intel_sub_group_f16_f16_matrix_mad_k16, float, dot_f16)
BOTH_WIDTHS(intel_sub_group_bf16_bf16_matrix_mad_k16, float, dot_bf16)
BOTH_WIDTHS(intel_sub_group_i8_i8_matrix_mad_k32, int, dot_i8)
