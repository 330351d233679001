/* The exchange's actions on the GPU. A warp takes a range of items, 32 neighbours at a time, so its loads and stores
 * are of neighbouring addresses. Items write apart, but for integer atomics whose order cannot matter, so results
 * repeat. */
#include "kernels/cuda/backward/pending.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/workspace.cuh"

#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <thrust/iterator/transform_iterator.h>
#include <utility>

#define EB_ACTION static __device__ __forceinline__
#define EB_UNROLLED _Pragma("unroll")

// A lane's number is its bit, so the lanes that share a word set their bits with one atomic.
EB_ACTION void eb_set_bit(uint32_t *word, uint32_t bit) {
    const uint32_t bits = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(word));
    if (bit + 1 == __ffs(bits))
        atomicOr(word, bits);
}

EB_ACTION uint32_t eb_count_bits(uint32_t word) {
    return __popc(word);
}

EB_ACTION void eb_prefetch_line(const void *address) {
    asm volatile("prefetch.L1 [%0];" ::"l"(address));
}

#include "kernels/exchange/actions.h"

namespace eb {
namespace {

constexpr uint32_t THREADS_PER_PROCESSOR = 2048;
constexpr uint32_t MOST_TURNS = 8;

template <eb_exchange_action ACTION, bool IN_F64>
__global__ void __launch_bounds__(BLOCK)
    exchange_kernel(const __grid_constant__ eb_exchange_task task, uint32_t turns) {
    if (EB_MOVES_ROWS(ACTION))
        turns = 1;
    const uint64_t warp = uint64_t{blockIdx.x} * (BLOCK / WARP) + threadIdx.x / WARP;
    uint64_t item = warp * WARP * turns + threadIdx.x % WARP;
    eb_cursor cursor = {};
    for (uint32_t turn = 0; turn < turns && item < static_cast<uint64_t>(task.items); turn++, item += WARP) {
        if (!EB_MOVES_ROWS(ACTION))
            eb_take_action(ACTION, &task, item, &cursor);
        else if (IN_F64)
            eb_move_rows_f64(ACTION, &task, item);
        else
            eb_move_rows_f32(ACTION, &task, item);
    }
}

template <int... ACTIONS>
auto kernel_for(eb_exchange_action action, bool in_f64, std::integer_sequence<int, ACTIONS...>) {
    void (*const kernels[][2])(eb_exchange_task,
                               uint32_t) = {{exchange_kernel<eb_exchange_action(ACTIONS), false>,
                                             exchange_kernel<eb_exchange_action(ACTIONS), EB_MOVES_ROWS(ACTIONS)>}...};
    return kernels[action][in_f64];
}

// Threads take several items each once the device is full twice over, which saves them searches.
eb_error run(const eb_device *device, const eb_exchange_task *task, void *stream) {
    const int64_t fillings = divide_up(task->items, 2 * device->processors * THREADS_PER_PROCESSOR);
    const auto turns = static_cast<uint32_t>(EB_MOVES_ROWS(task->action) ? 1 : std::min<int64_t>(fillings, MOST_TURNS));
    const auto kernel =
        kernel_for(task->action, task->theirs.dtype == EB_F64, std::make_integer_sequence<int, EB_EXCHANGE_ACTIONS>());
    return launch(kernel, {static_cast<unsigned>(divide_up(task->items, BLOCK * turns))}, stream, *task, turns);
}

struct CountBits {
    __device__ uint32_t operator()(uint32_t word) const {
        return __popc(word);
    }
};

// With no workspace, CUB only sets `bytes`.
cudaError_t scan_marks(const uint32_t *marks, uint32_t *before, size_t words, void *workspace, size_t &bytes,
                       void *stream) {
    return cub::DeviceScan::ExclusiveSum(workspace, bytes,
                                         thrust::transform_iterator<CountBits, const uint32_t *, uint32_t>(marks, {}),
                                         before, words, static_cast<cudaStream_t>(stream));
}

cudaError_t sort_by_first(const eb_routing &routing, uint32_t *sorted_firsts, uint32_t *sorted_positions,
                          void *workspace, size_t &bytes, void *stream) {
    const uint32_t count = routing.batch.index_count;
    return cub::DeviceRadixSort::SortPairs(workspace, bytes, routing.firsts, sorted_firsts, routing.positions,
                                           sorted_positions, static_cast<int>(count), 0,
                                           static_cast<int>(bit_width(count)), static_cast<cudaStream_t>(stream));
}

size_t workspace_bytes(size_t max_mark_words, uint32_t max_sorted) {
    eb_routing routing = {};
    routing.batch.index_count = max_sorted;
    size_t for_scan = 0, for_sort = 0;
    scan_marks(nullptr, nullptr, max_mark_words, nullptr, for_scan, nullptr);
    sort_by_first(routing, nullptr, nullptr, nullptr, for_sort, nullptr);
    return std::max(for_scan, for_sort);
}

eb_error count_marks(const uint32_t *marks, uint32_t *before, size_t words, void *workspace, size_t bytes,
                     void *stream) {
    return as_error(scan_marks(marks, before, words, workspace, bytes, stream));
}

eb_error sort(const eb_routing *routing, uint32_t *sorted_firsts, uint32_t *sorted_positions, void *workspace,
              size_t bytes, void *stream) {
    return as_error(sort_by_first(*routing, sorted_firsts, sorted_positions, workspace, bytes, stream));
}

void find_winners(const eb_lookup *lookup, eb_winners *winners) {
    const uint32_t *positions = workspace_of(*lookup).forward.winners;
    for (uint32_t feature = 0; feature < lookup->feature_count; feature++) {
        winners[feature].positions = positions + lookup->host_features[feature].column;
        winners[feature].stride = lookup->width;
    }
}

const uint32_t *find_overflow(const eb_model *, const eb_pending *pending) {
    return &Pending(*pending).header->overflowed;
}

} // namespace
} // namespace eb

const eb_exchange_kernels eb_cuda_exchange_kernels = {eb::run,  eb::workspace_bytes, eb::count_marks,
                                                      eb::sort, eb::find_winners,    eb::find_overflow};
