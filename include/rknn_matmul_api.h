/* The matmul ABI of Rockchip's librknnrt 2.3.2, in the vendor's spelling.
 *
 * These are npumat's own declarations, checked against the sizes, offsets and values that the
 * vendor's headers give. A name without a "since" is in every runtime from 1.5.2 on.
 */
#ifndef NPUMAT_RKNN_MATMUL_API_H
#define NPUMAT_RKNN_MATMUL_API_H

#ifndef NPUMAT_CFFI
#include <stdint.h>

/* A context is as wide as a pointer: 32 bits on armhf. */
#if defined(__arm__) || UINTPTR_MAX == 0xffffffff
typedef uint32_t rknn_context;
#else
typedef uint64_t rknn_context;
#endif

#ifdef __cplusplus
extern "C" {
#endif
#endif /* NPUMAT_CFFI */

typedef rknn_context rknn_matmul_ctx;

#define RKNN_MEM_FLAG_ALLOC_NO_CONTEXT 131072 /* since 2.1.0 */
#define RKNN_SUCC 0
#define RKNN_ERR_FAIL -1
#define RKNN_ERR_TIMEOUT -2
#define RKNN_ERR_DEVICE_UNAVAILABLE -3
#define RKNN_ERR_MALLOC_FAIL -4
#define RKNN_ERR_PARAM_INVALID -5
#define RKNN_ERR_MODEL_INVALID -6
#define RKNN_ERR_CTX_INVALID -7
#define RKNN_ERR_INPUT_INVALID -8
#define RKNN_ERR_OUTPUT_INVALID -9
#define RKNN_ERR_DEVICE_UNMATCH -10
#define RKNN_ERR_INCOMPATILE_PRE_COMPILE_MODEL -11
#define RKNN_ERR_INCOMPATILE_OPTIMIZATION_LEVEL_VERSION -12
#define RKNN_ERR_TARGET_PLATFORM_UNMATCH -13
#define RKNN_MAX_DIMS 16
#define RKNN_MAX_NAME_LEN 256
#define RKNN_MAX_DYNAMIC_SHAPE_NUM 512

typedef enum {
    RKNN_QUERY_IN_OUT_NUM = 0,
    RKNN_QUERY_INPUT_ATTR = 1,
    RKNN_QUERY_OUTPUT_ATTR = 2,
    RKNN_QUERY_PERF_DETAIL = 3,
    RKNN_QUERY_PERF_RUN = 4,
    RKNN_QUERY_SDK_VERSION = 5,
    RKNN_QUERY_MEM_SIZE = 6,
    RKNN_QUERY_CUSTOM_STRING = 7,
    RKNN_QUERY_NATIVE_INPUT_ATTR = 8,
    RKNN_QUERY_NATIVE_OUTPUT_ATTR = 9,
    RKNN_QUERY_NATIVE_NC1HWC2_INPUT_ATTR = 8,
    RKNN_QUERY_NATIVE_NC1HWC2_OUTPUT_ATTR = 9,
    RKNN_QUERY_NATIVE_NHWC_INPUT_ATTR = 10,
    RKNN_QUERY_NATIVE_NHWC_OUTPUT_ATTR = 11,
    RKNN_QUERY_DEVICE_MEM_INFO = 12,
    RKNN_QUERY_INPUT_DYNAMIC_RANGE = 13,
    RKNN_QUERY_CURRENT_INPUT_ATTR = 14,
    RKNN_QUERY_CURRENT_OUTPUT_ATTR = 15,
    RKNN_QUERY_CURRENT_NATIVE_INPUT_ATTR = 16,
    RKNN_QUERY_CURRENT_NATIVE_OUTPUT_ATTR = 17,
    RKNN_QUERY_CMD_MAX = 18,
} rknn_query_cmd;

typedef enum {
    RKNN_TENSOR_FLOAT32 = 0,
    RKNN_TENSOR_FLOAT16 = 1,
    RKNN_TENSOR_INT8 = 2,
    RKNN_TENSOR_UINT8 = 3,
    RKNN_TENSOR_INT16 = 4,
    RKNN_TENSOR_UINT16 = 5,
    RKNN_TENSOR_INT32 = 6,
    RKNN_TENSOR_UINT32 = 7,
    RKNN_TENSOR_INT64 = 8,
    RKNN_TENSOR_BOOL = 9,
    RKNN_TENSOR_INT4 = 10, /* since 1.6.0 */
    RKNN_TENSOR_BFLOAT16 = 11, /* since 2.3.0 */
    RKNN_TENSOR_TYPE_MAX = 12, /* since 2.3.0 */
} rknn_tensor_type;

typedef enum {
    RKNN_NPU_CORE_AUTO = 0,
    RKNN_NPU_CORE_0 = 1,
    RKNN_NPU_CORE_1 = 2,
    RKNN_NPU_CORE_2 = 4,
    RKNN_NPU_CORE_0_1 = 3,
    RKNN_NPU_CORE_0_1_2 = 7,
    RKNN_NPU_CORE_ALL = 65535, /* since 2.0.0b0 */
    RKNN_NPU_CORE_UNDEFINED = 65536, /* since 2.0.0b0 */
} rknn_core_mask;

typedef enum {
    RKNN_TENSOR_MEMORY_FLAGS_ALLOC_INSIDE = 1,
    RKNN_TENSOR_MEMORY_FLAGS_FROM_FD = 2,
    RKNN_TENSOR_MEMORY_FLAGS_FROM_PHYS = 3,
    RKNN_TENSOR_MEMORY_FLAGS_UNKNOWN = 4,
} rknn_tensor_mem_flags;

typedef enum {
    RKNN_FLAG_MEMORY_FLAGS_DEFAULT = 0,
    RKNN_FLAG_MEMORY_CACHEABLE = 1,
    RKNN_FLAG_MEMORY_NON_CACHEABLE = 2,
    RKNN_FLAG_MEMORY_TRY_ALLOC_SRAM = 4, /* since 2.3.2 */
} rknn_mem_alloc_flags; /* since 2.0.0b0 */

typedef enum {
    RKNN_MEMORY_SYNC_TO_DEVICE = 1,
    RKNN_MEMORY_SYNC_FROM_DEVICE = 2,
    RKNN_MEMORY_SYNC_BIDIRECTIONAL = 3,
} rknn_mem_sync_mode; /* since 1.6.0 */

typedef enum {
    RKNN_QUANT_TYPE_PER_LAYER_SYM = 0,
    RKNN_QUANT_TYPE_PER_LAYER_ASYM = 1,
    RKNN_QUANT_TYPE_PER_CHANNEL_SYM = 2,
    RKNN_QUANT_TYPE_PER_CHANNEL_ASYM = 3,
    RKNN_QUANT_TYPE_PER_GROUP_SYM = 4,
    RKNN_QUANT_TYPE_PER_GROUP_ASYM = 5,
} rknn_matmul_quant_type; /* since 2.1.0 */

typedef enum {
    RKNN_FLOAT16_MM_FLOAT16_TO_FLOAT32 = 1,
    RKNN_INT8_MM_INT8_TO_INT32 = 2,
    RKNN_INT8_MM_INT8_TO_INT8 = 3, /* since 2.0.0b0 */
    RKNN_FLOAT16_MM_FLOAT16_TO_FLOAT16 = 4, /* since 2.0.0b0 */
    RKNN_FLOAT16_MM_INT8_TO_FLOAT32 = 5, /* since 2.0.0b0 */
    RKNN_FLOAT16_MM_INT8_TO_FLOAT16 = 6, /* since 2.0.0b0 */
    RKNN_FLOAT16_MM_INT4_TO_FLOAT32 = 7, /* since 2.0.0b0 */
    RKNN_FLOAT16_MM_INT4_TO_FLOAT16 = 8, /* since 2.0.0b0 */
    RKNN_INT8_MM_INT8_TO_FLOAT32 = 9, /* since 2.1.0 */
    RKNN_INT4_MM_INT4_TO_INT16 = 10,
    RKNN_INT8_MM_INT4_TO_INT32 = 11, /* since 2.0.0b0 */
    RKNN_FLOAT16_MM_INT4_TO_BFLOAT16 = 12, /* since 2.3.0 */
    RKNN_INT8_MM_INT4_TO_FLOAT16 = 15, /* since 2.3.2 */
} rknn_matmul_type; /* since 1.6.0 */

typedef enum {
    RKNN_MM_LAYOUT_NORM = 0,
    RKNN_MM_LAYOUT_NATIVE = 1,
    RKNN_MM_LAYOUT_TP_NORM = 2,
} rknn_matmul_layout; /* since 2.1.0 */

typedef struct {
    char api_version[256];
    char drv_version[256];
} rknn_sdk_version;

/* The data starts at virt_addr + offset. */
typedef struct {
    void *virt_addr;
    uint64_t phys_addr;
    int32_t fd;
    int32_t offset;
    uint32_t size;
    uint32_t flags;
    void *priv_data;
} rknn_tensor_mem;

/* Since 2.0.0b0. */
typedef struct {
    char name[RKNN_MAX_NAME_LEN];
    float *scale;
    int32_t scale_len;
    int32_t *zp;
    int32_t zp_len;
} rknn_quant_params;

typedef struct {
    char name[RKNN_MAX_NAME_LEN];
    uint32_t n_dims;
    uint32_t dims[RKNN_MAX_DIMS];
    uint32_t size;
    rknn_tensor_type type;
} rknn_matmul_tensor_attr;

typedef struct {
    rknn_matmul_tensor_attr A;
    rknn_matmul_tensor_attr B;
    rknn_matmul_tensor_attr C;
} rknn_matmul_io_attr;

/* Since 2.0.0b0. */
typedef struct {
    int32_t M;
    int32_t K;
    int32_t N;
} rknn_matmul_shape;

/* As of 2.1.0. In 2.0.0b0 group_size is still part of `reserved`. */
typedef struct {
    int32_t M;
    int32_t K;
    int32_t N;
    rknn_matmul_type type;
    int16_t B_layout;
    int16_t B_quant_type;
    int16_t AC_layout;
    int16_t AC_quant_type;
    int32_t iommu_domain_id;
    int16_t group_size;
    int8_t reserved[34];
} rknn_matmul_info;

int rknn_query(rknn_context context, rknn_query_cmd cmd, void *info, uint32_t size);
rknn_tensor_mem *rknn_create_mem_from_phys(rknn_context ctx, uint64_t phys_addr, void *virt_addr,
                                           uint32_t size);
rknn_tensor_mem *rknn_create_mem_from_fd(rknn_context ctx, int32_t fd, void *virt_addr,
                                         uint32_t size, int32_t offset);
rknn_tensor_mem *rknn_create_mem(rknn_context ctx, uint32_t size);
/* Since 2.0.0b0. */
rknn_tensor_mem *rknn_create_mem2(rknn_context ctx, uint64_t size, uint64_t alloc_flags);
int rknn_destroy_mem(rknn_context ctx, rknn_tensor_mem *mem);
/* Since 1.6.0. */
int rknn_mem_sync(rknn_context context, rknn_tensor_mem *mem, rknn_mem_sync_mode mode);
int rknn_matmul_create(rknn_matmul_ctx *ctx, rknn_matmul_info *info, rknn_matmul_io_attr *io_attr);
/* Since 2.1.0. */
int rknn_matmul_create_dynamic_shape(rknn_matmul_ctx *ctx, rknn_matmul_info *info, int shape_num,
                                     rknn_matmul_shape *dynamic_shapes,
                                     rknn_matmul_io_attr *io_attrs);
int rknn_matmul_set_io_mem(rknn_matmul_ctx ctx, rknn_tensor_mem *mem,
                           rknn_matmul_tensor_attr *attr);
int rknn_matmul_set_core_mask(rknn_matmul_ctx context, rknn_core_mask core_mask);
/* Since 2.0.0b0. */
int rknn_matmul_set_quant_params(rknn_matmul_ctx context, rknn_quant_params *params);
/* Since 2.0.0b0. */
int rknn_matmul_get_quant_params(rknn_matmul_ctx ctx, rknn_quant_params *params, float *scale);
/* Since 2.0.0b0. */
int rknn_matmul_set_dynamic_shape(rknn_matmul_ctx ctx, rknn_matmul_shape *shape);
int rknn_matmul_run(rknn_matmul_ctx ctx);
int rknn_matmul_destroy(rknn_matmul_ctx ctx);
/* Since 2.1.0. */
int rknn_B_normal_layout_to_native_layout(void *B_input, void *B_output, int K, int N,
                                          rknn_matmul_info *info);

/* Older runtimes. The type names that end in a version are npumat's.
 *
 * Before 2.0 rknn_matmul_create reads one of these 24-byte structs. Today's struct means the same
 * to it if the type is 1 or 2 and both quantisation fields are zero. The last enumerators moved
 * too: RKNN_NPU_CORE_UNDEFINED was 8, and RKNN_TENSOR_TYPE_MAX was 10 in 1.5.2 and 11 until 2.3.0.
 */
typedef struct {
    int32_t M;
    int32_t K;
    int32_t N;
    rknn_tensor_type type;
    int32_t native_layout;
    int32_t perf_layout;
} rknn_matmul_info_1_5;

typedef struct {
    int32_t M;
    int32_t K;
    int32_t N;
    rknn_matmul_type type;
    int32_t B_layout;
    int32_t AC_layout;
} rknn_matmul_info_1_6;

/* What 2.0.0b0 calls rknn_matmul_create_dynamic_shape. */
int rknn_matmul_create_dyn_shape(rknn_matmul_ctx *ctx, rknn_matmul_info *info, int shape_num,
                                 rknn_matmul_shape *dynamic_shapes, rknn_matmul_io_attr *io_attrs);

/* The type of rknn_B_normal_layout_to_native_layout in 2.0.0b0. */
typedef int (*rknn_B_normal_layout_to_native_layout_2_0)(
    void *B_input, void *B_output, int K, int N, int subN, int subK, rknn_matmul_type type);

#ifndef NPUMAT_CFFI
#ifdef __cplusplus
}
#endif
#endif /* NPUMAT_CFFI */

#endif /* NPUMAT_RKNN_MATMUL_API_H */
