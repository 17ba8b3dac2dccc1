/* The part of oneAPI Level Zero 1.17 that npumat declares, with Intel's own additions.
 *
 * Our declarations of the ABI, in the vendor's spelling. Every enum is four bytes.
 * The bits of ze_device_input_data_type_flag_t above E2M1 were numbered otherwise in 1.16.
 */
#ifndef NPUMAT_ZE_API_H
#define NPUMAT_ZE_API_H

#ifndef NPUMAT_CFFI
#include <stddef.h>
#include <stdint.h>
#endif /* NPUMAT_CFFI */

/* Constants */

#define ZE_MAX_DRIVER_UUID_SIZE 16
#define ZE_MAX_EXTENSION_NAME 256
#define ZE_MAX_DEVICE_UUID_SIZE 16
#define ZE_MAX_DEVICE_NAME 256
#define ZE_SUBGROUPSIZE_COUNT 8
#define ZE_MAX_NATIVE_KERNEL_UUID_SIZE 16
#define ZE_MAX_KERNEL_UUID_SIZE 16
#define ZE_MAX_MODULE_UUID_SIZE 16
#define ZE_STRUCTURE_INTEL_DEVICE_MODULE_DP_EXP_PROPERTIES 0x00030013
#define ZE_INTEL_DEVICE_BLOCK_ARRAY_EXP_PROPERTIES 0x00030007
#define ZE_STRUCTURE_TYPE_INTEL_XE_DEVICE_EXP_PROPERTIES 0x00030021
#define ZE_MODULE_FORMAT_OCLC 3

/* Extension names */

#ifndef NPUMAT_CFFI
#define ZE_DEVICE_COMPUTE_DOTPRODUCT_PROPERTIES_EXT_NAME "ZE_extension_device_compute_dotproduct_ext_properties"
#define ZE_DEVICE_IP_VERSION_EXT_NAME "ZE_extension_device_ip_version"
#define ZE_DEVICE_USABLEMEM_SIZE_PROPERTIES_EXT_NAME "ZE_extension_device_usablemem_size_properties"
#define ZE_EU_COUNT_EXT_NAME "ZE_extension_eu_count"
#define ZE_PCI_PROPERTIES_EXT_NAME "ZE_extension_pci_properties"
#define ZE_BFLOAT16_CONVERSIONS_EXT_NAME "ZE_extension_bfloat16_conversions"
#define ZE_DEVICE_MEMORY_PROPERTIES_EXT_NAME "ZE_extension_device_memory_properties"
#define ZE_RELAXED_ALLOCATION_LIMITS_EXP_NAME "ZE_experimental_relaxed_allocation_limits"
#define ZE_SUBGROUPS_EXT_NAME "ZE_extension_subgroups"
#define ZE_DEVICE_VECTOR_SIZES_EXT_NAME "ZE_extension_device_vector_sizes"
#define ZE_DRIVER_DDI_HANDLES_EXT_NAME "ZE_extension_driver_ddi_handles"
#define ZE_INTEL_DEVICE_MODULE_DP_PROPERTIES_EXP_NAME "ZE_intel_experimental_device_module_dp_properties"
#define ZE_INTEL_GET_DRIVER_VERSION_STRING_EXP_NAME "ZE_intel_get_driver_version_string"
#define ZE_INTEL_DEVICE_BLOCK_ARRAY_EXP_NAME "ZE_intel_experimental_device_block_array_properties"
#define ZE_INTEL_XE_DEVICE_PROPERTIES_EXP_NAME "ZE_intel_experimental_xe_device_properties"
#endif /* NPUMAT_CFFI */

/* Handles and flag words */

typedef struct _ze_driver_handle_t *ze_driver_handle_t;
typedef struct _ze_device_handle_t *ze_device_handle_t;
typedef struct _ze_context_handle_t *ze_context_handle_t;
typedef struct _ze_command_queue_handle_t *ze_command_queue_handle_t;
typedef struct _ze_command_list_handle_t *ze_command_list_handle_t;
typedef struct _ze_fence_handle_t *ze_fence_handle_t;
typedef struct _ze_event_handle_t *ze_event_handle_t;
typedef struct _ze_kernel_handle_t *ze_kernel_handle_t;
typedef struct _ze_event_pool_handle_t *ze_event_pool_handle_t;
typedef struct _ze_module_handle_t *ze_module_handle_t;
typedef struct _ze_module_build_log_handle_t *ze_module_build_log_handle_t;
typedef uint32_t ze_device_dp_capability_flags_t;
typedef uint32_t ze_device_input_data_type_flags_t;
typedef uint32_t ze_device_output_data_type_flags_t;
typedef uint32_t ze_relaxed_allocation_limits_exp_flags_t;
typedef uint32_t ze_structure_type_ext_t;
typedef uint32_t ze_intel_device_module_dp_exp_flags_t;
typedef uint32_t ze_intel_device_block_array_exp_flags_t;
typedef uint32_t ze_init_flags_t;
typedef uint32_t ze_init_driver_type_flags_t;
typedef uint32_t ze_device_property_flags_t;
typedef uint32_t ze_device_module_flags_t;
typedef uint32_t ze_device_fp_flags_t;
typedef uint32_t ze_command_queue_group_property_flags_t;
typedef uint32_t ze_device_memory_property_flags_t;
typedef uint32_t ze_memory_access_cap_flags_t;
typedef uint32_t ze_device_cache_property_flags_t;
typedef uint32_t ze_context_flags_t;
typedef uint32_t ze_device_mem_alloc_flags_t;
typedef uint32_t ze_host_mem_alloc_flags_t;
typedef uint32_t ze_command_queue_flags_t;
typedef uint32_t ze_command_list_flags_t;
typedef uint32_t ze_event_pool_flags_t;
typedef uint32_t ze_event_scope_flags_t;
typedef uint32_t ze_module_property_flags_t;
typedef uint32_t ze_kernel_flags_t;
typedef uint32_t ze_kernel_indirect_access_flags_t;

/* Enumerations */

