/* This folder is what `npumat emulate` puts on the include path. It has the vendor's file names,
 * and each file gives way to the vendor's own, should that come later on the path.
 *
 * Of rknn_api.h we declare only what the matmul and memory API needs.
 */
#pragma GCC system_header

#if __has_include_next(<rknn_api.h>)
#include_next <rknn_api.h>
#elif !defined(NPUMAT_RKNN_API_H)
#define NPUMAT_RKNN_API_H

#include "../rknn_matmul_api.h"

static __inline__ const char *get_type_string(rknn_tensor_type type)
{
    static const char *const names[RKNN_TENSOR_TYPE_MAX] = {
        "FP32",  "FP16",   "INT8",  "UINT8", "INT16", "UINT16",
        "INT32", "UINT32", "INT64", "BOOL",  "INT4",  "BF16",
    };
    return (unsigned)type < RKNN_TENSOR_TYPE_MAX ? names[type] : "unknown";
}

#endif
