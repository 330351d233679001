/* The unpooled forward: each id's row goes to the output row of its position.
 *
 * A warp owns a tile of neighbouring positions in one feature. Each lane checks a few ids and finds their rows
 * (stage.cuh), and then the warp copies those rows, a lane taking four columns at a time (copy.cuh). Nothing is added,
 * so the result repeats. */
#include "kernels/cuda/forward/copy.cuh"
#include "kernels/cuda/forward/verdict.cuh"

namespace eb {
namespace {

__device__ __noinline__ void copy_anything(const ForwardJob &forward, const eb_table &table, Copy copy) {
    with_type(table.dtype, [&](auto type) {
        copy_quads<decltype(type), void, false>(forward, warp_stage(forward), copy, has_whole_vectors(table, 4));
    });
}

/* The positions that are in no bag, a row to a warp. */
__device__ __noinline__ void write_zeros(const ForwardJob &forward, uint32_t begin, uint32_t end) {
    for (uint32_t position = begin + warp_in_grid(); position < end; position += gridDim.x * FORWARD_WARPS)
        for (uint32_t column = lane_id(); column < forward.job.width; column += WARP)
            eb_store_f32(forward.output_at(position, 0), forward.output.dtype, column, 0);
}

__global__ void __launch_bounds__(FORWARD_WARPS *WARP, FORWARD_BLOCKS_PER_SM)
    copy_kernel(const __grid_constant__ ForwardJob forward) {
    const Job &job = forward.job;
    Stage &stage = warp_stage(forward);
    uint32_t warp = uniform(warp_in_grid());
    job.sibling.begin();
    OffsetCheck offsets(forward);
    uint32_t begin = job.bags ? forward.offset(0) : 0, end = job.bags ? forward.offset(job.bags) : 0;
    Tile tile = find_tile(forward, warp);
    bool has_fault = offsets.finds_fault(forward);
    if (begin > 0)
        write_zeros(forward, 0, begin);
    if (end < job.batch.index_count)
        write_zeros(forward, end, job.batch.index_count);
#pragma unroll 1
    for (uint32_t first = tile.from; first < tile.to; first += STAGED_IDS) {
        const eb_table &table = job.tables[job.features[tile.feature].table];
        uint32_t count = min(tile.to - first, STAGED_IDS);
        has_fault |= stage_rows<false>(forward, stage, {table, EB_NO_ROW, first, count}).has_fault;
        __syncwarp();
        Copy copy = {forward.output_at(first, 0), count, table.dim, job.width};
        if (table.dtype != EB_F64 && forward.output.dtype != EB_F64 && table.dim == job.width &&
            (!table.borrowed || has_whole_vectors(table, 4)) && forward.has_aligned_rows && job.width % 4 == 0 &&
            job.width > 0)
            copy_plainly<false>(forward, stage, table.dtype, copy);
        else if (job.width > 0)
            copy_anything(forward, table, copy);
        __syncwarp();
    }
    leave_block(forward, has_fault);
    job.sibling.end();
}

} // namespace

eb_error copy_rows(const eb_lookup &lookup, ForwardJob forward, void *stream) {
    forward.stage_bytes = offsetof(Stage, list);
    forward.outgrows_l2 = forward.job.batch.index_count * forward.output_pitch > lookup.model->device.l2_bytes;
    Grid grid = forward.grid(lookup.model->device);
    /* Most bags may be empty, or most positions in no bag. */
    grid.blocks.x = std::max({grid.blocks.x, forward.job.bags / (4 * grid.threads),
                              forward.job.bags ? 0 : forward.job.batch.index_count / grid.threads});
    return launch(copy_kernel, grid, stream, forward);
}

} // namespace eb
