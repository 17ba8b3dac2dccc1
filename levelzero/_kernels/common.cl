// Shared by every kernel. The build defines NAME, one TYPE_* and one LAYOUT_*.
//
// Each kernel computes C[m,n] = A[m,k] B[k,n], with C row-major and unpadded. A module has two entry
// points: NAME, and NAME_rows for a few rows of A. The third axis of the grid is a batch, whose
// matrices follow one another in each array. The host keeps every buffer under 2 GiB, so 32-bit
// indices suffice.

#define JOIN_(x, y) x##y
#define JOIN(x, y) JOIN_(x, y)
#define UNROLL __attribute__((opencl_unroll_hint))
#define INLINE static inline __attribute__((always_inline))
#define EIGHT(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#define BLOCKS(count, size) (((count) + (size) - 1) / (size))

#ifdef TYPE_int8
typedef int sum_t;
typedef int8 sum8_t;
#else
typedef float sum_t;
typedef float8 sum8_t;
#endif

#ifdef LAYOUT_int4
// B is words of eight signed codes along K, the first lowest; scales and zeros are [groups][n].
// K with its padding, and `group`, the elements that share a scale, are multiples of 16.
#define MORE_PARAMETERS , global const float *scales, global const char *zeros, uint group
#define MORE_ARGUMENTS , scales, zeros, group
#define SKIP_GROUPS(count) (scales += (count) * n, zeros += (count) * n)
#else
#define MORE_PARAMETERS
#define MORE_ARGUMENTS
#define SKIP_GROUPS(count) (void)0
#endif

// Point the parameters at this group's matrices, given the array elements of one A and one B.
#define GO_TO_MATRIX(a_size, b_size)                                     \
    uint matrix = get_group_id(2);                                       \
    a += matrix * (a_size), b += matrix * (b_size), c += matrix * m * n; \
    SKIP_GROUPS(matrix * BLOCKS(k, group))

#define PARAMETERS                                                                      \
    global const a_t *restrict a, global const b_t *restrict b, global sum_t *restrict c, \
        uint m, uint k, uint n MORE_PARAMETERS
#define ARGUMENTS a, b, c, m, k, n MORE_ARGUMENTS