typedef enum {
    ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES = 0x1,
    ZE_STRUCTURE_TYPE_DRIVER_IPC_PROPERTIES = 0x2,
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 0x3,
    ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES = 0x4,
    ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES = 0x5,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES = 0x6,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES = 0x7,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES = 0x8,
    ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES = 0x9,
    ZE_STRUCTURE_TYPE_DEVICE_IMAGE_PROPERTIES = 0xa,
    ZE_STRUCTURE_TYPE_DEVICE_P2P_PROPERTIES = 0xb,
    ZE_STRUCTURE_TYPE_DEVICE_EXTERNAL_MEMORY_PROPERTIES = 0xc,
    ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xd,
    ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC = 0xe,
    ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC = 0xf,
    ZE_STRUCTURE_TYPE_EVENT_POOL_DESC = 0x10,
    ZE_STRUCTURE_TYPE_EVENT_DESC = 0x11,
    ZE_STRUCTURE_TYPE_FENCE_DESC = 0x12,
    ZE_STRUCTURE_TYPE_IMAGE_DESC = 0x13,
    ZE_STRUCTURE_TYPE_IMAGE_PROPERTIES = 0x14,
    ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC = 0x15,
    ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16,
    ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES = 0x17,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC = 0x18,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD = 0x19,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD = 0x1a,
    ZE_STRUCTURE_TYPE_MODULE_DESC = 0x1b,
    ZE_STRUCTURE_TYPE_MODULE_PROPERTIES = 0x1c,
    ZE_STRUCTURE_TYPE_KERNEL_DESC = 0x1d,
    ZE_STRUCTURE_TYPE_KERNEL_PROPERTIES = 0x1e,
    ZE_STRUCTURE_TYPE_SAMPLER_DESC = 0x1f,
    ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC = 0x20,
    ZE_STRUCTURE_TYPE_KERNEL_PREFERRED_GROUP_SIZE_PROPERTIES = 0x21,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_WIN32 = 0x22,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_WIN32 = 0x23,
    ZE_STRUCTURE_TYPE_DEVICE_RAYTRACING_EXT_PROPERTIES = 0x10001,
    ZE_STRUCTURE_TYPE_RAYTRACING_MEM_ALLOC_EXT_DESC = 0x10002,
    ZE_STRUCTURE_TYPE_FLOAT_ATOMIC_EXT_PROPERTIES = 0x10003,
    ZE_STRUCTURE_TYPE_CACHE_RESERVATION_EXT_DESC = 0x10004,
    ZE_STRUCTURE_TYPE_EU_COUNT_EXT = 0x10005,
    ZE_STRUCTURE_TYPE_SRGB_EXT_DESC = 0x10006,
    ZE_STRUCTURE_TYPE_LINKAGE_INSPECTION_EXT_DESC = 0x10007,
    ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES = 0x10008,
    ZE_STRUCTURE_TYPE_DRIVER_MEMORY_FREE_EXT_PROPERTIES = 0x10009,
    ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC = 0x1000a,
    ZE_STRUCTURE_TYPE_MEMORY_COMPRESSION_HINTS_EXT_DESC = 0x1000b,
    ZE_STRUCTURE_TYPE_IMAGE_ALLOCATION_EXT_PROPERTIES = 0x1000c,
    ZE_STRUCTURE_TYPE_DEVICE_LUID_EXT_PROPERTIES = 0x1000d,
    ZE_STRUCTURE_TYPE_DEVICE_MEMORY_EXT_PROPERTIES = 0x1000e,
    ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT = 0x1000f,
    ZE_STRUCTURE_TYPE_IMAGE_VIEW_PLANAR_EXT_DESC = 0x10010,
    ZE_STRUCTURE_TYPE_EVENT_QUERY_KERNEL_TIMESTAMPS_EXT_PROPERTIES = 0x10011,
    ZE_STRUCTURE_TYPE_EVENT_QUERY_KERNEL_TIMESTAMPS_RESULTS_EXT_PROPERTIES = 0x10012,
    ZE_STRUCTURE_TYPE_KERNEL_MAX_GROUP_SIZE_EXT_PROPERTIES = 0x10013,
    ZE_STRUCTURE_TYPE_IMAGE_FORMAT_SUPPORT_EXT_PROPERTIES = 0x10014,
    ZE_STRUCTURE_TYPE_DEVICE_READONLY_MEMORY_EXT_PROPERTIES = 0x10015,
    ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXT_DESC = 0x10016,
    ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC = 0x20001,
    ZE_STRUCTURE_TYPE_MODULE_PROGRAM_EXP_DESC = 0x20002,
    ZE_STRUCTURE_TYPE_SCHEDULING_HINT_EXP_PROPERTIES = 0x20003,
    ZE_STRUCTURE_TYPE_SCHEDULING_HINT_EXP_DESC = 0x20004,
    ZE_STRUCTURE_TYPE_IMAGE_VIEW_PLANAR_EXP_DESC = 0x20005,
    ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2 = 0x20006,
    ZE_STRUCTURE_TYPE_IMAGE_MEMORY_EXP_PROPERTIES = 0x20007,
    ZE_STRUCTURE_TYPE_POWER_SAVING_HINT_EXP_DESC = 0x20008,
    ZE_STRUCTURE_TYPE_COPY_BANDWIDTH_EXP_PROPERTIES = 0x20009,
    ZE_STRUCTURE_TYPE_DEVICE_P2P_BANDWIDTH_EXP_PROPERTIES = 0x2000a,
    ZE_STRUCTURE_TYPE_FABRIC_VERTEX_EXP_PROPERTIES = 0x2000b,
    ZE_STRUCTURE_TYPE_FABRIC_EDGE_EXP_PROPERTIES = 0x2000c,
    ZE_STRUCTURE_TYPE_MEMORY_SUB_ALLOCATIONS_EXP_PROPERTIES = 0x2000d,
    ZE_STRUCTURE_TYPE_RTAS_BUILDER_EXP_DESC = 0x2000e,
    ZE_STRUCTURE_TYPE_RTAS_BUILDER_BUILD_OP_EXP_DESC = 0x2000f,
    ZE_STRUCTURE_TYPE_RTAS_BUILDER_EXP_PROPERTIES = 0x20010,
    ZE_STRUCTURE_TYPE_RTAS_PARALLEL_OPERATION_EXP_PROPERTIES = 0x20011,
    ZE_STRUCTURE_TYPE_RTAS_DEVICE_EXP_PROPERTIES = 0x20012,
    ZE_STRUCTURE_TYPE_RTAS_GEOMETRY_AABBS_EXP_CB_PARAMS = 0x20013,
    ZE_STRUCTURE_TYPE_COUNTER_BASED_EVENT_POOL_EXP_DESC = 0x20014,
    ZE_STRUCTURE_TYPE_MUTABLE_COMMAND_LIST_EXP_PROPERTIES = 0x20015,
    ZE_STRUCTURE_TYPE_MUTABLE_COMMAND_LIST_EXP_DESC = 0x20016,
    ZE_STRUCTURE_TYPE_MUTABLE_COMMAND_ID_EXP_DESC = 0x20017,
    ZE_STRUCTURE_TYPE_MUTABLE_COMMANDS_EXP_DESC = 0x20018,
    ZE_STRUCTURE_TYPE_MUTABLE_KERNEL_ARGUMENT_EXP_DESC = 0x20019,
    ZE_STRUCTURE_TYPE_MUTABLE_GROUP_COUNT_EXP_DESC = 0x2001a,
    ZE_STRUCTURE_TYPE_MUTABLE_GROUP_SIZE_EXP_DESC = 0x2001b,
    ZE_STRUCTURE_TYPE_MUTABLE_GLOBAL_OFFSET_EXP_DESC = 0x2001c,
    ZE_STRUCTURE_TYPE_PITCHED_ALLOC_DEVICE_EXP_PROPERTIES = 0x2001d,
    ZE_STRUCTURE_TYPE_BINDLESS_IMAGE_EXP_DESC = 0x2001e,
    ZE_STRUCTURE_TYPE_PITCHED_IMAGE_EXP_DESC = 0x2001f,
    ZE_STRUCTURE_TYPE_MUTABLE_GRAPH_ARGUMENT_EXP_DESC = 0x20020,
    ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC = 0x20021,
    ZE_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_EXT_DESC = 0x20022,
    ZE_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_WIN32_EXT_DESC = 0x20023,
    ZE_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_FD_EXT_DESC = 0x20024,
    ZE_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS_EXT = 0x20025,
    ZE_STRUCTURE_TYPE_EXTERNAL_SEMAPHORE_WAIT_PARAMS_EXT = 0x20026,
    ZE_STRUCTURE_TYPE_DRIVER_DDI_HANDLES_EXT_PROPERTIES = 0x20027,
    ZE_STRUCTURE_TYPE_DEVICE_CACHELINE_SIZE_EXT = 0x20028,
    ZE_STRUCTURE_TYPE_DEVICE_VECTOR_WIDTH_PROPERTIES_EXT = 0x20029,
    ZE_STRUCTURE_TYPE_RTAS_BUILDER_EXT_DESC = 0x20030,
    ZE_STRUCTURE_TYPE_RTAS_BUILDER_BUILD_OP_EXT_DESC = 0x20031,
    ZE_STRUCTURE_TYPE_RTAS_BUILDER_EXT_PROPERTIES = 0x20032,
    ZE_STRUCTURE_TYPE_RTAS_PARALLEL_OPERATION_EXT_PROPERTIES = 0x20033,
    ZE_STRUCTURE_TYPE_RTAS_DEVICE_EXT_PROPERTIES = 0x20034,
    ZE_STRUCTURE_TYPE_RTAS_GEOMETRY_AABBS_EXT_CB_PARAMS = 0x20035,
    ZE_STRUCTURE_TYPE_COMMAND_LIST_APPEND_PARAM_COOPERATIVE_DESC = 0x20036,
    ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC = 0x20037,
    ZE_STRUCTURE_TYPE_PITCHED_ALLOC_2DIMAGE_LINEAR_PITCH_EXP_INFO = 0x20038,
    ZE_STRUCTURE_TYPE_KERNEL_ALLOCATION_PROPERTIES = 0x20039,
    ZE_STRUCTURE_TYPE_EVENT_COUNTER_BASED_DESC = 0x2003a,
    ZE_STRUCTURE_TYPE_EVENT_COUNTER_BASED_EXTERNAL_SYNC_ALLOCATION_DESC = 0x2003b,
    ZE_STRUCTURE_TYPE_EVENT_SYNC_MODE_DESC = 0x2003c,
    ZE_STRUCTURE_TYPE_IPC_MEM_HANDLE_TYPE_EXT_DESC = 0x2003d,
    ZE_STRUCTURE_TYPE_DEVICE_EVENT_PROPERTIES = 0x2003e,
    ZE_STRUCTURE_TYPE_EVENT_COUNTER_BASED_EXTERNAL_AGGREGATE_STORAGE_DESC = 0x2003f,
    ZE_STRUCTURE_TYPE_PHYSICAL_MEM_PROPERTIES = 0x20040,
    ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES = 0x20041,
    ZE_STRUCTURE_TYPE_CUSTOM_PITCH_EXP_DESC = 0x20042,
    ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_DOTPRODUCT_EXT_PROPERTIES = 0x20043,
    ZE_STRUCTURE_TYPE_RUNTIME_REQUIREMENTS_MODULE_DESC = 0x20044,
    ZE_STRUCTURE_TYPE_RUNTIME_REQUIREMENTS_GRAPH_DESC = 0x20045,
    ZE_STRUCTURE_TYPE_RUNTIME_REQUIREMENTS_OUTPUT = 0x20046,
    ZE_STRUCTURE_TYPE_RECORD_REPLAY_GRAPH_EXT_PROPERTIES = 0x20047,
    ZE_STRUCTURE_TYPE_RECORD_REPLAY_GRAPH_EXT_DUMP_DESC = 0x20048,
} ze_structure_type_t;

