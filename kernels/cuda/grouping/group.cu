/* Grouping by row: a stable radix sort of each table's occurrences, on just the bits that its rows need.
 *
 * A batch already keeps each feature's ids together, so each table's occurrences, its segment, are sorted on their own,
 * up to 11 bits a pass: two passes for four million rows. A block owns one job at a time, and a thread 16 occurrences
 * of a tile (sort_tile.cuh). A lone segment, which fits one tile, is one job, and stays in shared memory between its
 * passes. A larger one is cut into chunks, and each pass has two stages with a job for each chunk. The first stage
 * counts the chunk's digits. The second moves its items, to places that follow from the counts of all the chunks.
 *
 * One kernel does it all, so that the host never needs a count from the device. Its blocks draw numbered jobs: the lone
 * segments, every chunk's first stage, every chunk's second stage, and so on. A job waits only for jobs of lower
 * numbers, which running blocks hold, so it cannot deadlock. A stable sort has one result, whoever does which job. */
#include "kernels/cuda/grouping/sort_input.cuh"
#include "kernels/cuda/grouping/tiles_of_sums.cuh"
#include "kernels/cuda/operations.cuh"

#include <cstddef>
#include <cuda/atomic>

namespace eb {
namespace {

struct SortJob {
    enum Kind { LONE, COUNT, MOVE, NONE };

    Kind kind;
    SortSegment segment;
    uint32_t index;          // of the segment
    uint32_t stage, chunk;   // 0 for a lone segment
    uint32_t skipped, count; // the segment's items before the job's own, and its own

    __device__ Digit digit(uint32_t pass) const {
        return {pass * segment.digit_bits, segment.digit_bits};
    }
    __device__ BinQuad *chunk_counts(const GroupSpace &space) const {
        return reinterpret_cast<BinQuad *>(space.chunk_counts) + (size_t)segment.first_chunk * (SORT_BINS / 4);
    }
    /* The buffers alternate so that the last pass writes buffer 0. */
    __device__ Sorted *written_by(const GroupSpace &space, uint32_t pass) const {
        return space.sorted[(segment.passes - 1 - pass) % 2] + segment.start;
    }
};

using SharedCount = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

/* The whole block. It reads without acquiring until the end, as each acquiring read would empty the L1 cache. */
__device__ __forceinline__ void await_count(uint32_t &count, uint32_t least) {
    if (threadIdx.x == SORT_THREADS - 1) {
        while (SharedCount(count).load(cuda::memory_order_relaxed) < least)
            ;
        SharedCount(count).load(cuda::memory_order_acquire);
    }
    __syncwarp(); // or the compiler no longer sees that what follows is the same for every lane
    __syncthreads();
}

/* ---- Drawing jobs ---- */

/* What a block needs to turn a job's number into the job. */
struct SortPlan {
    static constexpr uint32_t FEW_SEGMENTS = 128;

    SortTotals totals;
    SortSegment few_segments[FEW_SEGMENTS]; // a copy, which saves each job three loads one after another

    /* The whole block. */
    __device__ void read(const GroupJob &group) {
        await_count(group.space.progress->is_planned, 1);
        if (threadIdx.x == SORT_THREADS - 1)
            totals = group.space.progress->totals;
        if (threadIdx.x < min(group.job.segment_count, FEW_SEGMENTS))
            few_segments[threadIdx.x] = group.space.sort_segments[threadIdx.x];
        __syncthreads();
    }

