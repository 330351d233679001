/* Orders the tiles of the sums by the samples that they read, where a feature's gradient is too large for L2.
 *
 * A hot row's occurrences are sorted by sample, so each of its tiles reads a narrow band of the gradient. Taken row by
 * row, every hot row would read the whole gradient from device memory. Taken band by band, they share one reading.
 * The order of the tiles changes no result. */
#include "kernels/cuda/backward/sum_plan.cuh"

namespace eb {
namespace {

constexpr uint32_t BANDS = WARP;

/* A tile of several rows reads from everywhere. Such tiles are spread over the bands as they come. */
__device__ uint32_t band_of(const SumJob &sum, const SumTile &segment, uint32_t tile, uint32_t tiles) {
    const Sorted *sorted = sum.group.sorted[0] + segment.start;
    uint32_t first = tile * segment.tile_size, count = min(segment.tile_size, segment.end - segment.start - first);
    Sorted middle = sorted[first + count / 2];
    if (sorted[first].row != middle.row || middle.row == EB_NO_ROW)
        return (uint64_t)tile * BANDS / tiles;
    uint32_t size = sum.job.batch.size;
    return (uint64_t)(segment.origin_of(sum, middle.source).bag % size) * BANDS / size;
}

/* A segment's tiles are dealt out like cards, into hands of at most BLOCK. A block sorts one hand by counting, and puts
 * it back in the places that it came from. Each hand has its share of every hot row, so the whole is nearly in order.
 */
__global__ void __launch_bounds__(BLOCK) order_kernel(const __grid_constant__ SumJob sum) {
    __shared__ uint32_t counts[BANDS];
    await_previous_kernel();
    SumTile segment = {sum.group.summed[blockIdx.x]};
    uint32_t tiles = *sum.job.faulted ? 0 : divide_up(segment.end - segment.start, segment.tile_size);
    uint32_t hands = divide_up(tiles, BLOCK);
    for (uint32_t hand = blockIdx.y; hand < hands; hand += gridDim.y) {
        uint32_t tile = hand + threadIdx.x * hands, band = tile < tiles ? band_of(sum, segment, tile, tiles) : 0;
        if (threadIdx.x < BANDS)
            counts[threadIdx.x] = 0;
        __syncthreads();
        uint32_t place = tile < tiles ? atomicAdd(&counts[band], 1U) : 0;
        __syncthreads();
        place += __shfl_sync(ALL_LANES, sum_of_lanes_below(counts[lane_id()]), band);
        if (tile < tiles)
            sum.space.order[segment.first_tile + hand + place * hands] = tile;
        __syncthreads();
    }
}

} // namespace

eb_error order_tiles(const eb_lookup &lookup, const SumJob &sum, void *stream) {
    const eb_device &device = lookup.model->device;
    if (!sum.is_ordered)
        return nullptr;
    dim3 blocks(lookup.segment_count, divide_up(2U * device.processors, lookup.segment_count));
    return launch(order_kernel, early_grid(device, blocks), stream, sum);
}

} // namespace eb