typedef enum {
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_NON_SYSTOLIC_DPA4_SIMD_ALL = 0x1,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_DPAS_SIMD8 = 0x2,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_DPAS_SIMD16 = 0x4,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_BDPAS_SIMD16 = 0x8,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_DPAS_DEPTH4 = 0x10,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_DPAS_DEPTH8 = 0x20,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_BDPAS_DEPTH8 = 0x40,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_OUTPUT_MATRIX_ROWCOUNT_UPTO8 = 0x80,
    ZE_DEVICE_DP_CAPABILITY_FLAG_DEVICE_SYSTOLIC_OUTPUT_MATRIX_ROWCOUNT_FIXED8 = 0x100,
} ze_device_dp_capability_flag_t;

typedef enum {
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_TYPE_NONE = 0x1,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_ZE_DEVICE_INPUT_DATA_INT8_PACK4_PER_SIMD_LANE = 0x2,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_INT4_PACK8_PER_SIMD_LANE = 0x4,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_INT2_PACK8_PER_SIMD_LANE = 0x8,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_TF32_PACK1_PER_SIMD_LANE = 0x10,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_FP16_PACK2_PER_SIMD_LANE = 0x20,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_BF16_PACK2_PER_SIMD_LANE = 0x40,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_FP8_PACK4_PER_SIMD_LANE = 0x80,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_BF8_PACK4_PER_SIMD_LANE = 0x100,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_E2M1_PACK8_PER_SIMD_LANE = 0x200,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_E3M0_PACK8_PER_SIMD_LANE = 0x400,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_INT8_PACK4_PER_SIMD_LANE = 0x800,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_SCALING_UINT8 = 0x1000,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_SCALING_UE5M3 = 0x2000,
    ZE_DEVICE_INPUT_DATA_TYPE_FLAG_DEVICE_INPUT_DATA_SCALING_UE4M3 = 0x4000,
} ze_device_input_data_type_flag_t;

typedef enum {
    ZE_DEVICE_OUTPUT_DATA_TYPE_FLAG_DEVICE_OUTPUT_DATA_INT32 = 0x1,
    ZE_DEVICE_OUTPUT_DATA_TYPE_FLAG_DEVICE_OUTPUT_DATA_FP32 = 0x2,
    ZE_DEVICE_OUTPUT_DATA_TYPE_FLAG_DEVICE_OUTPUT_DATA_FP16 = 0x4,
    ZE_DEVICE_OUTPUT_DATA_TYPE_FLAG_DEVICE_OUTPUT_DATA_BF16 = 0x8,
} ze_device_output_data_type_flag_t;

typedef enum {
    ZE_DEVICE_COMPUTE_DOTPRODUCT_PROPERTIES_EXT_VERSION_1_0 = 0x10000,
    ZE_DEVICE_COMPUTE_DOTPRODUCT_PROPERTIES_EXT_VERSION_CURRENT = 0x10000,
} ze_device_compute_dotproduct_properties_ext_version_t;

