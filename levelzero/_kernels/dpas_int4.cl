// Part of dpas.cl: the loop that decodes int4 and multiplies by it.
//
// No code is converted. Its four bits go into the mantissa of a float `base`, where the lowest is
// worth one unit, which gives base + code + 8. Taking off base + zero + 8 leaves code - zero, exactly.

// Put the code at `bit` of `codes` into `base`. Flipping its sign bit adds the 8.
#define WITH_CODE(base, codes, bit) ((codes) & 0xf << (bit) ^ ((base) | 8 << (bit)))

#ifdef TYPE_float16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

// What decodes the codes of one group, and the factor that its sums still need.
typedef struct {
    half offsets[2];
    float factor;
} decoder_t;

INLINE decoder_t decoder_for(float scale, int zero) {
    return (decoder_t){{(half)(1024 + 8 + zero), (half)(64 + 8 + zero)}, scale};
}

// Codes 2i and 2i + 1 of a word. A unit is bit 0 of the float16 1024, and bit 4 of 64.
INLINE int decode_pair(decoder_t decoder, uint word, uint i) {
    ushort codes = as_ushort2(word)[i / 2] >> i % 2 * 8;
    half even = as_half((ushort)WITH_CODE(0x6400, codes, 0)) - decoder.offsets[0];
    half odd = as_half((ushort)WITH_CODE(0x5400, codes, 4)) - decoder.offsets[1];
    return as_int((half2)(even, odd));
}

#else

typedef struct {
    uint bases[4];
    float offsets[4], factor;
} decoder_t;

// bfloat16 has the range of the sums, which could overflow before a small scale is applied. So the
// unit is the scale's power of two, kept from 2^-126 to 2^100 so that every base is finite.
INLINE decoder_t decoder_for(float scale, int zero) {
    uint unit = clamp(as_uint(scale) & 0xffu << 23, 1u << 23, 227u << 23);
    decoder_t decoder;
    UNROLL for (uint i = 0; i < 4; i++) {
        decoder.bases[i] = unit + (23 - 4 * i << 23);
        decoder.offsets[i] = as_float(decoder.bases[i] + (zero + 8 << 4 * i));
    }
    decoder.factor = scale * as_float((254u << 23) - unit);  // a GPU's division need not be exact
    return decoder;
}

// Codes 2i and 2i + 1 of a word, decoded in float32, whose upper half is their bfloat16.
INLINE int decode_pair(decoder_t decoder, uint word, uint i) {
    uint codes = word >> i / 2 * 16, nibble = i % 2 * 2;
#define DECODE(j) as_float(WITH_CODE(decoder.bases[j], codes, 4 * (j))) - decoder.offsets[j]
    return as_uint(DECODE(nibble + 1)) | as_ushort2(DECODE(nibble)).s1;
}

#endif

// As in dpas.cl. `start` may be within a group.
INLINE void accumulate(PARAMETERS, place_t place, uint start, uint end, bool partial,
                       sum8_t sums[DOWN][ACROSS]) {
    uint first = start / group, columns[ACROSS];
    global const a_t *rows[DOWN];
    global const b_t *codes[ACROSS];
    EACH_DOWN rows[i] = a_block(ARGUMENTS, place.top + i, place.height, start);
    EACH_ACROSS {
        codes[j] = b_block(ARGUMENTS, place.left + j, start);
        columns[j] = min((place.left + j) * WIDTH + LANE, n - 1);
    }
    SKIP_GROUPS(first);

    for (uint at = start, group_end = (first + 1) * group; at < end; group_end += group) {
        decoder_t decoders[ACROSS];
        sum8_t unscaled[DOWN][ACROSS];
        EACH_ACROSS decoders[j] = decoder_for(scales[columns[j]], zeros[columns[j]]);
        EACH_BLOCK unscaled[i][j] = 0;
        do {
            int8 decoded[ACROSS];
            EACH_ACROSS {
                uint2 words = intel_sub_group_block_read2(codes[j]);
#define PAIR(i) decode_pair(decoders[j], i < 4 ? words.s0 : words.s1, i % 4)
                decoded[j] = (int8)(EIGHT(PAIR));
                codes[j] += B_WORDS * WIDTH;
            }
            EACH_DOWN {
                a_block_t block = AS_A_BLOCK(READ_A(rows[i]));
                EACH_ACROSS unscaled[i][j] = DPAS(block, decoded[j], unscaled[i][j]);
                rows[i] += place.height * WIDTH;
            }
            at += STEP;
        } while (at < min(group_end, end));
        EACH_BLOCK sums[i][j] = fma(unscaled[i][j], (float8)decoders[j].factor, sums[i][j]);
        SKIP_GROUPS(1);
    }
}
