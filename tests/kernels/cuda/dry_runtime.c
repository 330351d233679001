/* The linker sends each call that is named in REPLACE here. Every kind of memory is the host's. */
#include "tests/kernels/cuda/dry_run.h"

#include <cuda_runtime_api.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REPLACE(name) __wrap_##name
#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { MOST_KERNELS = 1024 };

dry_run dry;
int dry_blocks_per_processor = 4, dry_capability = 90;

static struct {
    const void *function;
    const char *name;
} kernels[MOST_KERNELS];
static int kernel_count;

void dry_restart(void) {
    dry = (dry_run){.device = dry.device, .capturing = dry.capturing, .held = dry.held};
}

int dry_launches(const char *pattern) {
    char lines[DRY_TEXT], *rest = memcpy(lines, dry.kernels, sizeof lines);
    int count = 0;
    for (char *name; (name = strsep(&rest, "\n")) && *name;)
        count += fnmatch(pattern, name, 0) == 0;
    return count;
}

static cudaError_t call(void) {
    dry.calls_on[dry.device]++;
    return ++dry.calls == dry.failing_call ? cudaErrorMemoryAllocation : cudaSuccess;
}

static cudaError_t take(void **block, size_t bytes) {
    dry.allocations++;
    if (call() != cudaSuccess || posix_memalign(block, 256, bytes) != 0)
        return cudaErrorMemoryAllocation;
    dry.held++;
    return cudaSuccess;
}

static cudaError_t give_back(void *block) {
    dry.held--;
    free(block);
    return cudaSuccess;
}

static cudaError_t wait_for_device(void) {
    dry.waits++;
    return call();
}

/* ---- Devices ---- */

cudaError_t REPLACE(cudaDriverGetVersion)(int *version) {
    *version = dry.has_no_driver ? 0 : 12000;
    return cudaSuccess;
}

cudaError_t REPLACE(cudaGetDeviceCount)(int *count) {
    *count = DRY_DEVICES;
    return (cudaError_t)dry.count_error;
}

cudaError_t REPLACE(cudaGetDevice)(int *device) {
    *device = dry.device;
    return cudaSuccess;
}

cudaError_t REPLACE(cudaSetDevice)(int device) {
    if (device >= DRY_DEVICES)
        return cudaErrorInvalidDevice;
    dry.device = device;
    dry.chosen[device] = true;
    dry.has_no_device = false;
    return cudaSuccess;
}

static int current_context(void **context) {
    *context = dry.has_no_device ? NULL : &dry;
    return 0;
}

static int set_context(void *context) {
    dry.has_no_device = !context;
    return 0;
}

cudaError_t REPLACE(cudaGetDriverEntryPointByVersion)(const char *name, void **function) {
    *function = strcmp(name, "cuCtxGetCurrent") == 0   ? (void *)current_context
                : strcmp(name, "cuCtxSetCurrent") == 0 ? (void *)set_context
                                                       : NULL;
    return cudaSuccess;
}

cudaError_t REPLACE(cudaGetDeviceProperties)(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "dry", .multiProcessorCount = DRY_PROCESSORS, .sharedMemPerBlockOptin = 1 << 17};
    properties->l2CacheSize = 50 << 20;
    properties->integrated = dry.integrated;
    return call();
}

cudaError_t REPLACE(cudaDeviceSynchronize)(void) {
    return wait_for_device();
}

cudaError_t REPLACE(cudaGetLastError)(void) {
    return cudaSuccess;
}

/* ---- Memory ---- */

cudaError_t REPLACE(cudaMalloc)(void **block, size_t bytes) {
    return take(block, bytes);
}

cudaError_t REPLACE(cudaMallocManaged)(void **block, size_t bytes, unsigned flags) {
    return take(block, bytes);
}

cudaError_t REPLACE(cudaHostAlloc)(void **block, size_t bytes, unsigned flags) {
    return take(block, bytes);
}

cudaError_t REPLACE(cudaFree)(void *block) {
    return give_back(block);
}

cudaError_t REPLACE(cudaFreeHost)(void *block) {
    return give_back(block);
}

cudaError_t REPLACE(cudaMemAdvise)(void) {
    return cudaSuccess;
}

cudaError_t REPLACE(cudaMemGetInfo)(size_t *available, size_t *total) {
    *total = (size_t)1 << 30;
    *available = dry.integrated ? (size_t)1 << 20 : *total; /* cached files fill the rest */
    return cudaSuccess;
}

cudaError_t REPLACE(cudaMemsetAsync)(void *to, int value, size_t bytes, cudaStream_t stream) {
    memset(to, value, bytes);
    return call();
}

cudaError_t REPLACE(cudaMemcpyAsync)(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                                     cudaStream_t stream) {
    memcpy(to, from, bytes);
    return call();
}

cudaError_t REPLACE(cudaMemcpy2DAsync)(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t row_bytes,
                                       size_t rows) {
    for (size_t row = 0; row < rows; row++)
        memcpy(to + row * to_pitch, from + row * from_pitch, row_bytes);
    return call();
}

/* ---- Streams and events ---- */

cudaError_t REPLACE(cudaStreamCreateWithFlags)(cudaStream_t *stream, unsigned flags) {
    return take((void **)stream, 1);
}

cudaError_t REPLACE(cudaStreamDestroy)(cudaStream_t stream) {
    return give_back(stream);
}

cudaError_t REPLACE(cudaStreamSynchronize)(cudaStream_t stream) {
    return wait_for_device();
}

cudaError_t REPLACE(cudaStreamWaitEvent)(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return call();
}

cudaError_t REPLACE(cudaStreamGetCaptureInfo)(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = dry.capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t REPLACE(cudaThreadExchangeStreamCaptureMode)(enum cudaStreamCaptureMode *mode) {
    return cudaSuccess;
}

cudaError_t REPLACE(cudaEventCreateWithFlags)(cudaEvent_t *event, unsigned flags) {
    return take((void **)event, 1);
}

cudaError_t REPLACE(cudaEventDestroy)(cudaEvent_t event) {
    return give_back(event);
}

cudaError_t REPLACE(cudaEventRecord)(cudaEvent_t event, cudaStream_t stream) {
    return call();
}

/* ---- Kernels ---- */

/* nvcc's start-up code calls this for each kernel. */
void REPLACE(__cudaRegisterFunction)(void **module, const char *function, char *symbol, const char *name) {
    if (kernel_count == MOST_KERNELS)
        abort();
    kernels[kernel_count].function = function;
    kernels[kernel_count++].name = name;
}

cudaError_t REPLACE(cudaFuncGetAttributes)(struct cudaFuncAttributes *attributes, const void *function) {
    *attributes = (struct cudaFuncAttributes){.ptxVersion = dry_capability};
    return call();
}

cudaError_t REPLACE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)(int *blocks) {
    *blocks = dry_blocks_per_processor;
    return call();
}

cudaError_t REPLACE(cudaFuncSetAttribute)(void) {
    return call();
}

cudaError_t REPLACE(cudaLaunchKernelExC)(const cudaLaunchConfig_t *config, const void *function, void **arguments) {
    size_t length = strlen(dry.kernels);
    for (int i = 0; i < kernel_count; i++) {
        if (kernels[i].function != function)
            continue;
        snprintf(dry.kernels + length, sizeof dry.kernels - length, "%s\n", kernels[i].name);
        if (strstr(kernels[i].name, "sum_tile_kernel"))
            dry.last_sum_blocks = (int)config->gridDim.x;
    }
    return call();
}