typedef enum {
    ZE_DEVICE_MEMORY_EXT_TYPE_HBM = 0,
    ZE_DEVICE_MEMORY_EXT_TYPE_HBM2 = 1,
    ZE_DEVICE_MEMORY_EXT_TYPE_DDR = 2,
    ZE_DEVICE_MEMORY_EXT_TYPE_DDR2 = 3,
    ZE_DEVICE_MEMORY_EXT_TYPE_DDR3 = 4,
    ZE_DEVICE_MEMORY_EXT_TYPE_DDR4 = 5,
    ZE_DEVICE_MEMORY_EXT_TYPE_DDR5 = 6,
    ZE_DEVICE_MEMORY_EXT_TYPE_LPDDR = 7,
    ZE_DEVICE_MEMORY_EXT_TYPE_LPDDR3 = 8,
    ZE_DEVICE_MEMORY_EXT_TYPE_LPDDR4 = 9,
    ZE_DEVICE_MEMORY_EXT_TYPE_LPDDR5 = 10,
    ZE_DEVICE_MEMORY_EXT_TYPE_SRAM = 11,
    ZE_DEVICE_MEMORY_EXT_TYPE_L1 = 12,
    ZE_DEVICE_MEMORY_EXT_TYPE_L3 = 13,
    ZE_DEVICE_MEMORY_EXT_TYPE_GRF = 14,
    ZE_DEVICE_MEMORY_EXT_TYPE_SLM = 15,
    ZE_DEVICE_MEMORY_EXT_TYPE_GDDR4 = 16,
    ZE_DEVICE_MEMORY_EXT_TYPE_GDDR5 = 17,
    ZE_DEVICE_MEMORY_EXT_TYPE_GDDR5X = 18,
    ZE_DEVICE_MEMORY_EXT_TYPE_GDDR6 = 19,
    ZE_DEVICE_MEMORY_EXT_TYPE_GDDR6X = 20,
    ZE_DEVICE_MEMORY_EXT_TYPE_GDDR7 = 21,
    ZE_DEVICE_MEMORY_EXT_TYPE_HBM2E = 22,
    ZE_DEVICE_MEMORY_EXT_TYPE_HBM3 = 23,
    ZE_DEVICE_MEMORY_EXT_TYPE_HBM3E = 24,
    ZE_DEVICE_MEMORY_EXT_TYPE_HBM4 = 25,
    ZE_DEVICE_MEMORY_EXT_TYPE_LPDDR5X = 26,
    ZE_DEVICE_MEMORY_EXT_TYPE_LPDDR6 = 27,
} ze_device_memory_ext_type_t;

typedef enum {
    ZE_BANDWIDTH_UNIT_UNKNOWN = 0,
    ZE_BANDWIDTH_UNIT_BYTES_PER_NANOSEC = 1,
    ZE_BANDWIDTH_UNIT_BYTES_PER_CLOCK = 2,
} ze_bandwidth_unit_t;

typedef enum {
    ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE = 0x1,
} ze_relaxed_allocation_limits_exp_flag_t;

typedef enum {
    ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DP4A = 0x1,
    ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS = 0x2,
} ze_intel_device_module_dp_exp_flag_t;

typedef enum {
    ZE_INTEL_DEVICE_EXP_FLAG_2D_BLOCK_STORE = 0x1,
    ZE_INTEL_DEVICE_EXP_FLAG_2D_BLOCK_LOAD = 0x2,
} ze_intel_device_block_array_exp_flag_t;

typedef enum {
    ZE_RESULT_SUCCESS = 0x0,
    ZE_RESULT_NOT_READY = 0x1,
    ZE_RESULT_ERROR_DEVICE_LOST = 0x70000001,
    ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY = 0x70000002,
    ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY = 0x70000003,
    ZE_RESULT_ERROR_MODULE_BUILD_FAILURE = 0x70000004,
    ZE_RESULT_ERROR_MODULE_LINK_FAILURE = 0x70000005,
    ZE_RESULT_ERROR_DEVICE_REQUIRES_RESET = 0x70000006,
    ZE_RESULT_ERROR_DEVICE_IN_LOW_POWER_STATE = 0x70000007,
    ZE_RESULT_EXP_ERROR_DEVICE_IS_NOT_VERTEX = 0x7ff00001,
    ZE_RESULT_EXP_ERROR_VERTEX_IS_NOT_DEVICE = 0x7ff00002,
    ZE_RESULT_EXP_ERROR_REMOTE_DEVICE = 0x7ff00003,
    ZE_RESULT_EXP_ERROR_OPERANDS_INCOMPATIBLE = 0x7ff00004,
    ZE_RESULT_EXP_RTAS_BUILD_RETRY = 0x7ff00005,
    ZE_RESULT_EXP_RTAS_BUILD_DEFERRED = 0x7ff00006,
    ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS = 0x70010000,
    ZE_RESULT_ERROR_NOT_AVAILABLE = 0x70010001,
    ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE = 0x70020000,
    ZE_RESULT_WARNING_DROPPED_DATA = 0x70020001,
    ZE_RESULT_ERROR_UNINITIALIZED = 0x78000001,
    ZE_RESULT_ERROR_UNSUPPORTED_VERSION = 0x78000002,
    ZE_RESULT_ERROR_UNSUPPORTED_FEATURE = 0x78000003,
    ZE_RESULT_ERROR_INVALID_ARGUMENT = 0x78000004,
    ZE_RESULT_ERROR_INVALID_NULL_HANDLE = 0x78000005,
    ZE_RESULT_ERROR_HANDLE_OBJECT_IN_USE = 0x78000006,
    ZE_RESULT_ERROR_INVALID_NULL_POINTER = 0x78000007,
    ZE_RESULT_ERROR_INVALID_SIZE = 0x78000008,
    ZE_RESULT_ERROR_UNSUPPORTED_SIZE = 0x78000009,
    ZE_RESULT_ERROR_UNSUPPORTED_ALIGNMENT = 0x7800000a,
    ZE_RESULT_ERROR_INVALID_SYNCHRONIZATION_OBJECT = 0x7800000b,
    ZE_RESULT_ERROR_INVALID_ENUMERATION = 0x7800000c,
    ZE_RESULT_ERROR_UNSUPPORTED_ENUMERATION = 0x7800000d,
    ZE_RESULT_ERROR_UNSUPPORTED_IMAGE_FORMAT = 0x7800000e,
    ZE_RESULT_ERROR_INVALID_NATIVE_BINARY = 0x7800000f,
    ZE_RESULT_ERROR_INVALID_GLOBAL_NAME = 0x78000010,
    ZE_RESULT_ERROR_INVALID_KERNEL_NAME = 0x78000011,
    ZE_RESULT_ERROR_INVALID_FUNCTION_NAME = 0x78000012,
    ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION = 0x78000013,
    ZE_RESULT_ERROR_INVALID_GLOBAL_WIDTH_DIMENSION = 0x78000014,
    ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_INDEX = 0x78000015,
    ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE = 0x78000016,
    ZE_RESULT_ERROR_INVALID_KERNEL_ATTRIBUTE_VALUE = 0x78000017,
    ZE_RESULT_ERROR_INVALID_MODULE_UNLINKED = 0x78000018,
    ZE_RESULT_ERROR_INVALID_COMMAND_LIST_TYPE = 0x78000019,
    ZE_RESULT_ERROR_OVERLAPPING_REGIONS = 0x7800001a,
    ZE_RESULT_WARNING_ACTION_REQUIRED = 0x7800001b,
    ZE_RESULT_ERROR_INVALID_KERNEL_HANDLE = 0x7800001c,
    ZE_RESULT_EXT_RTAS_BUILD_RETRY = 0x7800001d,
    ZE_RESULT_EXT_RTAS_BUILD_DEFERRED = 0x7800001e,
    ZE_RESULT_EXT_ERROR_OPERANDS_INCOMPATIBLE = 0x7800001f,
    ZE_RESULT_ERROR_SURVIVABILITY_MODE_DETECTED = 0x78000020,
    ZE_RESULT_ERROR_ADDRESS_NOT_FOUND = 0x78000021,
    ZE_RESULT_QUERY_TRUE = 0x78000022,
    ZE_RESULT_QUERY_FALSE = 0x78000023,
    ZE_RESULT_ERROR_INVALID_GRAPH = 0x78000024,
    ZE_RESULT_ERROR_GRAPH_CAPTURE_UNSUPPORTED = 0x78000025,
    ZE_RESULT_ERROR_GRAPH_CAPTURE_INVALIDATED = 0x78000026,
    ZE_RESULT_ERROR_GRAPH_CAPTURE_MERGE_ATTEMPT = 0x78000027,
    ZE_RESULT_ERROR_COMMAND_LIST_NOT_CAPTURING = 0x78000028,
    ZE_RESULT_ERROR_GRAPH_UNJOINED_FORKS = 0x78000029,
    ZE_RESULT_ERROR_GRAPH_INTERNAL_EVENT = 0x7800002a,
    ZE_RESULT_ERROR_UNKNOWN = 0x7ffffffe,
} ze_result_t;

