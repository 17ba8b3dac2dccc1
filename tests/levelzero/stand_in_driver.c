/* A Level Zero driver with one device, for the real loader to load through ZE_ENABLE_ALT_DRIVERS.
 * No released driver fills the dot-product extension; this one does.
 *
 *   -DNAME='"..."'   the device's name         -DTYPE=5      an NPU instead of a GPU
 *   -DOLD            no zeInitDrivers
 *
 * STAND_IN_WORDS holds the extension's first words, in hexadecimal; the rest stay unwritten.
 * STAND_IN_INIT is "crash" or "hang".
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ze_api.h"

#ifndef NAME
#define NAME "Stand-in GPU"
#endif
#ifndef TYPE
#define TYPE ZE_DEVICE_TYPE_GPU
#endif

/* A new loader reads the start of a handle. */
static void *the_driver[16], *the_device[16];

static int is_set(const char *name, const char *value) {
    const char *text = getenv(name);
    return text && !strcmp(text, value);
}

static ze_result_t init(ze_init_flags_t flags) {
    if (is_set("STAND_IN_INIT", "crash")) {
        fputs("stand-in driver: about to crash\n", stderr);
        raise(SIGSEGV);
    }
    if (is_set("STAND_IN_INIT", "hang")) sleep(600);
    return ZE_RESULT_SUCCESS;
}

/* Whether the caller wants the one item now, rather than the count. */
static int wants_item(uint32_t *count, const void *items) {
    int wanted = *count && items;
    *count = 1;
    return wanted;
}

static ze_result_t driver_get(uint32_t *count, ze_driver_handle_t *drivers) {
    if (wants_item(count, drivers)) *drivers = (ze_driver_handle_t)the_driver;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t init_drivers(uint32_t *count, ze_driver_handle_t *drivers,
                                ze_init_driver_type_desc_t *desc) {
    init(0);
    return driver_get(count, drivers);
}

static ze_result_t api_version(ze_driver_handle_t driver, ze_api_version_t *version) {
    *version = ZE_API_VERSION_1_17;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t driver_properties(ze_driver_handle_t driver, ze_driver_properties_t *out) {
    out->driverVersion = 7;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t extensions(ze_driver_handle_t driver, uint32_t *count,
                              ze_driver_extension_properties_t *out) {
    if (wants_item(count, out)) {
        strcpy(out->name, ZE_DEVICE_COMPUTE_DOTPRODUCT_PROPERTIES_EXT_NAME);
        out->version = ZE_DEVICE_COMPUTE_DOTPRODUCT_PROPERTIES_EXT_VERSION_1_0;
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t device_get(ze_driver_handle_t driver, uint32_t *count, ze_device_handle_t *out) {
    if (wants_item(count, out)) *out = (ze_device_handle_t)the_device;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t device_properties(ze_device_handle_t device, ze_device_properties_t *out) {
    out->type = TYPE;
    out->vendorId = 0x8086;
    strcpy(out->name, NAME);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t compute_properties(ze_device_handle_t device,
                                      ze_device_compute_properties_t *out) {
    out->numSubGroupSizes = 1;
    out->subGroupSizes[0] = 16;
    ze_device_compute_dotproduct_ext_properties_t *dp = out->pNext;
    const char *words = getenv("STAND_IN_WORDS");
    if (words && dp && dp->stype == ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_DOTPRODUCT_EXT_PROPERTIES)
        sscanf(words, "%x %x %x %x %x %x %x", &dp->dp_caps, &dp->dpv4_input_types,
               &dp->dpv4_output_types, &dp->dpas_input_types, &dp->dpas_output_types,
               &dp->bdpas_input_types, &dp->bdpas_output_types);
    return ZE_RESULT_SUCCESS;
}

static ze_result_t module_properties(ze_device_handle_t device, ze_device_module_properties_t *out) {
    return TYPE == ZE_DEVICE_TYPE_GPU ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
}

/* The loader hands each getter a table of function pointers to fill. */
#define TABLE(name) ze_result_t name##ProcAddrTable(ze_api_version_t version, void **table)

TABLE(zeGetGlobal) {
    table[0] = init;
#ifndef OLD
    if (version >= ZE_API_VERSION_1_10) table[1] = init_drivers;
#endif
    return ZE_RESULT_SUCCESS;
}

TABLE(zeGetDriver) {
    table[0] = driver_get;
    table[1] = api_version;
    table[2] = driver_properties;
    table[4] = extensions;
    return ZE_RESULT_SUCCESS;
}

/* Sub-devices and memories are left out: the probe must do without them. */
TABLE(zeGetDevice) {
    table[0] = device_get;
    table[2] = device_properties;
    table[3] = compute_properties;
    table[4] = module_properties;
    return ZE_RESULT_SUCCESS;
}

/* Old loaders refuse a driver that lacks any getter. */
#define EMPTY(name) TABLE(name) { return ZE_RESULT_SUCCESS; }

EMPTY(zeGetCommandList) EMPTY(zeGetCommandQueue) EMPTY(zeGetContext) EMPTY(zeGetDeviceExp)
EMPTY(zeGetEventExp) EMPTY(zeGetEventPool) EMPTY(zeGetEvent) EMPTY(zeGetFabricEdgeExp)
EMPTY(zeGetFabricVertexExp) EMPTY(zeGetFence) EMPTY(zeGetImageExp) EMPTY(zeGetImage)
EMPTY(zeGetKernelExp) EMPTY(zeGetKernel) EMPTY(zeGetMem) EMPTY(zeGetModuleBuildLog)
EMPTY(zeGetModule) EMPTY(zeGetPhysicalMem) EMPTY(zeGetSampler) EMPTY(zeGetVirtualMem)
EMPTY(zesGetDevice) EMPTY(zesGetDiagnostics) EMPTY(zesGetDriver) EMPTY(zesGetEngine)
EMPTY(zesGetFabricPort) EMPTY(zesGetFan) EMPTY(zesGetFirmware) EMPTY(zesGetFrequency)
EMPTY(zesGetLed) EMPTY(zesGetMemory) EMPTY(zesGetPerformanceFactor) EMPTY(zesGetPower)
EMPTY(zesGetPsu) EMPTY(zesGetRas) EMPTY(zesGetScheduler) EMPTY(zesGetStandby)
EMPTY(zesGetTemperature) EMPTY(zetGetCommandList) EMPTY(zetGetContext) EMPTY(zetGetDebug)
EMPTY(zetGetDevice) EMPTY(zetGetKernel) EMPTY(zetGetMetricGroupExp) EMPTY(zetGetMetricGroup)
EMPTY(zetGetMetric) EMPTY(zetGetMetricQueryPool) EMPTY(zetGetMetricQuery)
EMPTY(zetGetMetricStreamer) EMPTY(zetGetModule) EMPTY(zetGetTracerExp)
