/* max_norm: rescales each row of the batch whose norm is too large, before the forward reads it.
 *
 * One kernel checks the whole batch, as a bad one must change nothing. In the next a thread owns an occurrence, and
 * tries to claim its row in a hash set. The warp then rescales the rows that its threads won, one after another. Which
 * occurrence wins depends on timing, but each row is rescaled once and in the same way, so the result repeats. */
#include "kernels/cuda/forward/job.cuh"
#include "kernels/cuda/occurrences.cuh"

namespace eb {
namespace {

__global__ void check_kernel(const __grid_constant__ Job job, ForwardSpace space, uint32_t per_warp) {
    await_previous_kernel();
    for (uint32_t bag = blockIdx.x * BLOCK + threadIdx.x; bag < job.bags; bag += gridDim.x * BLOCK)
        if (!job.is_bag(job.raw_offset(bag), job.raw_offset(bag + 1)))
            note_fault(space, EB_FAULT_OFFSET, bag);
    if (!job.skip_bad_indices)
        visit_occurrences(job, per_warp, false, [&](const Run &run, const Occurrence &occurrence) {
            if (run.has(lane_id()) && occurrence.row == EB_NO_ROW)
                note_fault(space, EB_FAULT_INDEX, occurrence.position);
        });
}

__device__ bool claim(unsigned long long *set, uint32_t buckets, uint32_t table, uint32_t row) {
    unsigned long long key = (unsigned long long)(table + 1) << 32 | row;
    for (uint32_t bucket = (uint32_t)(eb_mix64(key) % buckets);; bucket = (bucket + 1) % buckets) {
        unsigned long long found = atomicCAS(&set[bucket], 0ULL, key);
        if (found == 0 || found == key)
            return found == 0;
    }
}

/* Folds one magnitude, or another partial result, into a partial norm. NaN sticks. */
__device__ double fold(double partial, double term, double p) {
    if (!isinf(p))
        return partial + term;
    return term != term || (p > 0 ? term > partial : term < partial) ? term : partial;
}

/* A whole warp. */
__device__ void rescale(const eb_table &table, uint32_t place, const Guests &guests) {
    void *row = nullptr;
    with_type(table.dtype, [&](auto type) { row = weights_at<decltype(type)>(table, place, guests); });
    double p = table.norm_type, norm = isinf(p) && p < 0 ? INFINITY : 0;
    for (uint32_t column = lane_id(); column < table.dim; column += WARP) {
        double size = fabs(eb_load_f64(row, table.dtype, column));
        norm = fold(norm, p == 2 ? size * size : p == 1 || isinf(p) ? size : p == 0 ? size != 0 : pow(size, p), p);
    }
    for (unsigned distance = 1; distance < WARP; distance *= 2)
        norm = fold(norm, __shfl_xor_sync(ALL_LANES, norm, distance), p);
    norm = p == 2 ? sqrt(norm) : p == 1 || p == 0 || isinf(p) ? norm : pow(norm, 1 / p);
    double factor = eb_renorm_factor(norm, table.max_norm);
    if (factor != 1)
        for (uint32_t column = lane_id(); column < table.dim; column += WARP)
            eb_store_f64(row, table.dtype, column, factor * eb_load_f64(row, table.dtype, column));
}

__global__ void rescale_kernel(const __grid_constant__ Job job, ForwardSpace space, uint32_t per_warp) {
    await_previous_kernel();
    if (*space.first_fault || job.is_vetoed())
        return;
    visit_occurrences(job, per_warp, false, [&](const Run &run, const Occurrence &occurrence) {
        const eb_table &table = job.tables[run.feature.table];
        bool first = !isinf(table.max_norm) && occurrence.row != EB_NO_ROW &&
                     claim(space.renormed, 2 * job.batch.index_count, run.feature.table, occurrence.row);
        for (uint32_t todo = __ballot_sync(ALL_LANES, first); todo; todo &= todo - 1)
            rescale(table, place_of(table, __shfl_sync(ALL_LANES, occurrence.row, __ffs(todo) - 1)), job.guests);
    });
}

} // namespace

eb_error apply_max_norm(const eb_lookup &lookup, const Job &job, const ForwardSpace &space, void *stream) {
    uint32_t ids = job.batch.index_count, per_warp = occurrences_per_warp(lookup, ids);
    EB_CUDA_TRY(cudaMemsetAsync(space.renormed, 0, 2 * (size_t)ids * sizeof *space.renormed,
                                static_cast<cudaStream_t>(stream)));
    Grid checking = occurrence_grid(lookup, ids, WARP);
    checking.blocks.x = std::max(checking.blocks.x, divide_up(job.bags, 4 * BLOCK));
    EB_CUDA_TRY(launch(check_kernel, checking, stream, job, space, WARP));
    return launch(rescale_kernel, occurrence_grid(lookup, ids, per_warp), stream, job, space, per_warp);
}

} // namespace eb