    __device__ const SortSegment *segments(const GroupJob &group) const {
        return group.job.segment_count <= FEW_SEGMENTS ? few_segments : group.space.sort_segments;
    }
};

__device__ uint32_t draw_number(const GroupSpace &space) {
    return lane_id() == 0 ? atomicInc(&space.progress->next_job, INT32_MAX) : 0;
}

/* A whole warp. Returns false if the job's segment needs fewer passes than that. */
__device__ __forceinline__ bool find_job(const GroupJob &group, const SortPlan &plan, uint32_t number, SortJob &job) {
    bool is_lone = number < plan.totals.lone_segments;
    uint32_t stage = is_lone ? 0 : (number - plan.totals.lone_segments) / plan.totals.chunks;
    uint32_t sought = is_lone ? number : number - plan.totals.lone_segments - stage * plan.totals.chunks;
    const SortSegment *segments = plan.segments(group);
    uint32_t index = find_last(0, group.job.segment_count, [&](uint32_t probe) {
        return (is_lone ? segments[probe].first_lone : segments[probe].first_chunk) <= sought;
    });
    SortSegment segment = segments[index];
    uint32_t chunk = is_lone ? 0 : sought - segment.first_chunk;
    uint32_t per_chunk = round_up(divide_up(segment.count, max(segment.chunks, 1U)), SORT_WARP_ITEMS);
    uint32_t skipped = min(chunk * per_chunk, segment.count);
    SortJob::Kind kind = is_lone ? SortJob::LONE : stage % 2 ? SortJob::MOVE : SortJob::COUNT;
    if (lane_id() == 0)
        job = {kind, segment, index, stage, chunk, skipped, min(per_chunk, segment.count - skipped)};
    return uniform(stage / 2 < segment.passes);
}

/* A whole warp takes the first job that has work in it, beginning with the number that it has `drawn`. The last block
 * to find none clears the counters for the next sort. */
__device__ __forceinline__ void take_job(const GroupJob &group, const SortPlan &plan, uint32_t drawn, SortJob &job) {
    uint32_t jobs = plan.totals.lone_segments + 2 * group.most_passes * plan.totals.chunks, number = uniform(drawn);
#pragma unroll 1
    for (; uniform(number < jobs); number = uniform(draw_number(group.space)))
        if (find_job(group, plan, number, job))
            return;
    if (lane_id() == 0)
        job.kind = SortJob::NONE;
    if (lane_id() == 0 && atomicAdd(&group.space.progress->done_blocks, 1U) == gridDim.x - 1)
        *group.space.progress = {};
}

/* ---- Waiting for other jobs ---- */

/* A segment's stages end in order, so one count of its finished jobs tells how far it has come. The whole block. */
__device__ __forceinline__ void await_stages(const GroupSpace &space, const SortJob &job, uint32_t stages) {
    await_count(space.finished_jobs[job.index], stages * job.segment.chunks);
}

/* The warps after the first hand a job's result on, while that one draws the next job. */
constexpr uint32_t WRITERS = SORT_THREADS - WARP;

/* The writers, once they have written. The segment's last job takes the count back to zero. */
__device__ __forceinline__ void announce_finished(const GroupSpace &space, const SortJob &job) {
    meet_at(1, WRITERS);
    if (threadIdx.x != SORT_THREADS - 1)
        return;
    if (job.stage + 1 < 2 * job.segment.passes)
        cuda::atomic_thread_fence(cuda::memory_order_release, cuda::thread_scope_device);
    atomicInc(space.finished_jobs + job.index, 2 * job.segment.passes * job.segment.chunks - 1);
}

/* ---- The steps of a job ---- */

template <class Load>
__device__ __forceinline__ void read_items(SortTile &tile, const Sorted *from, Load load) {
    uint32_t own = tile.items_before(tile.count);
    const uint2 *first = reinterpret_cast<const uint2 *>(from) + tile.item(0);
    each_item([&](uint32_t i) {
        uint2 item = own >> i & 1 ? load(first + i * WARP) : uint2{EB_NO_ROW, 0};
        tile.rows[i] = item.x;
        tile.sources[i] = item.y;
    });
}

/* The whole block: finds where each bin's first item of this chunk goes. The threads share out the chunks' counts. */
__device__ __forceinline__ void place_bins(const GroupSpace &space, SortMemory &memory, const SortJob &job) {
    constexpr uint32_t IN_FLIGHT = 6;
    Bins &earlier = memory.next, &totals = memory.shifts;
    earlier.own() = totals.own() = {};
    await_stages(space, job, job.stage);
    uint32_t quads = job.digit(0).bin_quads(), quad = threadIdx.x & (quads - 1), shift = __ffs(quads) - 1;
    uint32_t chunks = job.segment.chunks, apart = SORT_THREADS >> shift, own_chunk = job.chunk;
    const uint4 *counts = reinterpret_cast<const uint4 *>(job.chunk_counts(space)) + quad;
    BinQuad before = {}, all = {};
#pragma unroll 1
    for (uint32_t first = threadIdx.x >> shift; first < chunks; first += IN_FLIGHT * apart) {
        uint4 loaded[IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            loaded[i] = first + i * apart < chunks ? __ldcg(counts + ((first + i * apart) << shift)) : uint4{};
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            BinQuad of_chunk = {{loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w}};
            add_to(all, of_chunk);
            if (first + i * apart < own_chunk)
                add_to(before, of_chunk);
        }
    }
    if (threadIdx.x >> shift < chunks) {
#pragma unroll
        for (uint32_t i = 0; i < 4; i++) {
            atomicAdd(&earlier[4 * quad + i], before.at[i]);
            atomicAdd(&totals[4 * quad + i], all.at[i]);
        }
    }
    __syncthreads();
    add_to(memory.next.own(), starts_of(memory, totals.own()));
}

/* The whole block: works out this tile's shifts, and where the next tile's items go. */
__device__ __forceinline__ void advance_bins(SortMemory &memory, uint32_t count) {
    BinQuad starts = memory.in_tile.own(), next = memory.next.own(), shifts;
    uint32_t end = threadIdx.x + 1 < SORT_THREADS ? memory.in_tile[4 * threadIdx.x + 4] : count;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        shifts.at[i] = next.at[i] - starts.at[i];
        next.at[i] = shifts.at[i] + (i < 3 ? starts.at[(i + 1) % 4] : end);
    }
    memory.next.own() = next;
    memory.shifts.own() = shifts;
    __syncthreads();
}

/* The writers. Ids that change between the two stages would spoil the places, so those are kept within the segment. */
__device__ __forceinline__ void write_items(SortMemory &memory, Sorted *to, uint32_t last, uint32_t count,
                                            Digit digit) {
    constexpr uint32_t IN_FLIGHT = 6;
#pragma unroll 1
    for (uint32_t first = threadIdx.x - WARP; first < count; first += IN_FLIGHT * WRITERS) {
        Sorted items[IN_FLIGHT];
        uint32_t places[IN_FLIGHT];
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            items[i] = memory.items[min(first + i * WRITERS, count - 1)];
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            places[i] = min(first + i * WRITERS + memory.shifts[digit.of(items[i].row)], last);
#pragma unroll
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (first + i * WRITERS < count)
                to[places[i]] = items[i];
    }
}

/* Leaves the tile in shared memory, with the shifts that take it to its segment. Returns the last pass. */
__device__ __forceinline__ uint32_t sort_tile(const GroupSpace &space, SortMemory &memory, const SortJob &job,
                                              SortTile &tile, uint32_t pass, bool is_first) {
#pragma unroll 1
    for (;; pass++) {
        order_tile(memory, tile, job.digit(pass));
        if (uniform(job.kind != SortJob::LONE || pass + 1 == job.segment.passes))
            break;
        memory.in_tile.own() = {};
        read_items(tile, memory.items, [](const uint2 *item) { return *item; });
        __syncthreads();
    }
    if (uniform(job.kind == SortJob::LONE)) {
        memory.shifts.own() = {};
    } else {
        if (is_first)
            place_bins(space, memory, job);
        advance_bins(memory, tile.count);
    }
    memory.in_tile.own() = {};
    __syncthreads();
    return pass;
}

/* The whole block. The first warp takes no part in the last step, so it returns early. */
__device__ __forceinline__ void run_job(const GroupJob &group, SortMemory &memory, const SortJob &job) {
    const GroupSpace &space = group.space;
    uint32_t pass = uniform(job.stage / 2), count = uniform(job.count), tile_items = group.sorting.tile_items;
    bool counts = uniform(job.kind == SortJob::COUNT);
    uint32_t bag_length = 0;
    if (pass > 0) {
        await_stages(space, job, 2 * pass);
    } else if (!counts && group.job.pooled && count > 0) {
        TileInput chunk = {group, job.segment, job.skipped};
        chunk.prefetch_ids(min(count, tile_items));
        bag_length = chunk.even_bag_length(count);
    }
    /* Even a chunk with no items must wait for the counts, or the stages would not end in order. */
#pragma unroll 1
    for (uint32_t done = 0; done == 0 || done < count; done += tile_items) {
        SortTile tile = {min(count - done, tile_items)};
        TileInput input = {group, job.segment, job.skipped + done};
        if (tile.has_warp() && pass == 0) {
            input.read_rows(tile);
        } else if (tile.has_warp()) {
            read_items(tile, job.written_by(space, pass - 1) + input.skipped,
                       [](const uint2 *item) { return __ldcg(item); });
        }
        if (counts) {
            Digit digit = job.digit(pass);
            if (tile.has_warp())
                each_item([&](uint32_t i) { atomicAdd(&memory.in_tile[digit.of(tile.rows[i])], 1U); });
            continue;
        }
        if (pass == 0)
            input.read_sources(memory, tile, bag_length);
        uint32_t last_pass = sort_tile(space, memory, job, tile, pass, done == 0);
        write_items(memory, job.written_by(space, last_pass), job.segment.count - 1, tile.count, job.digit(last_pass));
    }
    if (counts) {
        __syncthreads();
        uint32_t quads = job.digit(pass).bin_quads();
        for (uint32_t quad = threadIdx.x - WARP; quad < quads; quad += WRITERS) {
            job.chunk_counts(space)[job.chunk * quads + quad] = memory.in_tile.quads[quad];
            memory.in_tile.quads[quad] = {};
        }
    }
}

/* The first block. */
__device__ __forceinline__ void make_plans(const GroupJob &group) {
    SortTotals totals = plan_sort(group);
    if (threadIdx.x == SORT_THREADS - 1) {
        group.space.progress->totals = totals;
        SharedCount(group.space.progress->is_planned).store(1, cuda::memory_order_release);
    }
    __syncwarp();
    plan_sums(group, totals.ids);
}

__global__ void __launch_bounds__(SORT_THREADS, SORT_BLOCKS_PER_SM)
    sort_kernel(const __grid_constant__ GroupJob group) {
    extern __shared__ uint4 sort_memory[];
    __shared__ SortPlan plan;
    __shared__ SortJob jobs[2]; // this one and the next
    SortMemory &memory = *reinterpret_cast<SortMemory *>(sort_memory);
    memory.in_tile.own() = {};
    await_previous_kernel();
    if (blockIdx.x == 0)
        make_plans(group);
    bool draws = uniform(threadIdx.x / WARP) == 0;
    uint32_t drawn = draws ? draw_number(group.space) : 0;
    plan.read(group);
#pragma unroll 1
    for (uint32_t turn = 0;; turn ^= 1) {
        if (draws)
            take_job(group, plan, drawn, jobs[turn]);
        __syncthreads();
        uint32_t kind = uniform(jobs[turn].kind);
        if (kind == SortJob::NONE)
            return;
        run_job(group, memory, jobs[turn]);
        if (draws)
            drawn = draw_number(group.space);
        else if (kind != SortJob::LONE)
            announce_finished(group.space, jobs[turn]);
        __syncwarp();
    }
}

Grid sort_grid(const eb_device &device, uint32_t blocks) {
    size_t shared_bytes = offsetof(SortMemory, items) + sort_tile_items(device) * sizeof(Sorted);
    return early_grid(device, blocks, SORT_THREADS, shared_bytes);
}

} // namespace

