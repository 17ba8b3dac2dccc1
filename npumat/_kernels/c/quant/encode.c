/* Floats to codes. The twins are npumat/_quant/encode_mx.py and encode_affine.py. */
#include "quant.h"

/* `count` floats of a row, widened into `buffer` and padded with zeros to whole blocks if need be. */
NM_INLINE const float *read_span(const quant_job *job, ptrdiff_t row, ptrdiff_t start,
                                 ptrdiff_t count, float *restrict buffer) {
    const char *restrict x = item(&job->values, row, start);
    if (job->value_type == FLOAT32 && count % BLOCK == 0) return (const float *)x;
    if (job->value_type == FLOAT32)
        memcpy(buffer, x, count * 4);
    else if (job->value_type == FLOAT16)
        for (ptrdiff_t i = 0; i < count; i++) buffer[i] = load_float(x + 2 * i, FLOAT16);
    else
        for (ptrdiff_t i = 0; i < count; i++) buffer[i] = load_float(x + 2 * i, BFLOAT16);
    memset(buffer + count, 0, (NM_ROUND_UP(count, BLOCK) - count) * 4);
    return buffer;
}

/* Stores a span of codes. If `count` is odd, codes[count] is zero. */
NM_INLINE void write_span(const quant_job *job, ptrdiff_t row, ptrdiff_t start, ptrdiff_t count,
                          const uint8_t *restrict codes) {
    uint8_t *restrict data = nm_row(&job->data, row);
    if (!job->packed) {
        memcpy(data + start, codes, count);
        return;
    }
    for (ptrdiff_t i = 0; i < (count + 1) / 2; i++)
        data[start / 2 + i] = (codes[2 * i] & 15) | codes[2 * i + 1] << 4;
}

/* x rounded to nearest even and held to -limit..limit, for limit < 2^22. NaN gives 0. */
NM_INLINE int32_t nearest(float x, float limit) {
    int32_t bits = nm_bits(x), magnitude = bits & MAGNITUDE;
    magnitude = pick(magnitude > INFINITE, 0, NM_MIN(magnitude, (int32_t)nm_bits(limit)));
    return nm_bits(nm_float(magnitude | (bits & ~MAGNITUDE)) + 0x1.8p23f) - nm_bits(0x1.8p23f);
}

/* ---- MX ---- */

NM_INLINE int scale_byte(const float *x, int32_t carry, int emax) {
    int32_t peak = 0;
    KEEP_LOOP
    for (int i = 0; i < BLOCK; i++) peak = NM_MAX(peak, (int32_t)(nm_bits(x[i]) & MAGNITUDE));
    if (peak >= INFINITE) return NAN_SCALE;
    if (peak <= MANTISSA) peak = 2 * peak - (1 << 23);
    int byte = ((peak + carry) >> 23) - emax;
    return NM_MIN(NM_MAX(byte, 0), 254);
}

NM_INLINE void float_codes(const float *restrict x, float factor, mx_element e,
                           uint8_t *restrict codes) {
    const int shift = 23 - e.mantissa_bits;
    const int32_t lowest = (127 + e.emin) << 23, largest = nm_bits(e.largest);
    KEEP_LOOP
    for (int i = 0; i < BLOCK; i++) {
        uint32_t bits = nm_bits(x[i] * factor);
        int32_t magnitude = NM_MIN((int32_t)(bits & MAGNITUDE), largest);
        int32_t exponent = NM_MAX(magnitude & INFINITE, lowest), large = exponent + (shift << 23);
        int32_t steps = nm_bits(nm_float(magnitude) + nm_float(large)) - large;
        codes[i] = (steps + ((exponent - lowest) >> shift)) | (bits >> 31 << (e.bits - 1));
    }
}

NM_INLINE void fixed_codes(const float *restrict x, float factor, uint8_t *restrict codes) {
    KEEP_LOOP
    for (int i = 0; i < BLOCK; i++) {
        int32_t code = nearest(x[i] * factor * 64, 128);
        codes[i] = NM_MIN(code, 127);
    }
}

NM_INLINE void encode_mx(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    const mx_element element = job->element;
    float buffer[SPAN];
    uint8_t codes[SPAN];
    for (ptrdiff_t row = begin; row < end; row++)
        for (ptrdiff_t start = 0; start < job->values.cols; start += SPAN) {
            ptrdiff_t count = NM_MIN(SPAN, job->values.cols - start);
            const float *x = read_span(job, row, start, count, buffer);
            uint8_t *scales = (uint8_t *)nm_row(&job->scales, row) + start / BLOCK;
            for (ptrdiff_t i = 0; i < count; i += BLOCK)
                scales[i / BLOCK] = scale_byte(x + i, job->carry, element.emax);
            for (ptrdiff_t i = 0; i < count; i += BLOCK) {
                int byte = scales[i / BLOCK];
                float factor = byte >= 254 ? 0x1p-127f : nm_float((uint32_t)(254 - byte) << 23);
                if (byte == NAN_SCALE)
                    memset(codes + i, 0, BLOCK);
                else if (element.fixed)
                    fixed_codes(x + i, factor, codes + i);
                else
                    float_codes(x + i, factor, element, codes + i);
            }
            write_span(job, row, start, count, codes);
        }
}
QUANT_TASK(encode_mx)

/* ---- Affine ---- */

/* Widens scales[group] to the largest positive value, and zero_points[group] to the largest
 * magnitude of a negative one. Both are float32 bits, which order as the values do, NaN last. */
NM_INLINE void extremes(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    float buffer[SPAN];
    for (ptrdiff_t row = begin; row < end; row++)
        for (ptrdiff_t start = 0; start < job->values.cols; start += SPAN) {
            ptrdiff_t count = NM_MIN(SPAN, job->values.cols - start);
            const float *x = read_span(job, row, start, count, buffer);
            int32_t *above = nm_row(&job->scales, row), *below = nm_row(&job->zero_points, row);
            for (ptrdiff_t i = 0, group = start / job->group_size; i < count; group++) {
                int32_t high = above[group], low = below[group];
                for (ptrdiff_t stop = run_end(job, group, start + count) - start; i < stop; i++) {
                    int32_t bits = nm_bits(x[i]), flipped = bits ^ ~MAGNITUDE;
                    high = NM_MAX(high, bits);
                    low = NM_MAX(low, flipped);
                }
                above[group] = high, below[group] = low;
            }
        }
}
QUANT_TASK(extremes)

NM_INLINE void encode_affine(const quant_job *job, ptrdiff_t begin, ptrdiff_t end) {
    const int32_t most = job->packed ? 7 : 127;
    float buffer[SPAN];
    uint8_t codes[SPAN + 1];
    for (ptrdiff_t row = begin; row < end; row++)
        for (ptrdiff_t start = 0; start < job->values.cols; start += SPAN) {
            ptrdiff_t count = NM_MIN(SPAN, job->values.cols - start);
            const float *x = read_span(job, row, start, count, buffer);
            for (ptrdiff_t i = 0, group = start / job->group_size; i < count; group++) {
                float scale = load_float(item(&job->scales, row, group), job->scale_type);
                int32_t zero = zero_point(job, row, group);
                for (ptrdiff_t stop = run_end(job, group, start + count) - start; i < stop; i++) {
                    int32_t code = nearest(x[i] / scale, 256) + zero;
                    code = NM_MIN(code, most);
                    codes[i] = NM_MAX(code, -most - 1);
                }
            }
            codes[count] = 0;
            write_span(job, row, start, count, codes);
        }
}
QUANT_TASK(encode_affine)
