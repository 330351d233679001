/* Devices, memory and events, and the back end's table of functions. */
#include "kernels/cache.h"
#include "kernels/cuda/driver.cuh"
#include "kernels/cuda/keys/keys.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.cuh"
#include "kernels/exchange/task.h"
#include "kernels/serving.h"

#include <cstdio>

namespace eb {
namespace {

cudaStream_t own_stream(const eb_device *device) {
    return static_cast<cudaStream_t>(device->own_stream);
}

/* The runtime reports device 0 for a thread that has chosen none. Choosing device 0 "again" would create its context,
 * and every rank on another card would hold memory on card 0. Only the driver can tell such a thread from one that
 * chose device 0, and put it back as it was. */
constexpr int NO_DEVICE = -1;

eb_error current_device(int *index) {
    static const auto current_context = EB_DRIVER_CALL(cuCtxGetCurrent);
    CUcontext context = nullptr;
    if (current_context && current_context(&context) == CUDA_SUCCESS && context)
        return as_error(cudaGetDevice(index));
    *index = NO_DEVICE;
    return nullptr;
}

eb_error enter(const eb_device *device, int *previous) {
    EB_CUDA_TRY(current_device(previous));
    return *previous == device->index ? nullptr : as_error(cudaSetDevice(device->index));
}

void leave(const eb_device *device, int previous) {
    static const auto set_context = EB_DRIVER_CALL(cuCtxSetCurrent);
    if (previous == NO_DEVICE)
        set_context(nullptr);
    else if (previous != device->index)
        cudaSetDevice(previous);
}

__global__ void probe_kernel() {}

eb_error describe(eb_device *device) {
    cudaDeviceProp properties;
    cudaFuncAttributes probe;
    EB_CUDA_TRY(cudaGetDeviceProperties(&properties, device->index));
    EB_CUDA_TRY(cudaFuncGetAttributes(&probe, probe_kernel)); // fails if this build has no code for the card
    device->processors = properties.multiProcessorCount;
    device->shares_host_memory = properties.integrated;
    device->shared_bytes = (int)properties.sharedMemPerBlockOptin;
    device->l2_bytes = properties.l2CacheSize;
    device->capability = probe.ptxVersion; // of the code that will run, which may be older than the card
    device->groups_in_forward = device->capability >= 90;
    snprintf(device->name, sizeof device->name, "%s", properties.name);
    for (auto set_up : {find_pool_blocks, find_sum_blocks, set_up_sort})
        EB_CUDA_TRY(set_up(*device));
    cudaStream_t stream;
    EB_CUDA_TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    device->own_stream = stream;
    return nullptr;
}

eb_error open(eb_device *device) {
    OutsideCapture outside;
    int previous, driver = 0, cards;
    cudaDriverGetVersion(&driver); // the count fails alike for an old driver and for none
    cudaError_t counted = cudaGetDeviceCount(&cards);
    device->absent = driver == 0 || counted == cudaErrorNoDevice || counted == cudaErrorStubLibrary;
    EB_CUDA_TRY(counted);
    EB_CUDA_TRY(current_device(&previous));
    if (device->index < 0)
        device->index = previous == NO_DEVICE ? 0 : previous;
    EB_CUDA_TRY(enter(device, &previous));
    eb_error error = describe(device);
    leave(device, previous);
    return error;
}

void close(eb_device *device) {
    if (device->own_stream)
        cudaStreamDestroy(own_stream(device));
    device->own_stream = nullptr;
}

void release(const eb_device *, eb_memory memory, void *data) {
    OutsideCapture outside;
    if (memory == EB_HOST_MEMORY)
        cudaFreeHost(data);
    else
        cudaFree(data);
}

/* The advice only tunes where pages live, and not every platform takes it. */
void keep_near_device(const eb_device *device, void *data, size_t bytes) {
    cudaMemLocation location = {};
    location.type = cudaMemLocationTypeDevice;
    location.id = device->index;
#if CUDART_VERSION < 13000
#define cudaMemAdvise cudaMemAdvise_v2
#endif
    cudaMemAdvise(data, bytes, cudaMemAdviseSetPreferredLocation, location);
    cudaMemAdvise(data, bytes, cudaMemAdviseSetAccessedBy, location);
}

void *allocate(const eb_device *device, eb_memory memory, size_t bytes) {
    OutsideCapture outside;
    void *data = nullptr;
    bytes = bytes ? bytes : 1;
    cudaError_t status = memory == EB_DEVICE_MEMORY    ? cudaMalloc(&data, bytes)
                         : memory == EB_MANAGED_MEMORY ? cudaMallocManaged(&data, bytes)
                                                       : cudaHostAlloc(&data, bytes, cudaHostAllocMapped);
    if (status == cudaSuccess && memory == EB_MANAGED_MEMORY)
        keep_near_device(device, data, bytes);
    cudaGetLastError(); // CUB would take it for its own
    if (status != cudaSuccess)
        return nullptr;
    if (memory == EB_HOST_MEMORY)
        return memset(data, 0, bytes);
    if (cudaMemsetAsync(data, 0, bytes, own_stream(device)) == cudaSuccess &&
        cudaStreamSynchronize(own_stream(device)) == cudaSuccess)
        return data;
    release(device, memory, data);
    return nullptr;
}

/* A GPU that is part of the processor shares the host's memory, and CUDA counts cached files there as taken. */
size_t free_bytes(const eb_device *device, eb_memory memory) {
    if (memory == EB_HOST_MEMORY || device->shares_host_memory)
        return eb_cpu_backend()->free_bytes(device, memory);
    OutsideCapture outside;
    size_t available = 0, total = 0;
    cudaMemGetInfo(&available, &total);
    return available;
}

eb_error copy(const eb_device *device, void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t row_bytes,
              size_t rows) {
    OutsideCapture outside;
    cudaStream_t stream = own_stream(device);
    if (rows == 1 || (to_pitch == row_bytes && from_pitch == row_bytes))
        EB_CUDA_TRY(cudaMemcpyAsync(to, from, row_bytes * rows, cudaMemcpyDefault, stream));
    else if (rows > 0 && row_bytes > 0)
        EB_CUDA_TRY(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, row_bytes, rows, cudaMemcpyDefault, stream));
    return as_error(cudaStreamSynchronize(stream));
}

eb_error synchronize(const eb_device *) {
    return as_error(cudaDeviceSynchronize());
}

eb_error event_create(eb_event *event) {
    cudaEvent_t handle;
    EB_CUDA_TRY(cudaEventCreateWithFlags(&handle, cudaEventDisableTiming));
    *event = {handle, 0, false};
    return nullptr;
}

void event_destroy(eb_event *event) {
    if (event->handle)
        cudaEventDestroy(static_cast<cudaEvent_t>(event->handle));
    *event = {};
}

eb_error event_wait(const eb_event *event, void *stream) {
    if (!event->recorded || event->capture != capture_of(stream))
        return nullptr;
    return as_error(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(event->handle), 0));
}

