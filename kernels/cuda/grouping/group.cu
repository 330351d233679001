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
#include "kernels/cuda/grouping/sort_jobs.cuh"
#include "kernels/cuda/grouping/tiles_of_sums.cuh"
#include "kernels/cuda/operations.cuh"

#include <cstddef>

namespace eb {
namespace {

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
    Bins &earlier = memory.next, &totals = memory.shifts();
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
    BinQuad next = memory.next.own(), shifts;
    uint32_t first = 4 * threadIdx.x, end = first + 4 < SORT_BINS ? memory.start_of(first + 4) : count;
#pragma unroll
    for (int i = 3; i >= 0; i--) {
        uint32_t start = memory.start_of(first + i);
        shifts.at[i] = next.at[i] - start;
        next.at[i] = shifts.at[i] + end;
        end = start;
    }
    memory.next.own() = next;
    memory.shifts().own() = shifts;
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
            places[i] = min(first + i * WRITERS + memory.shifts()[digit.of(items[i].row)], last);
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
        read_items(tile, memory.items, [](const uint2 *item) { return *item; });
    }
    if (uniform(job.kind == SortJob::LONE)) {
        memory.shifts().own() = {};
    } else {
        if (is_first)
            place_bins(space, memory, job);
        advance_bins(memory, tile.count);
    }
    __syncthreads();
    return pass;
}

/* The whole block. The first warp takes no part in the last step, so it returns early. */
__device__ __forceinline__ void run_job(const GroupJob &group, SortMemory &memory, const SortJob &job) {
    const GroupSpace &space = group.space;
    uint32_t pass = uniform(job.stage / 2), count = uniform(job.count), tile_items = group.sorting.tile_items;
    bool counts = uniform(job.kind == SortJob::COUNT);
    Bins &totals = memory.tables[0];
    totals.own() = {};
    await_stages(space, job, 2 * pass);
    /* Even a chunk with no items must wait for the counts, or the stages would not end in order. */
#pragma unroll 1
    for (uint32_t done = 0; done == 0 || done < count; done += tile_items) {
        SortTile tile = {min(count - done, tile_items)};
        TileInput input = {group, job.segment, job.skipped + done, job.bags};
        TileInput::EvenBags even;
        if (pass == 0) {
            if (!counts)
                input.load_even_bags(even, tile.count);
            if (tile.has_warp())
                input.read_rows(tile);
            if (!counts)
                input.read_sources(memory, tile, even);
        } else {
            if (tile.has_warp())
                read_items(tile, job.written_by(space, pass - 1) + input.skipped,
                           [](const uint2 *item) { return __ldcg(item); });
            if (!counts)
                __syncthreads(); // the last tile has been written
        }
        if (counts) {
            Digit digit = job.digit(pass);
            if (tile.has_warp())
                each_item([&](uint32_t i) { atomicAdd(&totals[digit.of(tile.rows[i])], 1U); });
            continue;
        }
        uint32_t last_pass = sort_tile(space, memory, job, tile, pass, done == 0);
        write_items(memory, job.written_by(space, last_pass), job.segment.count - 1, tile.count, job.digit(last_pass));
    }
    if (counts) {
        __syncthreads();
        uint32_t quads = job.digit(pass).bin_quads();
        for (uint32_t quad = threadIdx.x - WARP; quad < quads; quad += WRITERS)
            job.chunk_counts(space)[job.chunk * quads + quad] = totals.quads[quad];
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

/* A block takes half of a multiprocessor's registers, and leaves the rest to a forward. A second block of the sort
 * would gain little, as the two would wait for the same things. */
__global__ void __launch_bounds__(SORT_THREADS, 2) sort_kernel(const __grid_constant__ GroupJob group) {
    extern __shared__ uint4 sort_memory[];
    __shared__ SortPlan plan;
    __shared__ SortJob jobs[2]; // this one and the next
    SortMemory &memory = *reinterpret_cast<SortMemory *>(sort_memory);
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

size_t shared_bytes(const eb_device &device) {
    return offsetof(SortMemory, items) + sort_tile_items(device) * sizeof(Sorted);
}

} // namespace

/* A multiprocessor divides its memory between shared memory and L1 when the sort arrives, and a forward beside it must
 * live with that. Left alone, the driver would make room for a second block of the sort. */
eb_error set_up_sort(eb_device &device) {
    constexpr size_t FOR_OTHER_USES = 64 * 1024;
    int percent = (int)std::min<size_t>(100 * (shared_bytes(device) + FOR_OTHER_USES) / device.shared_bytes, 100);
    return as_error(cudaFuncSetAttribute(sort_kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent));
}

eb_error group(const eb_lookup *lookup, const eb_batch *batch, bool beside_forward, void *stream) {
    const eb_model &model = *lookup->model;
    uint32_t ids = batch->index_count, segments = lookup->segment_count, bits = 0;
    uint32_t most_blocks = sort_blocks(model.device, ids, beside_forward);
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
    Grid grid = early_grid(model.device, std::min(1 + useful, most_blocks), SORT_THREADS, shared_bytes(model.device));
    grid.urgent = beside_forward; // the forward would fill the device
    return launch(sort_kernel, grid, stream, job);
}

} // namespace eb
