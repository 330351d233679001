/* Looks up the ids of a keyed batch.
 *
 * Each search makes scattered accesses: to an id's bucket, and to its row's history. Popular ids make up most of a
 * batch, so a block first sorts its tile, a stretch of one feature's positions, into groups of one id
 * (kernels/keys/keys.h). For that, each position hashes its id to a slot in shared memory, and the slot keeps the least
 * position that asked for it. A position follows that one if they have the same id, and otherwise is a group alone. A
 * popular id occurs early, and so nearly always wins its slot.
 *
 * A thread then owns one group at a time, and at the end a few positions again, which take their leaders' rows. The
 * order of the lists that the blocks write depends on timing, and no result depends on that order. */
#include "kernels/cuda/keys/keys.cuh"
#include "kernels/cuda/vector.cuh"
#include "kernels/cuda/warp.cuh"
#include "kernels/keys/find.h"

#include <algorithm>

namespace eb::keys {
namespace {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr uint32_t BLOCKS_PER_SM = 4; // sm_75 holds no more, and the compiler warns of a bound that it cannot meet
#else
constexpr uint32_t BLOCKS_PER_SM = 5;
#endif
constexpr uint32_t PER_THREAD = 4, TILE = PER_THREAD * BLOCK; // positions
constexpr uint32_t LISTED = 1U << 31;                         // marks the count of a group that is among the misses

struct Stretch {
    uint32_t feature; // EB_NO_ROW for the positions before the first bag, or after the last
    uint32_t begin, size;
};

/* The batch is cut at every multiple of `tile_size` and where each feature begins, and a block gets one piece. So a
 * feature's first block is its number, plus one, plus the multiples before it. A whole warp calls this.
 *
 * Under bad offsets the pieces lie within the batch, but may overlap or leave gaps. */
__device__ Stretch find_stretch(const eb_key_job &job, uint32_t tile_size) {
    const uint32_t places = job.feature_count + 2; // the first and the last are outside the bags
    const auto start_of = [&](uint32_t place) {
        return place == 0 ? 0 : place == places ? job.batch.index_count : eb_feature_begin(&job, place - 1);
    };
    const uint32_t guess = (uint32_t)((float)blockIdx.x * places / gridDim.x);
    const uint32_t place = find_last_near(
        guess, places, [&](uint32_t probe) { return start_of(probe) / tile_size + probe <= blockIdx.x; });
    const uint32_t cut = (blockIdx.x - min(place, blockIdx.x)) * tile_size;
    const uint32_t begin = max(start_of(place), cut), end = min(start_of(place + 1), cut + tile_size);
    return {place == places - 1 ? EB_NO_ROW : place - 1, begin, end - min(begin, end)};
}

/* The whole warp reads a bucket for each lane. Four neighbours read each other's buckets together, a
 * quarter each, which takes one request to the L2 cache. A lane alone would make about three. */
__device__ __forceinline__ eb_bucket read_buckets(const eb_bucket *buckets, uint32_t wanted) {
    const uint32_t seat = lane_id() % 4;
    uint4 read[4], quarters[4];
#pragma unroll
    for (uint32_t owner = 0; owner < 4; owner++)
        read[owner] = __ldca(reinterpret_cast<const uint4 *>(buckets + __shfl_sync(ALL_LANES, wanted, owner, 4)) +
                             (seat ^ owner));
#pragma unroll
    for (uint32_t quarter = 0; quarter < 4; quarter++) {
        const uint32_t owner = seat ^ quarter;
        const uint4 even = owner & 2 ? read[2] : read[0], odd = owner & 2 ? read[3] : read[1],
                    sent = owner & 1 ? odd : even;
        const auto swap = [&](uint32_t word) { return quarter ? __shfl_xor_sync(ALL_LANES, word, quarter) : word; };
        quarters[quarter] = {swap(sent.x), swap(sent.y), swap(sent.z), swap(sent.w)};
    }
    eb_bucket bucket;
    memcpy(&bucket, quarters, sizeof bucket);
    return bucket;
}

/* The whole warp takes places in a list of the block's. Returns this lane's first. */
__device__ uint32_t claim(uint32_t &length, uint32_t count) {
    const uint32_t below = sum_of_lanes_below(count);
    return below + __shfl_sync(ALL_LANES, lane_id() == WARP - 1 ? atomicAdd(&length, below + count) : 0, WARP - 1);
}

/* Positions count from the tile's start here. */
struct TileMemory {
    int64_t ids[TILE];
    union {
        uint32_t slots[TILE];
        uint32_t rows[TILE]; // by leader, once the groups are formed
    };
    uint32_t counts[TILE]; // by leader: its followers' occurrences. For a miss, at last its number in the list
    uint16_t leaders[TILE], missed[TILE];
    uint32_t group_count, miss_count, follower_count;
    uint32_t first_note, first_miss, first_follower;
};

/* Only bad offsets can make a list longer than the batch, so what does not fit is left out. */
struct Tile {
    const eb_key_job &job;
    TileMemory &memory;
    const Stretch stretch;
    int64_t ids[PER_THREAD];
    uint32_t leader_of[PER_THREAD];

