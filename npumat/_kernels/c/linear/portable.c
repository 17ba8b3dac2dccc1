/* Any CPU: the compiler makes what it can of the vectors. */
#define KERNELS portable_kernels
#define TARGET
#define LANES 4
#define PER_WORD 2
enum { UNSIGNED_B = 0, ROWS_BY_4 = 2, FEW_ROWS = 12, TILE_N = 4, TILE_VECTORS = 2 };
enum { UNSIGNED_NIBBLES = 0, INT4_GAIN = 16, BLOCK_ROWS = 16, RECORD_BYTES = 32 };
enum { DOT_ROWS = 1, DOT_VECTORS = 1 };
#include "vector.h"

/* Defines a load that widens one item of `type` into each element of a `vector`. */
#define WIDENING(name, type, vector)                                                        \
    INLINE vector name(const void *from) {                                                  \
        type narrow __attribute__((vector_size(sizeof(type) * 16 / sizeof((vector){0}[0])))); \
        memcpy(&narrow, from, sizeof narrow);                                               \
        return __builtin_convertvector(narrow, vector);                                     \
    }
WIDENING(load_u8, uint8_t, vu)
WIDENING(load_i8, int8_t, vi)
WIDENING(load_u16, uint16_t, vu)
WIDENING(load_small, int8_t, vs)

INLINE vf load_half(const void *from) {
    vu half = load_u16(from), bits = ((half & 0x7fff) << 13) + (112u << 23);
    vi rest = (vi)half & 0x7fff;
    bits += (vu)(rest >= 0x7c00) & 112u << 23;
    return (vf)(pick(rest < 0x400, (vu)(to_float(rest) * 0x1p-24f), bits) | (half & 0x8000) << 16);
}

INLINE void store_i8(void *to, vi x) { memcpy(to, (int8_t[]){x[0], x[1], x[2], x[3]}, 4); }
INLINE void store_u16(void *to, vu x) { memcpy(to, (uint16_t[]){x[0], x[1], x[2], x[3]}, 8); }
INLINE void store_half(void *to, vf x) {
    store_u16(to, (vu){nm_to_half(x[0]), nm_to_half(x[1]), nm_to_half(x[2]), nm_to_half(x[3])});
}
INLINE vf multiply_add(vf a, vf b, vf c) { return a * b + c; }
INLINE vi larger(vi a, vi b) { return (vi)pick(a > b, (vu)a, (vu)b); }
INLINE vf minimum(vf a, vf b) { return (vf)pick(a < b, (vu)a, (vu)b); }
INLINE vu add_halves(vu x, int integers) { return x; }

INLINE vu product_add(vu a, vu b, vu sums) { return (vu)((vf)a * (vf)b + (vf)sums); }

INLINE vu dot_add(vu a, vu b, vu sums) {
    vu products = (vu)((vs)a * (vs)b); /* each fits 16 bits */
    return sums + (vu)((vi)(products << 16) >> 16) + (vu)((vi)products >> 16);
}

INLINE vf fp4_table(vf scale) { return scale; }
INLINE vf fp4_values(vu codes, vf scale) {
    static const float values[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.0, -.5, -1, -1.5, -2, -3, -4, -6};
    codes &= 15;
    return (vf){values[codes[0]], values[codes[1]], values[codes[2]], values[codes[3]]} * scale;
}

INLINE vb look_up(vb table, vb indices) {
    for (int i = 0; i < VECTOR_BYTES; i++) indices[i] = table[indices[i]];
    return indices;
}

INLINE vs low_bytes(vu x) { return (vs)(x << 8) >> 8; }

INLINE void dot_word(int format, int word, const int8_t *a, vu b, partial *dot) {
    vu x = splat_word_of(a, word);
    vu pairs = (vu)(low_bytes(x) * low_bytes(b) + ((vs)x >> 8) * ((vs)b >> 8));
    dot->wide[0] += (vu)((vi)(pairs << 16) >> 16) + (vu)((vi)pairs >> 16);
}
INLINE partial open_dot(int32_t start) { return (partial){{splat_word(start)}}; }
INLINE vf close_dot(partial dot) { return to_float((vi)dot.wide[0]); }

#include "kernels.h"
