/* Shortens the long chains of heads that hot rows leave, before sum_seams.cuh finishes those rows.
 *
 * One crew finishes a row, and would take long over a thousand heads. So the tiles are taken in windows of 32, side by
 * side. The head of a window's first tile takes in the later heads of its row in that window, and then goes on only if
 * the row reaches the next window. That leaves the crew one head for each window.
 *
 * A block looks through 32 tiles for one that starts a window and has a head that goes on. It finds one at most: a
 * segment's first tile has no head, and its later windows start 32 tiles apart. The block owns that window, and a
 * thread one quad at a time. It adds the heads in order, so the result repeats. */
#include "kernels/cuda/backward/sum_chain.cuh"
#include "kernels/cuda/backward/sum_plan.cuh"
#include "kernels/cuda/grouping/sum_tiling.cuh"

namespace eb {
namespace {

constexpr uint32_t FOLD_THREADS = 4 * WARP;

__global__ void __launch_bounds__(FOLD_THREADS) fold_kernel(const __grid_constant__ SumJob sum) {
    const SumSpace &space = sum.space;
    SumTotals totals = sum.totals();
    await_previous_kernel();
    uint32_t own = blockIdx.x * WINDOW + lane_id();
    SumSeam seen = totals.folds && own < totals.tiles ? space.seams[own] : SumSeam{};
    uint32_t opening = __ballot_sync(ALL_LANES, seen.place == 0 && seen.head_goes_on);
    if (!opening)
        return;
    uint32_t first = blockIdx.x * WINDOW + __ffs(opening) - 1, going_on = Chain{first}.going_on(space, 0, totals.tiles);
    SumSeam seam = space.seams[first];
    uint32_t later = going_on == ALL_LANES ? WINDOW - 1 : __ffs(~going_on) - 1;
    with_sum_type(seam.table_class == STREAMED ? sum.job.tables[seam.table].dtype : EB_F32, [&](auto real) {
        using Real = decltype(real);
        Quad<Real> *sums = space.partials.head<Quad<Real>>(first);
        for (uint32_t quad = threadIdx.x; 4 * quad < seam.dim; quad += FOLD_THREADS) {
            Quad<Real> total = sums[quad];
            Chain{first + 1}.add_heads<64 / sizeof(Real)>(total, space.partials, quad, later, sum.job.zero);
            sums[quad] = total;
        }
    });
    __syncthreads();
    if (threadIdx.x == 0)
        space.seams[first].head_goes_on = going_on == ALL_LANES;
}

} // namespace

/* This launches if a full id buffer would be folded. The kernel then goes by the ids that the batch really has, so the
 * size of the buffer changes no bit. */
eb_error fold_windows(const eb_lookup &lookup, const SumJob &sum, void *stream) {
    SumTiling tiling(lookup);
    uint32_t ids = sum.job.batch.index_count;
    if (!tiling.folds(tiling.most_load(ids, most_tile_lanes(lookup), lookup.feature_count)))
        return nullptr;
    uint32_t windows = divide_up(most_sum_tiles(lookup, ids), WINDOW);
    return launch(fold_kernel, early_grid(lookup.model->device, windows, FOLD_THREADS), stream, sum);
}

} // namespace eb