typedef enum {
    ZE_INIT_FLAG_GPU_ONLY = 0x1,
    ZE_INIT_FLAG_VPU_ONLY = 0x2,
} ze_init_flag_t;

typedef enum {
    ZE_INIT_DRIVER_TYPE_FLAG_GPU = 0x1,
    ZE_INIT_DRIVER_TYPE_FLAG_NPU = 0x2,
} ze_init_driver_type_flag_t;

typedef enum {
    ZE_API_VERSION_1_0 = 0x10000,
    ZE_API_VERSION_1_1 = 0x10001,
    ZE_API_VERSION_1_2 = 0x10002,
    ZE_API_VERSION_1_3 = 0x10003,
    ZE_API_VERSION_1_4 = 0x10004,
    ZE_API_VERSION_1_5 = 0x10005,
    ZE_API_VERSION_1_6 = 0x10006,
    ZE_API_VERSION_1_7 = 0x10007,
    ZE_API_VERSION_1_8 = 0x10008,
    ZE_API_VERSION_1_9 = 0x10009,
    ZE_API_VERSION_1_10 = 0x1000a,
    ZE_API_VERSION_1_11 = 0x1000b,
    ZE_API_VERSION_1_12 = 0x1000c,
    ZE_API_VERSION_1_13 = 0x1000d,
    ZE_API_VERSION_1_14 = 0x1000e,
    ZE_API_VERSION_1_15 = 0x1000f,
    ZE_API_VERSION_1_16 = 0x10010,
    ZE_API_VERSION_1_17 = 0x10011,
    ZE_API_VERSION_CURRENT = 0x10011,
} ze_api_version_t;

typedef enum {
    ZE_DEVICE_TYPE_GPU = 1,
    ZE_DEVICE_TYPE_CPU = 2,
    ZE_DEVICE_TYPE_FPGA = 3,
    ZE_DEVICE_TYPE_MCA = 4,
    ZE_DEVICE_TYPE_VPU = 5,
} ze_device_type_t;

typedef enum {
    ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 0x1,
    ZE_DEVICE_PROPERTY_FLAG_SUBDEVICE = 0x2,
    ZE_DEVICE_PROPERTY_FLAG_ECC = 0x4,
    ZE_DEVICE_PROPERTY_FLAG_ONDEMANDPAGING = 0x8,
} ze_device_property_flag_t;

typedef enum {
    ZE_DEVICE_MODULE_FLAG_FP16 = 0x1,
    ZE_DEVICE_MODULE_FLAG_FP64 = 0x2,
    ZE_DEVICE_MODULE_FLAG_INT64_ATOMICS = 0x4,
    ZE_DEVICE_MODULE_FLAG_DP4A = 0x8,
} ze_device_module_flag_t;

typedef enum {
    ZE_DEVICE_FP_FLAG_DENORM = 0x1,
    ZE_DEVICE_FP_FLAG_INF_NAN = 0x2,
    ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST = 0x4,
    ZE_DEVICE_FP_FLAG_ROUND_TO_ZERO = 0x8,
    ZE_DEVICE_FP_FLAG_ROUND_TO_INF = 0x10,
    ZE_DEVICE_FP_FLAG_FMA = 0x20,
    ZE_DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT = 0x40,
    ZE_DEVICE_FP_FLAG_SOFT_FLOAT = 0x80,
} ze_device_fp_flag_t;

typedef enum {
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE = 0x1,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY = 0x2,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COOPERATIVE_KERNELS = 0x4,
    ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_METRICS = 0x8,
} ze_command_queue_group_property_flag_t;

typedef enum {
    ZE_DEVICE_MEMORY_PROPERTY_FLAG_TBD = 0x1,
} ze_device_memory_property_flag_t;

typedef enum {
    ZE_MEMORY_ACCESS_CAP_FLAG_RW = 0x1,
    ZE_MEMORY_ACCESS_CAP_FLAG_ATOMIC = 0x2,
    ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT = 0x4,
    ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT_ATOMIC = 0x8,
} ze_memory_access_cap_flag_t;

typedef enum {
    ZE_DEVICE_CACHE_PROPERTY_FLAG_USER_CONTROL = 0x1,
} ze_device_cache_property_flag_t;

typedef enum {
    ZE_CONTEXT_FLAG_TBD = 0x1,
} ze_context_flag_t;

typedef enum {
    ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_CACHED = 0x1,
    ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_UNCACHED = 0x2,
    ZE_DEVICE_MEM_ALLOC_FLAG_BIAS_INITIAL_PLACEMENT = 0x4,
} ze_device_mem_alloc_flag_t;

typedef enum {
    ZE_HOST_MEM_ALLOC_FLAG_BIAS_CACHED = 0x1,
    ZE_HOST_MEM_ALLOC_FLAG_BIAS_UNCACHED = 0x2,
    ZE_HOST_MEM_ALLOC_FLAG_BIAS_WRITE_COMBINED = 0x4,
    ZE_HOST_MEM_ALLOC_FLAG_BIAS_INITIAL_PLACEMENT = 0x8,
    ZE_HOST_MEM_ALLOC_FLAG_MEM_READ_ONLY = 0x10,
} ze_host_mem_alloc_flag_t;

typedef enum {
    ZE_MEMORY_TYPE_UNKNOWN = 0,
    ZE_MEMORY_TYPE_HOST = 1,
    ZE_MEMORY_TYPE_DEVICE = 2,
    ZE_MEMORY_TYPE_SHARED = 3,
    ZE_MEMORY_TYPE_HOST_IMPORTED = 4,
} ze_memory_type_t;

typedef enum {
    ZE_COMMAND_QUEUE_FLAG_EXPLICIT_ONLY = 0x1,
    ZE_COMMAND_QUEUE_FLAG_IN_ORDER = 0x2,
    ZE_COMMAND_QUEUE_FLAG_COPY_OFFLOAD_HINT = 0x4,
} ze_command_queue_flag_t;

typedef enum {
    ZE_COMMAND_QUEUE_MODE_DEFAULT = 0,
    ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS = 1,
    ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS = 2,
} ze_command_queue_mode_t;

