/* Codes to float32. The twin is npumat/_quant/decode.py. */
#include "quant.h"

/* `count` codes of a row, one a byte, in `buffer` if need be. `sign` is 8 to extend a nibble's. */
NM_INLINE const uint8_t *read_codes(const quant_job *job, ptrdiff_t row, ptrdiff_t start,
                                    ptrdiff_t count, uint8_t sign, uint8_t *restrict buffer) {
    const uint8_t *restrict data = nm_row(&job->data, row);
    if (!job->packed) return data + start;
    for (ptrdiff_t i = 0; i < (count + 1) / 2; i++) {
        uint8_t pair = data[start / 2 + i];
        buffer[2 * i] = ((pair & 15) ^ sign) - sign;
        buffer[2 * i + 1] = ((pair >> 4) ^ sign) - sign;
    }
    return buffer;
}

typedef struct {
    float scale, zero;
} affine_group;

NM_INLINE affine_group read_group(const quant_job *job, ptrdiff_t row, ptrdiff_t group) {
    float scale = load_float(item(&job->scales, row, group), job->scale_type);
    return (affine_group){scale, (float)zero_point(job, row, group)};
}

NM_INLINE void decode_runs(const quant_job *job, ptrdiff_t row, ptrdiff_t start, ptrdiff_t count,
                           const int8_t *restrict codes, float *restrict out) {
    for (ptrdiff_t i = 0, group = start / job->group_size; i < count; group++) {
        affine_group g = read_group(job, row, group);
        for (ptrdiff_t stop = run_end(job, group, start + count) - start; i < stop; i++)
            out[i] = ((float)codes[i] - g.zero) * g.scale;
    }
}

/* Columns in activation order. The row's groups are read once, if they fit in a table. */
NM_INLINE void decode_scattered(const quant_job *job, ptrdiff_t row, ptrdiff_t start,
                                ptrdiff_t count, const int8_t *restrict codes, float *restrict out) {
    const int32_t *groups = (const int32_t *)job->group_index.data + start;
    const ptrdiff_t known = job->scales.cols <= count ? job->scales.cols : 0;
    affine_group table[SPAN];
    for (ptrdiff_t group = 0; group < known; group++) table[group] = read_group(job, row, group);
    for (ptrdiff_t i = 0; i < count; i++) {
        affine_group g = known ? table[groups[i]] : read_group(job, row, groups[i]);
        out[i] = ((float)codes[i] - g.zero) * g.scale;
    }
}

NM_INLINE void decode_affine(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    uint8_t buffer[SPAN];
    for (ptrdiff_t row = begin; row < end; row++)
        for (ptrdiff_t start = 0; start < job->values.cols; start += SPAN) {
            ptrdiff_t count = NM_MIN(SPAN, job->values.cols - start);
            const int8_t *codes = (const int8_t *)read_codes(job, row, start, count, 8, buffer);
            float *out = (float *)nm_row(&job->values, row) + start;
            if (job->group_index.data)
                decode_scattered(job, row, start, count, codes, out);
            else
                decode_runs(job, row, start, count, codes, out);
        }
}
QUANT_TASK(decode_affine)

/* Unsigned codes, whose `zero_points` are float offsets. */
NM_INLINE void decode_offset(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    uint8_t buffer[SPAN];
    for (ptrdiff_t row = begin; row < end; row++)
        for (ptrdiff_t start = 0; start < job->values.cols; start += SPAN) {
            ptrdiff_t count = NM_MIN(SPAN, job->values.cols - start);
            const uint8_t *restrict codes = read_codes(job, row, start, count, 0, buffer);
            float *restrict out = (float *)nm_row(&job->values, row) + start;
            for (ptrdiff_t i = 0, group = start / job->group_size; i < count; group++) {
                float scale = load_float(item(&job->scales, row, group), job->scale_type);
                float offset = load_float(item(&job->zero_points, row, group), job->scale_type);
                for (ptrdiff_t stop = run_end(job, group, start + count) - start; i < stop; i++)
                    out[i] = (float)codes[i] * scale + offset;
            }
        }
}
QUANT_TASK(decode_offset)

/* Only the 8-bit types have `specials`: codes above the largest value's, which are inf or NaN. */
NM_INLINE void float_values(const uint8_t *restrict codes, ptrdiff_t count, float scale,
                            mx_element e, int specials, float *restrict out) {
    const int shift = 23 - e.mantissa_bits;
    const int32_t bias = (126 + e.emin) << 23, lowest = bias + (1 << 23);
    const int32_t largest = nm_bits(e.largest), magnitude = (1 << (e.bits - 1)) - 1;
    KEEP_LOOP
    for (ptrdiff_t i = 0; i < count; i++) {
        /* Read as if it were normal, a subnormal v comes out as (v + lowest) / 2. */
        int32_t code = codes[i], normal = ((code & magnitude) << shift) + bias;
        int32_t subnormal = nm_bits(nm_float(normal) + nm_float(normal) - nm_float(lowest));
        int32_t bits = NM_MIN(normal, subnormal);
        if (specials) bits |= -(normal > largest) & INFINITE;
        out[i] = nm_float(bits | (uint32_t)code >> (e.bits - 1) << 31) * scale;
    }
}

NM_INLINE void block_values(const uint8_t *restrict codes, ptrdiff_t count, float scale,
                            mx_element e, float *restrict out) {
    if (e.fixed) {
        KEEP_LOOP
        for (ptrdiff_t i = 0; i < count; i++) out[i] = (float)(int8_t)codes[i] * 0x1p-6f * scale;
    } else if (e.bits == 8) {
        float_values(codes, count, scale, e, 1, out);
    } else {
        float_values(codes, count, scale, e, 0, out);
    }
}

NM_INLINE float scale_value(uint32_t byte) {
    return nm_float(byte == NAN_SCALE ? 0x7fc00000 : byte ? byte << 23 : 1 << 22);
}

NM_INLINE void decode_blocks(const quant_job *job, int block, ptrdiff_t begin, ptrdiff_t end) {
    const mx_element element = job->element;
    uint8_t buffer[SPAN];
    for (ptrdiff_t row = begin; row < end; row++)
        for (ptrdiff_t start = 0; start < job->values.cols; start += SPAN) {
            ptrdiff_t count = NM_MIN(SPAN, job->values.cols - start);
            const uint8_t *codes = read_codes(job, row, start, count, 0, buffer);
            float *out = (float *)nm_row(&job->values, row) + start;
            for (ptrdiff_t i = 0; i < count; i += block) {
                const char *stored = item(&job->scales, row, (start + i) / block);
                float scale = block == BLOCK ? scale_value((uint8_t)*stored)
                                             : load_float(stored, FLOAT32);
                if (count - i >= block)
                    block_values(codes + i, block, scale, element, out + i);
                else
                    block_values(codes + i, count - i, scale, element, out + i);
            }
        }
}

NM_INLINE void decode_mx(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    decode_blocks(job, BLOCK, begin, end);
}
QUANT_TASK(decode_mx)

NM_INLINE void decode_nvfp4(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    decode_blocks(job, NVFP4_BLOCK, begin, end);
}
QUANT_TASK(decode_nvfp4)
