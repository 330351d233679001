/* The one way that kernels are launched. */
#pragma once

#include "kernels/backend.h"

#include <algorithm>
#include <cuda_runtime.h>

#define EB_CUDA_TRY(call)                                                                                              \
    do {                                                                                                               \
        if (eb_error error_ = eb::as_error(call))                                                                      \
            return error_;                                                                                             \
    } while (0)

namespace eb {

constexpr unsigned WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffU;
constexpr unsigned BLOCK = 256;

inline eb_error as_error(eb_error error) {
    return error;
}

inline eb_error as_error(cudaError_t status) {
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

/* While it lives, this thread may allocate and wait without breaking a graph capture that is under way. */
class OutsideCapture {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;

  public:
    OutsideCapture() {
        cudaThreadExchangeStreamCaptureMode(&mode);
    }
    ~OutsideCapture() {
        cudaThreadExchangeStreamCaptureMode(&mode);
    }
};

template <class T>
__host__ __device__ constexpr T divide_up(T count, uint32_t unit) {
    return (count + unit - 1) / unit;
}

template <class T>
__host__ __device__ constexpr T round_up(T count, uint32_t unit) {
    return divide_up(count, unit) * unit;
}

/* At least 1. */
__host__ __device__ inline uint32_t bit_width(uint32_t value) {
#ifdef __CUDA_ARCH__
    return 32 - __clz(value | 1);
#else
    return 32 - __builtin_clz(value | 1);
#endif
}

struct Grid {
    dim3 blocks;
    unsigned threads = BLOCK;
    size_t shared_bytes = 0;
    bool early = false;       // may start while the kernel before it drains
    bool urgent = false;      // its blocks go before those of kernels on other streams
    bool cooperative = false; // all its blocks run at once, so that they can meet at barriers
};

/* A grid whose kernel calls await_previous_kernel() before it meets that kernel's data. That hides most of a launch's
 * latency, on sm_90 and later. */
inline Grid early_grid(const eb_device &device, dim3 blocks, unsigned threads = BLOCK, size_t shared_bytes = 0) {
    return {blocks, threads, shared_bytes, device.capability >= 90};
}

/* Admits the next kernel only after the wait, so a kernel overlaps none but the one just before it. */
__device__ __forceinline__ void await_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Early grids that write different data can run side by side on one stream, with no events. Only the first of them
 * waits for the kernel before them all. The others are admitted after that wait, so they need none of their own to
 * start. Each waits for its elder at its end instead, so that whatever follows the last has waited for them all.
 * Before sm_90 they simply run one after another. */
struct Sibling {
    bool is_first = true;

    __device__ void begin() const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
        if (is_first)
            asm volatile("griddepcontrol.wait;" ::: "memory");
        asm volatile("griddepcontrol.launch_dependents;");
#endif
    }

    __device__ void end() const {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
        if (!is_first && blockIdx.x == 0 && blockIdx.y == 0)
            asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    }
};

template <class... Parameters>
eb_error allow_shared_bytes(void (*kernel)(Parameters...), const Grid &grid) {
    if (grid.shared_bytes <= 32 * 1024)
        return nullptr;
    return as_error(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)grid.shared_bytes));
}

/* How many of the kernel's blocks one multiprocessor holds, up to `wanted`. */
template <class... Parameters>
eb_error find_occupancy(void (*kernel)(Parameters...), const Grid &grid, uint32_t wanted, int &blocks) {
    EB_CUDA_TRY(allow_shared_bytes(kernel, grid));
    EB_CUDA_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, (int)grid.threads, grid.shared_bytes));
    blocks = std::clamp(blocks, 1, (int)wanted);
    return nullptr;
}

/* An empty grid launches nothing. */
template <class... Parameters, class... Arguments>
eb_error launch(void (*kernel)(Parameters...), const Grid &grid, void *stream, const Arguments &...arguments) {
    if (grid.blocks.x == 0)
        return nullptr;
    EB_CUDA_TRY(allow_shared_bytes(kernel, grid));
    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config = {};
    config.gridDim = grid.blocks;
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = static_cast<cudaStream_t>(stream);
    config.attrs = attributes;
    if (grid.early) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.urgent) {
        attributes[config.numAttrs].id = cudaLaunchAttributePriority;
        attributes[config.numAttrs++].val.priority = -1;
    }
    if (grid.cooperative) {
        attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
        attributes[config.numAttrs++].val.cooperative = 1;
    }
    return as_error(cudaLaunchKernelEx(&config, kernel, arguments...));
}

} // namespace eb