    template <class Visit>
    __device__ __forceinline__ void each_position(Visit visit) const {
#pragma unroll
        for (uint32_t k = 0; k < PER_THREAD; k++)
            if (k * BLOCK + threadIdx.x < stretch.size)
                visit(k, k * BLOCK + threadIdx.x);
    }

    __device__ static uint32_t slot_of(int64_t id) {
        return __umulhi(((uint32_t)id + (uint32_t)((uint64_t)id >> 32) * 0x85ebca6bU) * 0x9e3779b9U, TILE);
    }

    __device__ uint32_t count_of(uint32_t leader) const {
        return (memory.counts[leader] & ~LISTED) + eb_repeats(&job, stretch.begin + leader);
    }

    __device__ __forceinline__ void form_groups() {
        each_position([&](uint32_t k, uint32_t at) {
            memory.ids[at] = ids[k];
            atomicMin(&memory.slots[slot_of(ids[k])], at);
        });
        __syncthreads();
        uint32_t led = 0;
        each_position([&](uint32_t k, uint32_t at) {
            const uint32_t winner = memory.slots[slot_of(ids[k])];
            leader_of[k] = memory.ids[winner] == ids[k] ? winner : at;
            led += leader_of[k] == at;
        });
        if (job.counts && job.needs_counts)
            each_position([&](uint32_t k, uint32_t at) {
                if (leader_of[k] != at)
                    atomicAdd(&memory.counts[leader_of[k]], eb_repeats(&job, stretch.begin + at));
            });
        uint32_t group = claim(memory.group_count, led);
        each_position([&](uint32_t k, uint32_t at) {
            if (leader_of[k] == at)
                memory.leaders[group++] = (uint16_t)at;
        });
        __syncthreads();
    }

    __device__ __forceinline__ void note_row(const eb_key_reader &reader, uint32_t at, uint32_t row) {
        row = eb_is_padding_id(&reader, memory.ids[at]) ? reader.padding : row;
        memory.rows[at] = row == EB_NO_ROW ? eb_guest_for(&job, reader.unseen_zeros, stretch.begin + at) : row;
        if (row < EB_FIRST_GUEST && eb_keeps_history(&reader))
            prefetch(eb_last_used(&reader.history, row));
        if (row == EB_NO_ROW && eb_lists_misses(&reader)) {
            memory.missed[atomicAdd(&memory.miss_count, 1)] = (uint16_t)at;
            memory.counts[at] |= LISTED;
        }
    }

    /* In each round a thread reads one bucket. A search that must go on to the next bucket so holds up no other. */
    __device__ __forceinline__ void look_up_groups(const eb_key_reader &reader) {
        const uint32_t groups = memory.group_count;
        uint32_t group = threadIdx.x, at = 0, bucket = 0, passed = 0;
        while (__any_sync(ALL_LANES, group < groups)) {
            if (passed == 0 && group < groups) {
                at = memory.leaders[group];
                bucket = eb_home_bucket(&reader.index, memory.ids[at]);
            }
            const eb_bucket read = read_buckets(reader.index.buckets, group < groups ? bucket : 0);
            if (group >= groups)
                continue;
            const uint32_t found = eb_search_bucket(&read, memory.ids[at]);
            if (found == 0 && read.passed != 0 && ++passed < reader.index.bucket_count) {
                bucket = eb_next_bucket(&reader.index, bucket);
            } else {
                note_row(reader, at, found - 1);
                group += BLOCK;
                passed = 0;
            }
        }
    }

    __device__ __forceinline__ void use_rows(const eb_key_reader &reader) const {
        const uint32_t room = job.batch.index_count - min(memory.first_note, job.batch.index_count);
        for (uint32_t group = threadIdx.x; group < min(memory.group_count, room); group += BLOCK) {
            const uint32_t at = memory.leaders[group], row = memory.rows[at];
            eb_key_note note = {0, EB_NO_ROW, 0, 0};
            if (row < EB_FIRST_GUEST)
                note = eb_use_row(&reader, row, count_of(at));
            job.space.notes[memory.first_note + group] = note;
        }
    }