typedef enum {
    ZE_COMMAND_QUEUE_PRIORITY_NORMAL = 0,
    ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_LOW = 1,
    ZE_COMMAND_QUEUE_PRIORITY_PRIORITY_HIGH = 2,
} ze_command_queue_priority_t;

typedef enum {
    ZE_COMMAND_LIST_FLAG_RELAXED_ORDERING = 0x1,
    ZE_COMMAND_LIST_FLAG_MAXIMIZE_THROUGHPUT = 0x2,
    ZE_COMMAND_LIST_FLAG_EXPLICIT_ONLY = 0x4,
    ZE_COMMAND_LIST_FLAG_IN_ORDER = 0x8,
    ZE_COMMAND_LIST_FLAG_EXP_CLONEABLE = 0x10,
    ZE_COMMAND_LIST_FLAG_COPY_OFFLOAD_HINT = 0x20,
} ze_command_list_flag_t;

typedef enum {
    ZE_EVENT_POOL_FLAG_HOST_VISIBLE = 0x1,
    ZE_EVENT_POOL_FLAG_IPC = 0x2,
    ZE_EVENT_POOL_FLAG_KERNEL_TIMESTAMP = 0x4,
    ZE_EVENT_POOL_FLAG_KERNEL_MAPPED_TIMESTAMP = 0x8,
} ze_event_pool_flag_t;

typedef enum {
    ZE_EVENT_SCOPE_FLAG_SUBDEVICE = 0x1,
    ZE_EVENT_SCOPE_FLAG_DEVICE = 0x2,
    ZE_EVENT_SCOPE_FLAG_HOST = 0x4,
} ze_event_scope_flag_t;

typedef enum {
    ZE_MODULE_FORMAT_IL_SPIRV = 0,
    ZE_MODULE_FORMAT_NATIVE = 1,
} ze_module_format_t;

typedef enum {
    ZE_MODULE_PROPERTY_FLAG_IMPORTS = 0x1,
} ze_module_property_flag_t;

typedef enum {
    ZE_KERNEL_FLAG_FORCE_RESIDENCY = 0x1,
    ZE_KERNEL_FLAG_EXPLICIT_RESIDENCY = 0x2,
} ze_kernel_flag_t;

typedef enum {
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST = 0x1,
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE = 0x2,
    ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED = 0x4,
} ze_kernel_indirect_access_flag_t;

/* Structures */

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
} ze_base_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
} ze_base_desc_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_device_dp_capability_flags_t dp_caps;
    ze_device_input_data_type_flags_t dpv4_input_types;
    ze_device_output_data_type_flags_t dpv4_output_types;
    ze_device_input_data_type_flags_t dpas_input_types;
    ze_device_output_data_type_flags_t dpas_output_types;
    ze_device_input_data_type_flags_t bdpas_input_types;
    ze_device_output_data_type_flags_t bdpas_output_types;
} ze_device_compute_dotproduct_ext_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t ipVersion;
} ze_device_ip_version_ext_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t numTotalEUs;
} ze_eu_count_ext_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint64_t currUsableMemSize;
} ze_device_usablemem_size_ext_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_device_memory_ext_type_t type;
    uint64_t physicalSize;
    uint32_t readBandwidth;
    uint32_t writeBandwidth;
    ze_bandwidth_unit_t bandwidthUnit;
} ze_device_memory_ext_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_relaxed_allocation_limits_exp_flags_t flags;
} ze_relaxed_allocation_limits_exp_desc_t;

typedef struct {
    ze_structure_type_ext_t stype;
    void *pNext;
    ze_intel_device_module_dp_exp_flags_t flags;
} ze_intel_device_module_dp_exp_properties_t;

typedef struct {
    ze_structure_type_ext_t stype;
    void *pNext;
    ze_intel_device_block_array_exp_flags_t flags;
} ze_intel_device_block_array_exp_properties_t;

typedef struct {
    ze_structure_type_ext_t stype;
    void *pNext;
    uint32_t numXeStacks;
    uint32_t numXeRegionsPerStack;
    uint32_t numXeClustersPerRegion;
    uint32_t numXeCorePerCluster;
    uint32_t numExecutionEnginesPerXeCore;
    uint32_t maxNumHwThreadsPerExecutionEngine;
    uint32_t maxNumLanesPerHwThread;
} ze_intel_xe_device_exp_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_init_driver_type_flags_t flags;
} ze_init_driver_type_desc_t;

typedef struct {
    uint8_t id[16];
} ze_driver_uuid_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_driver_uuid_t uuid;
    uint32_t driverVersion;
} ze_driver_properties_t;

typedef struct {
    char name[256];
    uint32_t version;
} ze_driver_extension_properties_t;

typedef struct {
    uint8_t id[16];
} ze_device_uuid_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_device_type_t type;
    uint32_t vendorId;
    uint32_t deviceId;
    ze_device_property_flags_t flags;
    uint32_t subdeviceId;
    uint32_t coreClockRate;
    uint64_t maxMemAllocSize;
    uint32_t maxHardwareContexts;
    uint32_t maxCommandQueuePriority;
    uint32_t numThreadsPerEU;
    uint32_t physicalEUSimdWidth;
    uint32_t numEUsPerSubslice;
    uint32_t numSubslicesPerSlice;
    uint32_t numSlices;
    uint64_t timerResolution;
    uint32_t timestampValidBits;
    uint32_t kernelTimestampValidBits;
    ze_device_uuid_t uuid;
    char name[256];
} ze_device_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t maxTotalGroupSize;
    uint32_t maxGroupSizeX;
    uint32_t maxGroupSizeY;
    uint32_t maxGroupSizeZ;
    uint32_t maxGroupCountX;
    uint32_t maxGroupCountY;
    uint32_t maxGroupCountZ;
    uint32_t maxSharedLocalMemory;
    uint32_t numSubGroupSizes;
    uint32_t subGroupSizes[8];
} ze_device_compute_properties_t;

typedef struct {
    uint8_t id[16];
} ze_native_kernel_uuid_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t spirvVersionSupported;
    ze_device_module_flags_t flags;
    ze_device_fp_flags_t fp16flags;
    ze_device_fp_flags_t fp32flags;
    ze_device_fp_flags_t fp64flags;
    uint32_t maxArgumentsSize;
    uint32_t printfBufferSize;
    ze_native_kernel_uuid_t nativeKernelSupported;
} ze_device_module_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_command_queue_group_property_flags_t flags;
    size_t maxMemoryFillPatternSize;
    uint32_t numQueues;
} ze_command_queue_group_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_device_memory_property_flags_t flags;
    uint32_t maxClockRate;
    uint32_t maxBusWidth;
    uint64_t totalSize;
    char name[256];
} ze_device_memory_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_memory_access_cap_flags_t hostAllocCapabilities;
    ze_memory_access_cap_flags_t deviceAllocCapabilities;
    ze_memory_access_cap_flags_t sharedSingleDeviceAllocCapabilities;
    ze_memory_access_cap_flags_t sharedCrossDeviceAllocCapabilities;
    ze_memory_access_cap_flags_t sharedSystemAllocCapabilities;
} ze_device_memory_access_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_device_cache_property_flags_t flags;
    size_t cacheSize;
} ze_device_cache_properties_t;

typedef struct {
    uint32_t domain;
    uint32_t bus;
    uint32_t device;
    uint32_t function;
} ze_pci_address_ext_t;