eb_error stream_create(void **stream) {
    OutsideCapture outside;
    return as_error(cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t *>(stream), cudaStreamNonBlocking));
}

void stream_destroy(void *stream) {
    cudaStreamDestroy(static_cast<cudaStream_t>(stream));
}

eb_error stream_follow(void *stream, const eb_event *event) {
    return as_error(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(event->handle), 0));
}

eb_backend make_backend() {
    eb_backend backend = {};
    backend.open = open;
    backend.close = close;
    backend.enter = enter;
    backend.leave = leave;
    backend.allocate = allocate;
    backend.release = release;
    backend.free_bytes = free_bytes;
    backend.copy = copy;
    backend.synchronize = synchronize;
    backend.store = store;
    backend.event_create = event_create;
    backend.event_destroy = event_destroy;
    backend.event_record = event_record;
    backend.event_wait = event_wait;
    backend.capture_of = capture_of;
    backend.stream_create = stream_create;
    backend.stream_destroy = stream_destroy;
    backend.stream_follow = stream_follow;
    backend.initialize = initialize;
    backend.lookup_bytes = lookup_bytes;
    backend.offsets_from_lengths = offsets_from_lengths;
    backend.offsets_from_starts = offsets_from_starts;
    backend.forward = forward;
    backend.group = group;
    backend.group_and_forward = group_and_forward;
    backend.weight_gradient = weight_gradient;
    backend.update_approximately = update_approximately;
    backend.stage_gradient = stage_gradient;
    backend.update = update;
    backend.write_gradient = write_gradient;
    backend.accumulate = accumulate;
    backend.pending_bytes = pending_bytes;
    backend.pending_move = pending_move;
    backend.pending_norm = pending_norm;
    backend.step = step;
    backend.discard = discard;
    backend.keys = keys::kernels();
    backend.serving = &eb_cuda_serving_kernels;
    backend.cache = &eb_cuda_cache_kernels;
    backend.exchange = &eb_cuda_exchange_kernels;
    return backend;
}

} // namespace

uint64_t capture_of(void *stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &id);
    return status == cudaStreamCaptureStatusNone ? 0 : id + 1;
}

eb_error event_record(eb_event *event, void *stream) {
    event->capture = capture_of(stream);
    event->recorded = true;
    return as_error(cudaEventRecord(static_cast<cudaEvent_t>(event->handle), static_cast<cudaStream_t>(stream)));
}

} // namespace eb

const eb_backend *eb_cuda_backend(void) {
    static const eb_backend backend = eb::make_backend();
    return &backend;
}
