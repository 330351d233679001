/* The pooled forward.
 *
 * The order of a sum depends on its bag alone. A bag is cut, from its start, into pieces of 256 ids and those into
 * chunks of 8. The rows of a chunk are added in order, then the chunks of a piece, and then the pieces (pool_join.cuh).
 * So the work may be shared out in any way and the result repeats, even if the bag moves to another batch.
 *
 * Bags differ in length, so the work is cut by cost and not by bags. A warp owns a tile (tile.cuh): the pieces that
 * start in one range of cost. Most bags are a single piece. The warp takes them in passes (pass.cuh). In each, it
 * checks the ids and finds their rows (stage.cuh). Then a team of lanes owns a chunk, and a lane 16 bytes of each row
 * (pool_walk.cuh). The warps of a block share nothing but its end (verdict.cuh).
 *
 * Each pass takes the quickest walk that its table and the output allow, so one unusual table slows only its own
 * tiles. */
#include "kernels/cuda/forward/copy.cuh"
#include "kernels/cuda/forward/pool_join.cuh"
#include "kernels/cuda/forward/pool_walk.cuh"

namespace eb {
namespace {

/* For a mean, a whole warp notes how many ids of each bag are neither padding nor bad. */
__device__ __forceinline__ void count_rows(const ForwardJob &forward, const Stage &stage, const PassBags &bags,
                                           bool may_have_zeros) {
    uint32_t *counts =
        bags.slot == EB_NO_ROW ? forward.space.bag_counts + bags.first_bag : forward.space.piece_counts + bags.slot;
#pragma unroll 1
    for (uint32_t index = own_lane(); index < bags.count; index += WARP) {
        StagedBag bag = StagedBag::at(stage, index);
        uint32_t count = bag.end() - bag.begin();
#pragma unroll 1
        for (uint32_t at = bag.begin(); may_have_zeros && at < bag.end(); at++)
            count -= stage.rows[at] == forward.space.zeros;
        counts[bag.sample()] = count;
    }
}

/* Whether a table's rows are whole, aligned vectors of 16 bytes. The engine's own always are. */
__host__ __device__ bool has_plain_rows(const eb_table &table) {
    return has_whole_vectors(table, table.dtype == EB_F32 ? 4 : 8);
}

/* The rare walks are a call. Inlined, they would have their addresses worked out ahead of the usual ones, and spilled.
 */
__device__ __noinline__ void walk_slowly(const ForwardJob &forward) {
    Stage &stage = warp_stage(forward);
    const eb_feature &feature = forward.job.features[stage.tile.feature];
    const eb_table &table = forward.job.tables[feature.table];
    size_t sample = stage.pass.first_bag - stage.tile.feature * forward.job.batch.size;
    PassDetail detail = {stage.pass.slot == EB_NO_ROW
                             ? forward.space.winners + sample * forward.job.width + feature.column
                             : in_slot<uint32_t>(forward.space.positions, stage.pass.slot),
                         has_whole_vectors(table, 4)};
    with_type(table.dtype, [&](auto type) {
        if (feature.pooling == EB_MAX)
            walk<decltype(type), MAXIMUM>(forward, stage, detail);
        else
            walk<decltype(type), ANY_SUM>(forward, stage, detail);
    });
}

__device__ __forceinline__ void pool_pass(const ForwardJob &forward, Stage &stage, const eb_feature &feature,
                                          const PassBags &bags) {
    const eb_table &table = forward.job.tables[feature.table];
    eb_dtype dtype = table.dtype;
    uint32_t dim = table.dim;
    bool is_borrowed = table.borrowed;
    StageReport staged = stage_rows<true>(forward, stage, {table, feature.padding, bags.first_position, bags.ids});
    __syncwarp();
    PassOutput output = output_of(forward, stage, feature, dim);
    if (feature.pooling == EB_MEAN) {
        count_rows(forward, stage, bags, staged.may_have_zeros);
        output.divisor = staged.may_have_zeros ? BAG_COUNT : BAG_LENGTH;
    }
    if (bags.slot != EB_NO_ROW)
        output = {in_slot<char>(forward.space.values, bags.slot), output.dim,
                  (uint16_t)(dtype == EB_F64 ? EB_F64 : EB_F32), true, NO_DIVISOR};
    if (own_lane() == 0) {
        stage.output = output;
        if (staged.has_fault)
            stage.has_fault = true;
    }
    __syncwarp();
    if (feature.pooling == EB_MAX || dtype == EB_F64 || output.dtype == EB_F64 ||
        (is_borrowed && !has_plain_rows(table)))
        walk_slowly(forward);
    else if (forward.job.batch.weights)
        with_narrow_type(dtype, [&](auto type) { walk<decltype(type), WEIGHTED>(forward, stage); });
    else if (bags.are_single_ids && bags.slot == EB_NO_ROW && output.has_aligned_quads && gridDim.y == 1 &&
             output.dim > 0)
        copy_plainly<true>(forward, stage, dtype, {output.data, bags.count, output.dim, output.dim});
    else
        with_narrow_type(dtype, [&](auto type) { walk<decltype(type), UNWEIGHTED>(forward, stage); });
    if (stage.pass.slot != EB_NO_ROW)
        join_pieces(forward, stage.tile.feature, stage.pass.first_bag, stage.pass.first_position);
}

__global__ void __launch_bounds__(FORWARD_WARPS *WARP, FORWARD_BLOCKS_PER_SM)
    pool_kernel(const __grid_constant__ ForwardJob forward) {
    const Job &job = forward.job;
    Stage &stage = warp_stage(forward);
    stage.prepare(forward);
    uint32_t warp = uniform(warp_in_grid());
    job.sibling.begin();
    OffsetCheck offsets(forward);
    Tile tile = find_tile(forward, warp);
    bool has_fault = offsets.finds_fault(forward);
    if (lane_id() == 0)
        stage.has_fault = has_fault;
    for_each_pass(forward, stage, tile,
                  [&](const eb_feature &feature, const PassBags &bags) { pool_pass(forward, stage, feature, bags); });
    leave_block(forward, own_lane() == 0 && stage.has_fault);
    job.sibling.end();
}

/* A tile of a slow feature may take several times as long as the others, and would hold the kernel up if it came last.
 * So the grid starts at a slow feature, if one ends a long stretch of quick ones. */
uint32_t feature_to_start_at(const eb_lookup &lookup) {
    uint32_t count = lookup.feature_count, best = 0, longest = 0, quick = 0;
    for (uint32_t turn = 0; turn < 2 * count && quick < count; turn++) {
        uint32_t index = turn < count ? turn : turn - count;
        const eb_feature &feature = lookup.host_features[index];
        const eb_table &table = lookup.model->host_tables[feature.table];
        bool slow = feature.pooling == EB_MAX || table.dtype == EB_F64 || !has_plain_rows(table) || table.map ||
                    (uint64_t)table.dim * count > 2ULL * lookup.width;
        if (slow && quick > longest) {
            longest = quick;
            best = index;
        }
        quick = slow ? 0 : quick + 1;
    }
    return 2 * longest >= count ? best : 0;
}

} // namespace

eb_error find_pool_blocks(eb_device &device) {
    return find_occupancy(pool_kernel, {1, FORWARD_WARPS * WARP, FORWARD_WARPS * offsetof(Stage, weights)},
                          FORWARD_BLOCKS_PER_SM, device.pool_blocks);
}

eb_error pool_bags(const eb_lookup &lookup, ForwardJob forward, void *stream) {
    bool aligned =
        std::all_of(lookup.host_features, lookup.host_features + lookup.feature_count, [&](const eb_feature &feature) {
            return is_aligned(forward.output, feature.column, lookup.model->host_tables[feature.table].dim, 4);
        });
    forward.stage_bytes = forward.job.batch.weights ? sizeof(Stage) : offsetof(Stage, weights);
    forward.stage_bytes += aligned ? 0 : sizeof(Outgoing);
    if (forward.warps > lookup.model->device.processors * FORWARD_BLOCKS_PER_SM * FORWARD_WARPS)
        forward.first_feature = feature_to_start_at(lookup);
    return launch(pool_kernel, forward.grid(lookup.model->device), stream, forward);
}

} // namespace eb