typedef struct {
    int32_t genVersion;
    int32_t width;
    int64_t maxBandwidth;
} ze_pci_speed_ext_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_pci_address_ext_t address;
    ze_pci_speed_ext_t maxSpeed;
} ze_pci_ext_properties_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t vector_width_size;
    uint32_t preferred_vector_width_char;
    uint32_t preferred_vector_width_short;
    uint32_t preferred_vector_width_int;
    uint32_t preferred_vector_width_long;
    uint32_t preferred_vector_width_float;
    uint32_t preferred_vector_width_double;
    uint32_t preferred_vector_width_half;
    uint32_t native_vector_width_char;
    uint32_t native_vector_width_short;
    uint32_t native_vector_width_int;
    uint32_t native_vector_width_long;
    uint32_t native_vector_width_float;
    uint32_t native_vector_width_double;
    uint32_t native_vector_width_half;
} ze_device_vector_width_properties_ext_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_context_flags_t flags;
} ze_context_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_device_mem_alloc_flags_t flags;
    uint32_t ordinal;
} ze_device_mem_alloc_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_host_mem_alloc_flags_t flags;
} ze_host_mem_alloc_desc_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_memory_type_t type;
    uint64_t id;
    uint64_t pageSize;
} ze_memory_allocation_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t ordinal;
    uint32_t index;
    ze_command_queue_flags_t flags;
    ze_command_queue_mode_t mode;
    ze_command_queue_priority_t priority;
} ze_command_queue_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t commandQueueGroupOrdinal;
    ze_command_list_flags_t flags;
} ze_command_list_desc_t;

typedef struct {
    uint32_t originX;
    uint32_t originY;
    uint32_t originZ;
    uint32_t width;
    uint32_t height;
    uint32_t depth;
} ze_copy_region_t;

typedef struct {
    uint32_t groupCountX;
    uint32_t groupCountY;
    uint32_t groupCountZ;
} ze_group_count_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_event_pool_flags_t flags;
    uint32_t count;
} ze_event_pool_desc_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    uint32_t index;
    ze_event_scope_flags_t signal;
    ze_event_scope_flags_t wait;
} ze_event_desc_t;

typedef struct {
    uint64_t kernelStart;
    uint64_t kernelEnd;
} ze_kernel_timestamp_data_t;

typedef struct {
    ze_kernel_timestamp_data_t global;
    ze_kernel_timestamp_data_t context;
} ze_kernel_timestamp_result_t;

typedef struct {
    uint32_t numConstants;
    const uint32_t *pConstantIds;
    const void **pConstantValues;
} ze_module_constants_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_module_format_t format;
    size_t inputSize;
    const uint8_t *pInputModule;
    const char *pBuildFlags;
    const ze_module_constants_t *pConstants;
} ze_module_desc_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    ze_module_property_flags_t flags;
} ze_module_properties_t;

typedef struct {
    ze_structure_type_t stype;
    const void *pNext;
    ze_kernel_flags_t flags;
    const char *pKernelName;
} ze_kernel_desc_t;

typedef struct {
    uint8_t kid[16];
    uint8_t mid[16];
} ze_kernel_uuid_t;

typedef struct {
    ze_structure_type_t stype;
    void *pNext;
    uint32_t numKernelArgs;
    uint32_t requiredGroupSizeX;
    uint32_t requiredGroupSizeY;
    uint32_t requiredGroupSizeZ;
    uint32_t requiredNumSubGroups;
    uint32_t requiredSubgroupSize;
    uint32_t maxSubgroupSize;
    uint32_t maxNumSubgroups;
    uint32_t localMemSize;
    uint32_t privateMemSize;
    uint32_t spillMemSize;
    ze_kernel_uuid_t uuid;
} ze_kernel_properties_t;

/* Functions */

ze_result_t zeInit(ze_init_flags_t flags);
ze_result_t zeInitDrivers(uint32_t *pCount, ze_driver_handle_t *phDrivers,
    ze_init_driver_type_desc_t *desc);
ze_result_t zeDriverGet(uint32_t *pCount, ze_driver_handle_t *phDrivers);
ze_result_t zeDriverGetApiVersion(ze_driver_handle_t hDriver, ze_api_version_t *version);
ze_result_t zeDriverGetProperties(ze_driver_handle_t hDriver,
    ze_driver_properties_t *pDriverProperties);
ze_result_t zeDriverGetExtensionProperties(ze_driver_handle_t hDriver, uint32_t *pCount,
    ze_driver_extension_properties_t *pExtensionProperties);
ze_result_t zeDriverGetExtensionFunctionAddress(ze_driver_handle_t hDriver, const char *name,
    void **ppFunctionAddress);
ze_result_t zeDriverGetLastErrorDescription(ze_driver_handle_t hDriver, const char **ppString);
ze_result_t zeDeviceGet(ze_driver_handle_t hDriver, uint32_t *pCount,
    ze_device_handle_t *phDevices);
ze_result_t zeDeviceGetRootDevice(ze_device_handle_t hDevice, ze_device_handle_t *phRootDevice);
ze_result_t zeDeviceGetSubDevices(ze_device_handle_t hDevice, uint32_t *pCount,
    ze_device_handle_t *phSubdevices);
ze_result_t zeDeviceGetProperties(ze_device_handle_t hDevice,
    ze_device_properties_t *pDeviceProperties);
ze_result_t zeDeviceGetComputeProperties(ze_device_handle_t hDevice,
    ze_device_compute_properties_t *pComputeProperties);
ze_result_t zeDeviceGetModuleProperties(ze_device_handle_t hDevice,
    ze_device_module_properties_t *pModuleProperties);
ze_result_t zeDeviceGetCommandQueueGroupProperties(ze_device_handle_t hDevice, uint32_t *pCount,
    ze_command_queue_group_properties_t *pCommandQueueGroupProperties);
ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t hDevice, uint32_t *pCount,
    ze_device_memory_properties_t *pMemProperties);
ze_result_t zeDeviceGetMemoryAccessProperties(ze_device_handle_t hDevice,
    ze_device_memory_access_properties_t *pMemAccessProperties);
ze_result_t zeDeviceGetCacheProperties(ze_device_handle_t hDevice, uint32_t *pCount,
    ze_device_cache_properties_t *pCacheProperties);
ze_result_t zeDeviceGetStatus(ze_device_handle_t hDevice);
ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t hDevice,
    ze_pci_ext_properties_t *pPciProperties);
ze_result_t zeDeviceGetVectorWidthPropertiesExt(ze_device_handle_t hDevice, uint32_t *pCount,
    ze_device_vector_width_properties_ext_t *pVectorWidthProperties);
ze_result_t zeContextCreate(ze_driver_handle_t hDriver, const ze_context_desc_t *desc,
    ze_context_handle_t *phContext);
ze_result_t zeContextDestroy(ze_context_handle_t hContext);
ze_result_t zeContextGetStatus(ze_context_handle_t hContext);
ze_result_t zeContextMakeMemoryResident(ze_context_handle_t hContext, ze_device_handle_t hDevice,
    void *ptr, size_t size);