eb_error find_sort_blocks(eb_device &device) {
    return find_occupancy(sort_kernel, sort_grid(device, 1), SORT_BLOCKS_PER_SM, device.sort_blocks);
}

eb_error group(const eb_lookup *lookup, const eb_batch *batch, bool beside_forward, void *stream) {
    const eb_model &model = *lookup->model;
    uint32_t ids = batch->index_count, segments = lookup->segment_count, bits = 0;
    uint32_t most_blocks = sort_blocks(model.device, beside_forward);
    for (uint32_t i = 0; i < segments; i++) {
        const eb_segment &segment = lookup->host_segments[i];
        bits = std::max(bits, bits_to_sort(model.host_tables[segment.table], segment, model.skip_bad_indices));
    }
    GroupJob job = {Job(*lookup, *batch), workspace_of(*lookup).group, SortTiling(model.device, ids, most_blocks),
                    SumTiling(*lookup), divide_up(bits, SORT_DIGIT_BITS)};
    /* A chunk's two stages can run at the same time. Idle blocks would hold the forward up, so there are few if most
     * segments are likely to be lone. */
    bool likely_lone = ids / segments <= job.sorting.tile_items;
    uint32_t useful =
        likely_lone ? segments + ids / job.sorting.tile_items : 2 * (segments + ids / job.sorting.chunk_items);
    Grid grid = sort_grid(model.device, std::min(1 + useful, most_blocks));
    grid.urgent = beside_forward; // the forward would fill the device
    return launch(sort_kernel, grid, stream, job);
}

} // namespace eb