    __device__ __forceinline__ void list_misses(const eb_key_reader &reader) {
        uint32_t follows = 0; // a bit for each of this thread's positions that follows a miss
        each_position([&](uint32_t k, uint32_t at) {
            follows |= (uint32_t)(reader.counts && leader_of[k] != at && memory.counts[leader_of[k]] & LISTED) << k;
        });
        uint32_t follower = claim(memory.follower_count, __popc(follows));
        __syncthreads();
        if (threadIdx.x == 0)
            memory.first_miss = atomicAdd(&job.space.header->miss_count, memory.miss_count);
        if (threadIdx.x == WARP)
            memory.first_follower = atomicAdd(&job.space.header->follower_count, memory.follower_count);
        __syncthreads();
        for (uint32_t m = threadIdx.x; m < memory.miss_count; m += BLOCK) {
            const uint32_t at = memory.missed[m], number = memory.first_miss + m;
            if (number < job.batch.index_count)
                job.space.misses[number] = eb_miss_of(&reader, memory.ids[at], stretch.begin + at, count_of(at));
            memory.counts[at] = number;
        }
        __syncthreads();
        follower += memory.first_follower;
        each_position([&](uint32_t k, uint32_t at) {
            if (follows >> k & 1 && follower < job.batch.index_count)
                job.space.followers[follower++] = {stretch.begin + at, memory.counts[leader_of[k]]};
        });
    }

    __device__ __forceinline__ void translate() {
        each_position([&](uint32_t k, uint32_t at) { ids[k] = eb_raw_id(&job, stretch.begin + at); });
        const eb_key_reader reader = eb_reader_of(&job, min(stretch.feature, job.feature_count - 1));
        if (stretch.feature == EB_NO_ROW || !reader.index.buckets) {
            each_position([&](uint32_t k, uint32_t at) {
                if (stretch.feature != EB_NO_ROW)
                    eb_check_ordinary_id(&job, &reader, ids[k]);
                eb_set_index(&job, stretch.begin + at, stretch.feature == EB_NO_ROW ? 0 : ids[k]);
            });
            return;
        }
        form_groups();
        const bool takes_notes = eb_keeps_history(&reader) && threadIdx.x == 0;
        const uint32_t first_note = takes_notes ? atomicAdd(&job.space.header->note_count, memory.group_count) : 0;
        look_up_groups(reader);
        if (takes_notes)
            memory.first_note = first_note;
        __syncthreads();
        each_position(
            [&](uint32_t k, uint32_t at) { eb_set_index(&job, stretch.begin + at, memory.rows[leader_of[k]]); });
        if (eb_keeps_history(&reader))
            use_rows(reader);
        if (memory.miss_count > 0)
            list_misses(reader);
    }
};

__device__ void check_offsets(const eb_key_job &job) {
    const uint32_t bags = job.feature_count * job.batch.size;
    bool good = true;
    for (uint32_t bag = blockIdx.x * BLOCK + threadIdx.x; bag < bags; bag += gridDim.x * BLOCK)
        good &= eb_is_good_bag(&job, bag);
    if (!good)
        eb_note_bad_input(&job, EB_BAD_OFFSETS);
}

__global__ void __launch_bounds__(BLOCK, BLOCKS_PER_SM)
    find_kernel(const __grid_constant__ eb_key_job job, uint32_t tile_size) {
    __shared__ TileMemory memory;
    for (uint32_t at = threadIdx.x; at < TILE; at += BLOCK) {
        memory.slots[at] = UINT32_MAX;
        memory.counts[at] = 0;
    }
    if (threadIdx.x == 0)
        memory.group_count = memory.miss_count = memory.follower_count = 0;
    __syncthreads();
    await_previous_kernel();
    Tile tile = {job, memory, find_stretch(job, tile_size)};
    if (tile.stretch.size > 0)
        tile.translate();
    check_offsets(job);
}

} // namespace

eb_error find(const eb_lookup *rows, const eb_key_job *job, void *stream) {
    const eb_device &device = rows->model->device;
    const uint32_t items = std::max(job->batch.index_count, job->feature_count * job->batch.size);
    const uint32_t places = job->feature_count + 2; // see find_stretch
    /* The tiles shrink until the blocks fill the device a whole number of times. */
    const uint32_t blocks = round_up(divide_up(items, TILE) + places + 1, device.processors * BLOCKS_PER_SM);
    const uint32_t tile_size = std::max(round_up(divide_up(items, blocks - places), WARP), BLOCK);
    return launch(find_kernel, early_grid(device, items / tile_size + places), stream, *job, tile_size);
}

} // namespace eb::keys
