/* Settles a keyed batch (kernels/keys/settle.h) in one cooperative kernel, with a block on each multiprocessor. Its
 * stages are parted by barriers and not by launches, so a batch whose ids are all known pays for one launch and no
 * barrier, and the host need not know which kind of batch it has. */
#include "kernels/cuda/fault.cuh"
#include "kernels/cuda/keys/keys.cuh"
#include "kernels/cuda/warp.cuh"

#include <cooperative_groups.h>
#include <cub/block/block_scan.cuh>

#define EB_TOGETHER static __device__ __forceinline__
#define EB_RUN 1
#include "kernels/keys/settle.h"

constexpr uint32_t CREW_THREADS = 512;

EB_TOGETHER void eb_meet_all() {
    cooperative_groups::this_grid().sync();
}

EB_TOGETHER void eb_meet_crew() {
    __syncthreads();
}

EB_TOGETHER uint32_t eb_sum_before(uint32_t value, uint32_t *total) {
    using Scan = cub::BlockScan<uint32_t, CREW_THREADS, cub::BLOCK_SCAN_WARP_SCANS>;
    __shared__ Scan::TempStorage storage;
    uint32_t before;
    Scan(storage).ExclusiveSum(value, before, *total);
    __syncthreads();
    return before;
}

/* The lanes read neighbouring rows, and each keeps its own half of one vote. */
EB_TOGETHER uint32_t eb_cheap_rows(const eb_sweep *sweep, uint32_t first, uint64_t limit) {
    using namespace eb;
    static_assert(EB_SWEPT_AT_ONCE == WARP / 2);
    const uint32_t of_warp = first - lane_id() * EB_SWEPT_AT_ONCE;
    uint32_t read = 0, own = 0;
#pragma unroll
    for (uint32_t i = 0; i < EB_SWEPT_AT_ONCE; i++)
        read |= (uint32_t)eb_is_cheap(sweep, of_warp + i * WARP + lane_id(), limit) << i;
#pragma unroll 1
    for (uint32_t i = 0; i < EB_SWEPT_AT_ONCE; i++) {
        const uint32_t vote = __ballot_sync(ALL_LANES, read >> i & 1);
        own = i == lane_id() / 2 ? vote : own;
    }
    return lane_id() % 2 ? own >> 16 : own & 0xffffU;
}

/* Each lane writes 16 bytes at a time. Zeros follow the row up to its pitch, as in eb_write_initial_weights. */
template <eb_dtype DTYPE>
static __device__ __forceinline__ void write_uniform_weights(const eb_table &table, double value, int64_t id,
                                                             char *weights, eb_lanes by) {
    constexpr uint32_t COLUMNS = DTYPE == EB_F32 ? 4 : 8;
    const uint64_t key = eb_key_for_id(eb_step_key(table.key, 0), id);
    const uint32_t dim = table.dim, pieces = (uint32_t)table.stride / COLUMNS;
    for (uint32_t piece = by.lane; piece < pieces; piece += by.lanes) {
        std::conditional_t<DTYPE == EB_F32, float, uint16_t> elements[COLUMNS];
#pragma unroll
        for (uint32_t i = 0; i < COLUMNS; i++) {
            const uint32_t column = piece * COLUMNS + i;
            const double weight = eb_initial_weight(EB_INIT_UNIFORM, value, key, (uint32_t)id, column);
            eb_store_f32(elements, DTYPE, i, column < dim ? (float)weight : 0);
        }
        uint4 packed;
        memcpy(&packed, elements, sizeof packed);
        reinterpret_cast<uint4 *>(weights)[piece] = packed;
    }
}

static __device__ __forceinline__ void write_fresh_row(const eb_key_job *job, eb_fresh_row fresh, eb_lanes by) {
    const eb_table &table = job->tables[fresh.table];
    const eb_key_map &map = job->maps[fresh.table];
    char *weights = eb_fresh_weights(job, fresh);
    if (map.init != EB_INIT_UNIFORM || table.dtype == EB_F64)
        eb_write_initial_weights(&table, &map, fresh.id, weights, by);
    else if (table.dtype == EB_F32)
        write_uniform_weights<EB_F32>(table, map.init_value, fresh.id, weights, by);
    else if (table.dtype == EB_F16)
        write_uniform_weights<EB_F16>(table, map.init_value, fresh.id, weights, by);
    else
        write_uniform_weights<EB_BF16>(table, map.init_value, fresh.id, weights, by);
    if (fresh.index < EB_FIRST_GUEST)
        eb_renew_state(&table, &map, fresh.index, by);
}

/* The warp writes its lanes' rows four at a time. */
EB_TOGETHER void eb_write_fresh_rows(const eb_key_job *job, const eb_worker *, const eb_fresh_row run[EB_RUN]) {
    using namespace eb;
    const eb_fresh_row own = run[0];
    constexpr uint32_t ROWS_AT_ONCE = 4, LANES = WARP / ROWS_AT_ONCE;
    for (uint32_t left = __ballot_sync(ALL_LANES, own.index != EB_NO_ROW); left;) {
        int holder = -1;
        for (uint32_t part = 0; part < ROWS_AT_ONCE; part++, left &= left - 1)
            holder = part == lane_id() / LANES ? __ffs(left) - 1 : holder;
        eb_fresh_row fresh = {__shfl_sync(ALL_LANES, own.id, holder), __shfl_sync(ALL_LANES, own.table, holder),
                              __shfl_sync(ALL_LANES, own.index, holder)};
        if (holder >= 0)
            write_fresh_row(job, fresh, {lane_id() % LANES, LANES});
    }
}

namespace eb::keys {
namespace {

__global__ void __launch_bounds__(CREW_THREADS, 2)
    settle_kernel(const __grid_constant__ eb_key_job job, eb_key_stages stages, Reporter reporter) {
    __shared__ uint64_t samples[EB_SAMPLE_ROWS + 1];
    const eb_worker worker = {threadIdx.x, CREW_THREADS, blockIdx.x, gridDim.x, samples, nullptr};
    eb_fault fault = eb_settle(&job, &worker, stages);
    if (fault.kind != EB_FAULT_NONE) {
        count_up(&reporter.counters->bad_batches);
        reporter.post(fault);
    }
}

} // namespace

eb_error settle(const eb_lookup *rows, const eb_key_job *job, eb_key_stages stages, void *stream) {
    const eb_device &device = rows->model->device;
    uint32_t useful = std::max(divide_up(job->batch.index_count, CREW_THREADS), job->segment_count);
    Grid grid = {std::min<uint32_t>(useful, device.processors), CREW_THREADS};
    grid.cooperative = true;
    return launch(settle_kernel, grid, stream, *job, stages, Reporter(*rows->model));
}

} // namespace eb::keys
