/* The pooled forward.
 *
 * The order of a sum depends on its bag alone. A bag is cut, from its start, into pieces of 256 ids and those into
 * chunks of 8. The rows of a chunk are added in order, then the chunks of a piece, and then the pieces (pool_join.cuh).
 * So the work may be shared out in any way and the result repeats, even if the bag moves to another batch.
 *
 * Bags differ in length, so the work is cut by cost and not by bags. A warp owns a tile (tile.cuh): the pieces that
 * start in one range of cost. Most bags are a single piece. The warp takes them in passes. In each, a lane reads one
 * bag's offsets, and the warp checks the ids and finds their rows (stage.cuh). Then a team of lanes owns a chunk, and a
 * lane 16 bytes of each row (pool_walk.cuh). The warps of a block share nothing but its end (verdict.cuh).
 *
 * Each pass takes the quickest walk that its table and the output allow, so one unusual table slows only its own
 * tiles. */
#include "kernels/cuda/forward/copy.cuh"
#include "kernels/cuda/forward/pool_join.cuh"
#include "kernels/cuda/forward/pool_walk.cuh"

namespace eb {
namespace {

/* A lane's bag, or the next piece of it. */
struct Piece {
    uint32_t bag, begin, end;
    uint32_t slot; // EB_NO_ROW for a whole bag
};

/* The lanes [first, first + count) hold the pieces of a pass. */
struct Taken {
    uint32_t first, count;
};

/* A whole warp reads 32 bags from the cursor on, takes as many of them as the stage holds, and moves the cursor. At
 * first the cursor's bag is only a guess, which is right if the feature's bags are of about one length. */
__device__ __forceinline__ Taken take_pieces(const ForwardJob &forward, Cursor &cursor, bool is_guess, Piece &piece) {
    uint32_t size = forward.job.batch.size, feature_end = (cursor.feature + 1) * size;
    uint32_t bag = min(cursor.bag + own_lane(), feature_end);
    uint32_t start = forward.offset(bag), end = forward.offset(min(bag + 1, feature_end));
    uint32_t cost = start + bag * forward.tiling.bag_cost;
    if (is_guess) {
        uint32_t held = __popc(__ballot_sync(ALL_LANES, cost <= cursor.from));
        if (held == 0 || held == WARP) {
            cursor.bag = find_last(feature_end - size, feature_end,
                                   [&](uint32_t probe) { return forward.cost_before(probe) <= cursor.from; });
            return {};
        }
    }
    if (__any_sync(ALL_LANES, end < start)) {
        cursor.from = cursor.to;
        return {};
    }
    uint32_t passed = round_up(cursor.from - min(cursor.from, cost), PIECE);
    bool is_long = end - start > PIECE;
    piece = {bag, start + passed, min(end, start + passed + PIECE),
             is_long ? slot_of_piece(start, passed / PIECE) : EB_NO_ROW};
    bool is_due = bag < feature_end && (passed == 0 || passed < end - start) && cost + passed < cursor.to;
    uint32_t due = __ballot_sync(ALL_LANES, is_due), longs = __ballot_sync(ALL_LANES, is_due && is_long);
    uint32_t first = __ffs(due) - 1, begin = __shfl_sync(ALL_LANES, piece.begin, first);
    uint32_t fitting = __ballot_sync(ALL_LANES, is_due && end - begin <= STAGED_IDS) & ((longs & -longs) - 1);
    uint32_t count = fitting ? __popc(fitting) : due != 0, last = count ? first + count - 1 : WARP - 1;
    bool sees_the_end = __any_sync(ALL_LANES, cost >= cursor.to || bag == feature_end);
    if (sees_the_end && longs == 0 && fitting == due) {
        cursor.from = cursor.to;
    } else {
        cursor.bag += last + (fitting != 0 || due == 0);
        cursor.from = count ? __shfl_sync(ALL_LANES, cost + passed, last) + 1 : cursor.from;
    }
    return {first, count};
}

/* The ids from `begin` to `end` of the stage that are neither padding nor bad. */
__device__ __forceinline__ uint32_t count_rows(const ForwardJob &forward, const Stage &stage, uint32_t begin,
                                               uint32_t end) {
    uint32_t count = 0;
#pragma unroll 1
    for (; begin < end; begin++)
        count += stage.rows[begin] != forward.space.zeros;
    return count;
}

__host__ __device__ bool walks_slowly(const eb_table &table, const eb_feature &feature) {
    return feature.pooling == EB_MAX || table.dtype == EB_F64 ||
           (table.borrowed && !has_whole_vectors(table, table.dtype == EB_F32 ? 4 : 8));
}

/* The rare walks are a call. Inlined, they would have their addresses worked out ahead of the usual ones, and spilled.
 */
__device__ __noinline__ void walk_slowly(const ForwardJob &forward) {
    Stage &stage = warp_stage(forward);
    const eb_feature &feature = forward.job.features[stage.cursor.feature];
    const eb_table &table = forward.job.tables[feature.table];
    size_t sample = stage.pass.first_bag - stage.cursor.feature * forward.job.batch.size;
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

__device__ __forceinline__ void pool_pieces(const ForwardJob &forward, Stage &stage, const Cursor &cursor,
                                            const eb_feature &feature, const Piece &piece, Taken taken) {
    const Job &job = forward.job;
    const eb_table &table = job.tables[feature.table];
    uint32_t first_position = __shfl_sync(ALL_LANES, piece.begin, taken.first);
    uint32_t ids = __shfl_sync(ALL_LANES, piece.end, taken.first + taken.count - 1) - first_position;
    uint32_t first_bag = __shfl_sync(ALL_LANES, piece.bag, taken.first);
    uint32_t slot = __shfl_sync(ALL_LANES, piece.slot, taken.first);
    StageReport staged = stage_rows<true>(forward, stage, {table, feature.padding, first_position, ids});
    __syncwarp();

    uint32_t lane = own_lane(), below = (1U << lane) - 1, index = lane - taken.first, length = piece.end - piece.begin;
    bool is_taken = index < taken.count, is_whole = slot == EB_NO_ROW;
    uint32_t begin = piece.begin - first_position, divisor = 0;
    if (feature.pooling == EB_MEAN && is_taken) {
        uint32_t count = staged.may_have_zeros ? count_rows(forward, stage, begin, begin + length) : length;
        (is_whole ? forward.space.bag_counts[first_bag + index] : forward.space.piece_counts[slot]) = count;
        divisor = is_whole ? count : 0;
    }
    uint32_t longs = __ballot_sync(ALL_LANES, is_taken && length > CHUNK && length * taken.count > 2 * ids);
    uint32_t rank = longs >> lane & 1 ? __popc(longs & below) : index + __popc(longs & ~below);
    if (is_taken)
        stage.bags[rank] = StagedBag::of(begin, begin + length, divisor, index).word;

    eb_dtype dtype = table.dtype;
    Pass pass = {forward.output_at(first_bag - cursor.feature * job.batch.size, feature.column),
                 table.dim,
                 forward.output.dtype,
                 forward.has_aligned_rows && (feature.column | table.dim) % 4 == 0,
                 taken.count,
                 (uint32_t)__popc(longs),
                 slot,
                 first_bag,
                 first_position};
    if (!is_whole) {
        pass.to = in_slot<char>(forward.space.values, slot);
        pass.to_dtype = dtype == EB_F64 ? EB_F64 : EB_F32;
        pass.has_aligned_quads = true;
    }
    if (lane == 0) {
        stage.pass = pass;
        if (staged.has_fault)
            stage.has_fault = true;
    }
    __syncwarp();
    if (walks_slowly(table, feature) || pass.to_dtype == EB_F64)
        walk_slowly(forward);
    else if (job.batch.weights)
        with_narrow_type(dtype, [&](auto type) { walk<decltype(type), WEIGHTED>(forward, stage); });
    else if (__all_sync(ALL_LANES, !is_taken || length == 1) && is_whole && pass.has_aligned_quads && gridDim.y == 1 &&
             pass.dim > 0)
        copy_plainly<true>(forward, stage, dtype, {pass.to, pass.bags, pass.dim, pass.dim});
    else
        with_narrow_type(dtype, [&](auto type) { walk<decltype(type), UNWEIGHTED>(forward, stage); });
    if (stage.pass.slot != EB_NO_ROW)
        join_pieces(forward, stage.cursor.feature, stage.pass.first_bag, stage.pass.first_position);
}

__global__ void __launch_bounds__(FORWARD_WARPS *WARP, FORWARD_BLOCKS_PER_SM)
    pool_kernel(const __grid_constant__ ForwardJob forward) {
    const Job &job = forward.job;
    Stage &stage = warp_stage(forward);
    if (lane_id() < CHUNK) {
        stage.rows[Stage::NOTHING + lane_id()] = forward.space.zeros;
        if (job.batch.weights)
            stage.weights[Stage::NOTHING + lane_id()] = 0;
    }
    uint32_t warp = uniform(warp_in_grid());
    begin_block();
    job.sibling.begin();
    OffsetCheck offsets(forward);
    Tile tile = find_tile(forward, warp);
    bool has_fault = offsets.finds_fault(forward);
    if (lane_id() == 0)
        stage.has_fault = has_fault;
    uint32_t guess = min((uint32_t)(tile.place * (float)job.batch.size), job.batch.size);
    Cursor cursor = {tile.feature, tile.feature * job.batch.size + guess - min(guess, 1U), tile.from, tile.to};
#pragma unroll 1
    for (bool is_guess = true; cursor.from < cursor.to; is_guess = false) {
        eb_feature feature = job.features[cursor.feature];
        Piece piece;
        Taken taken = take_pieces(forward, cursor, is_guess, piece);
        if (taken.count == 0)
            continue;
        if (own_lane() == 0)
            stage.cursor = cursor; // the walks need every register
        pool_pieces(forward, stage, cursor, feature, piece, taken);
        __syncwarp();
        cursor = stage.cursor;
    }
    leave_block(forward, own_lane() == 0 && stage.has_fault);
    job.sibling.end();
}

/* A tile of a slow feature may take several times as long as the others, and would hold the kernel up if it came last.
 * So the grid starts at a slow feature, the one that ends the longest stretch of quick ones. */
uint32_t feature_to_start_at(const eb_lookup &lookup) {
    uint32_t count = lookup.feature_count, best = 0, longest = 0, quick = 0;
    for (uint32_t turn = 0; turn < 2 * count && quick < count; turn++) {
        uint32_t index = turn < count ? turn : turn - count;
        const eb_feature &feature = lookup.host_features[index];
        const eb_table &table = lookup.model->host_tables[feature.table];
        bool slow = walks_slowly(table, feature) || table.map || (uint64_t)table.dim * count > 2ULL * lookup.width;
        if (slow && quick > longest) {
            longest = quick;
            best = index;
        }
        quick = slow ? 0 : quick + 1;
    }
    return best;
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
