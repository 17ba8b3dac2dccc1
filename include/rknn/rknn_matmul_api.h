/* The declarations are one folder up. rknn_api.h says what this folder is for. */
#pragma GCC system_header

#if __has_include_next(<rknn_matmul_api.h>)
#include_next <rknn_matmul_api.h>
#elif !defined(NPUMAT_RKNN_MATMUL_NAMES_H)
#define NPUMAT_RKNN_MATMUL_NAMES_H

#include <rknn_api.h>

static __inline__ const char *get_matmul_type_string(rknn_matmul_type type)
{
#define NPUMAT_NAME(enumerator) \
    if (type == enumerator)     \
    return #enumerator
    NPUMAT_NAME(RKNN_FLOAT16_MM_FLOAT16_TO_FLOAT32);
    NPUMAT_NAME(RKNN_INT8_MM_INT8_TO_INT32);
    NPUMAT_NAME(RKNN_INT8_MM_INT8_TO_INT8);
    NPUMAT_NAME(RKNN_FLOAT16_MM_FLOAT16_TO_FLOAT16);
    NPUMAT_NAME(RKNN_FLOAT16_MM_INT8_TO_FLOAT32);
    NPUMAT_NAME(RKNN_FLOAT16_MM_INT8_TO_FLOAT16);
    NPUMAT_NAME(RKNN_FLOAT16_MM_INT4_TO_FLOAT32);
    NPUMAT_NAME(RKNN_FLOAT16_MM_INT4_TO_FLOAT16);
    NPUMAT_NAME(RKNN_INT8_MM_INT8_TO_FLOAT32);
    NPUMAT_NAME(RKNN_INT4_MM_INT4_TO_INT16);
    NPUMAT_NAME(RKNN_INT8_MM_INT4_TO_INT32);
    NPUMAT_NAME(RKNN_FLOAT16_MM_INT4_TO_BFLOAT16);
    NPUMAT_NAME(RKNN_INT8_MM_INT4_TO_FLOAT16);
#undef NPUMAT_NAME
    return "unknown";
}

#endif