ze_result_t zeMemAllocShared(ze_context_handle_t hContext,
    const ze_device_mem_alloc_desc_t *device_desc, const ze_host_mem_alloc_desc_t *host_desc,
    size_t size, size_t alignment, ze_device_handle_t hDevice, void **pptr);
ze_result_t zeMemAllocDevice(ze_context_handle_t hContext,
    const ze_device_mem_alloc_desc_t *device_desc, size_t size, size_t alignment,
    ze_device_handle_t hDevice, void **pptr);
ze_result_t zeMemAllocHost(ze_context_handle_t hContext, const ze_host_mem_alloc_desc_t *host_desc,
    size_t size, size_t alignment, void **pptr);
ze_result_t zeMemFree(ze_context_handle_t hContext, void *ptr);
ze_result_t zeMemGetAllocProperties(ze_context_handle_t hContext, const void *ptr,
    ze_memory_allocation_properties_t *pMemAllocProperties, ze_device_handle_t *phDevice);
ze_result_t zeMemGetAddressRange(ze_context_handle_t hContext, const void *ptr, void **pBase,
    size_t *pSize);
ze_result_t zeCommandQueueCreate(ze_context_handle_t hContext, ze_device_handle_t hDevice,
    const ze_command_queue_desc_t *desc, ze_command_queue_handle_t *phCommandQueue);
ze_result_t zeCommandQueueDestroy(ze_command_queue_handle_t hCommandQueue);
ze_result_t zeCommandQueueExecuteCommandLists(ze_command_queue_handle_t hCommandQueue,
    uint32_t numCommandLists, ze_command_list_handle_t *phCommandLists, ze_fence_handle_t hFence);
ze_result_t zeCommandQueueSynchronize(ze_command_queue_handle_t hCommandQueue, uint64_t timeout);
ze_result_t zeCommandListCreate(ze_context_handle_t hContext, ze_device_handle_t hDevice,
    const ze_command_list_desc_t *desc, ze_command_list_handle_t *phCommandList);
ze_result_t zeCommandListCreateImmediate(ze_context_handle_t hContext, ze_device_handle_t hDevice,
    const ze_command_queue_desc_t *altdesc, ze_command_list_handle_t *phCommandList);
ze_result_t zeCommandListDestroy(ze_command_list_handle_t hCommandList);
ze_result_t zeCommandListClose(ze_command_list_handle_t hCommandList);
ze_result_t zeCommandListReset(ze_command_list_handle_t hCommandList);
ze_result_t zeCommandListHostSynchronize(ze_command_list_handle_t hCommandList, uint64_t timeout);
ze_result_t zeCommandListAppendBarrier(ze_command_list_handle_t hCommandList,
    ze_event_handle_t hSignalEvent, uint32_t numWaitEvents, ze_event_handle_t *phWaitEvents);
ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t hCommandList, void *dstptr,
    const void *srcptr, size_t size, ze_event_handle_t hSignalEvent, uint32_t numWaitEvents,
    ze_event_handle_t *phWaitEvents);
ze_result_t zeCommandListAppendMemoryCopyRegion(ze_command_list_handle_t hCommandList, void *dstptr,
    const ze_copy_region_t *dstRegion, uint32_t dstPitch, uint32_t dstSlicePitch,
    const void *srcptr, const ze_copy_region_t *srcRegion, uint32_t srcPitch,
    uint32_t srcSlicePitch, ze_event_handle_t hSignalEvent, uint32_t numWaitEvents,
    ze_event_handle_t *phWaitEvents);
ze_result_t zeCommandListAppendMemoryFill(ze_command_list_handle_t hCommandList, void *ptr,
    const void *pattern, size_t pattern_size, size_t size, ze_event_handle_t hSignalEvent,
    uint32_t numWaitEvents, ze_event_handle_t *phWaitEvents);
ze_result_t zeCommandListAppendLaunchKernel(ze_command_list_handle_t hCommandList,
    ze_kernel_handle_t hKernel, const ze_group_count_t *pLaunchFuncArgs,
    ze_event_handle_t hSignalEvent, uint32_t numWaitEvents, ze_event_handle_t *phWaitEvents);
ze_result_t zeEventPoolCreate(ze_context_handle_t hContext, const ze_event_pool_desc_t *desc,
    uint32_t numDevices, ze_device_handle_t *phDevices, ze_event_pool_handle_t *phEventPool);
ze_result_t zeEventPoolDestroy(ze_event_pool_handle_t hEventPool);
ze_result_t zeEventCreate(ze_event_pool_handle_t hEventPool, const ze_event_desc_t *desc,
    ze_event_handle_t *phEvent);
ze_result_t zeEventDestroy(ze_event_handle_t hEvent);
ze_result_t zeEventHostSynchronize(ze_event_handle_t hEvent, uint64_t timeout);
ze_result_t zeEventHostReset(ze_event_handle_t hEvent);
ze_result_t zeEventQueryStatus(ze_event_handle_t hEvent);
ze_result_t zeEventQueryKernelTimestamp(ze_event_handle_t hEvent,
    ze_kernel_timestamp_result_t *dstptr);
ze_result_t zeModuleCreate(ze_context_handle_t hContext, ze_device_handle_t hDevice,
    const ze_module_desc_t *desc, ze_module_handle_t *phModule,
    ze_module_build_log_handle_t *phBuildLog);
ze_result_t zeModuleDestroy(ze_module_handle_t hModule);
ze_result_t zeModuleBuildLogGetString(ze_module_build_log_handle_t hModuleBuildLog, size_t *pSize,
    char *pBuildLog);
ze_result_t zeModuleBuildLogDestroy(ze_module_build_log_handle_t hModuleBuildLog);
ze_result_t zeModuleGetNativeBinary(ze_module_handle_t hModule, size_t *pSize,
    uint8_t *pModuleNativeBinary);
ze_result_t zeModuleGetKernelNames(ze_module_handle_t hModule, uint32_t *pCount,
    const char **pNames);
ze_result_t zeModuleGetProperties(ze_module_handle_t hModule,
    ze_module_properties_t *pModuleProperties);
ze_result_t zeKernelCreate(ze_module_handle_t hModule, const ze_kernel_desc_t *desc,
    ze_kernel_handle_t *phKernel);
ze_result_t zeKernelDestroy(ze_kernel_handle_t hKernel);
ze_result_t zeKernelSetGroupSize(ze_kernel_handle_t hKernel, uint32_t groupSizeX,
    uint32_t groupSizeY, uint32_t groupSizeZ);
ze_result_t zeKernelSuggestGroupSize(ze_kernel_handle_t hKernel, uint32_t globalSizeX,
    uint32_t globalSizeY, uint32_t globalSizeZ, uint32_t *groupSizeX, uint32_t *groupSizeY,
    uint32_t *groupSizeZ);
ze_result_t zeKernelSetArgumentValue(ze_kernel_handle_t hKernel, uint32_t argIndex, size_t argSize,
    const void *pArgValue);
ze_result_t zeKernelSetIndirectAccess(ze_kernel_handle_t hKernel,
    ze_kernel_indirect_access_flags_t flags);
ze_result_t zeKernelGetProperties(ze_kernel_handle_t hKernel,
    ze_kernel_properties_t *pKernelProperties);
ze_result_t zeKernelGetName(ze_kernel_handle_t hKernel, size_t *pSize, char *pName);

#endif
