/* Stages a tile of sorted occurrences in shared memory for sum_tile.cuh: each occurrence's source in the incoming
 * gradient, and a list of the tile's runs. */
#pragma once

#include "kernels/cuda/backward/sum_job.cuh"

namespace eb {

/* `G` says how a kernel reads the incoming gradient. It is the type of a gradient whose quads are aligned, or Unaligned
 * for f32, f16 or bf16 that is read one element at a time. Both are plain: they take it as it is, but for the clamp,
 * and find their place in it with 32 bits. Or it is void, for any gradient and under max pooling. */
struct Unaligned {};

template <class G>
constexpr uint32_t UNIT_COLUMNS = std::is_same_v<G, Unaligned> ? 1 : 4;

struct alignas(8) PlainSource {
    uint32_t unit; // of UNIT_COLUMNS elements
    float factor;
};

/* A run's place in the tile, in one word. */
struct Span {
    static constexpr uint32_t FOLLOWS = 1, PRECEDES = 2; // its row is also in the stretch before, or after
    static constexpr uint32_t ABSENT = 4;
    uint32_t word;

    static __device__ Span of(uint32_t first, uint32_t count, uint32_t joins) {
        return {first << 16 | count << 8 | joins};
    }
    __device__ uint32_t first() const {
        return word >> 16;
    }
    __device__ uint32_t count() const {
        return word >> 8 & 0xffU;
    }
    __device__ uint32_t joins() const {
        return word & 0xffU;
    }
};

constexpr uint32_t ROUNDS = SUM_MAX_TILE / BLOCK; // of staging
constexpr uint32_t SHORT_RUN = SUM_ROWS_IN_FLIGHT - 1;

/* What a block must know before it can stage a tile. It takes a chain of loads to find out. */
template <class Ending>
struct alignas(16) TileHeading {
    SumTile tile;
    typename Ending::template Rows<float> rows;
    int64_t step;
    uint32_t first_column;   // in the gradient, if usual
    uint32_t first_position; // of the feature, if its sources are packed
    uint32_t lanes;
    bool usual;    // unpooled, or one feature under sum or mean with f32 weights or none
    bool averages; // if usual
    bool frozen, by_frequency;

    /* One thread, once `tile` is set. */
    __device__ void open(const SumJob &sum, const Ending &ending) {
        const Job &job = sum.job;
        const eb_table &table = job.tables[tile.table];
        uint32_t index = tile.only_feature;
        eb_feature feature = job.features[index == EB_NO_ROW ? 0 : index];
        int64_t this_step = table.steps + 1;
        bool is_frozen = table.frozen, scales = table.scale_grad_by_freq;
        rows = ending.template open<float>(sum, tile.segment, tile.table, this_step);
        step = this_step;
        frozen = is_frozen;
        by_frequency = scales;
        first_column = job.pooled ? sum.incoming.columns.start(feature.column, index) : 0;
        first_position = tile.packed_source(job).fits() ? job.offset(index * job.batch.size) : 0;
        lanes = team_lanes(tile.dim);
        averages = feature.pooling == EB_MEAN;
        bool usual_bags =
            index != EB_NO_ROW && (!tile.by_position || (job.batch.weights && job.batch.weight_dtype == EB_F32));
        usual = !scales && (!job.pooled || usual_bags);
    }
};

/* Zero before a tile is staged. */
struct alignas(16) RunMarks {
    uint16_t tail_runs[BLOCK];           // per stretch: 1 + where its tail is listed, or 0
    uint32_t going_on[BLOCK / WARP + 1]; // a bit per stretch: its head is all of it, and the row goes on
    uint32_t long_runs, short_runs, drawn_turns;
    uint32_t follows_tile, any_going_on;
};

template <class Ending, class G>
struct TileMemory {
    std::conditional_t<std::is_void_v<G>, Source<float>, PlainSource> sources[SUM_MAX_TILE];
    /* A ring: the long runs lie before place 0 and the short ones from there on, so that a warp gets like ones. */
    Destination destinations[SUM_MAX_TILE];
    Span spans[SUM_MAX_TILE];
    Quad<float> heads[2][BLOCK], tails[2][BLOCK]; // each stretch's first and last run, if their rows go beyond it
    RunMarks marks;
    TileHeading<Ending> now, next;
};

/* A whole warp lists the runs that start among its 32 entries. A stretch divides 32, so they end there too. */
template <class Memory>
__device__ __forceinline__ void list_runs(Memory &memory, const Entry &entry, uint32_t item, uint32_t stretch_shift) {
    RunMarks &marks = memory.marks;
    uint32_t in_stretch = item & ((1U << stretch_shift) - 1);
    bool real = entry.row != EB_NO_ROW, starts = real && (in_stretch == 0 || !entry.follows_same);
    uint32_t stops = __ballot_sync(ALL_LANES, !entry.precedes_same || in_stretch + 1 == 1U << stretch_shift);
    uint32_t count = __ffs(stops >> lane_id());
    bool precedes = __ballot_sync(ALL_LANES, entry.precedes_same) >> (lane_id() + count - 1) & 1;
    uint32_t longs = __ballot_sync(ALL_LANES, starts && count > SHORT_RUN);
    uint32_t shorts = __ballot_sync(ALL_LANES, starts) & ~longs, base = 0;
    if (lane_id() < 2)
        base = atomicAdd(lane_id() ? &marks.short_runs : &marks.long_runs, __popc(lane_id() ? shorts : longs));
    bool is_short = count <= SHORT_RUN;
    uint32_t at = __shfl_sync(ALL_LANES, base, is_short) + __popc((is_short ? shorts : longs) & lanes_below());
    if (!starts)
        return;
    at = is_short ? at : SUM_MAX_TILE - 1 - at;
    memory.spans[at] =
        Span::of(item, count, (entry.follows_same ? Span::FOLLOWS : 0) | (precedes ? Span::PRECEDES : 0));
    if (item == 0)
        marks.follows_tile = entry.follows_same;
    if (entry.follows_same) {
        memory.destinations[at] = {entry.row, 0}; // only for prefetch_row
        if (uint32_t stretch = item >> stretch_shift; precedes) {
            atomicOr(&marks.going_on[stretch / WARP], 1U << stretch % WARP);
            marks.any_going_on = true;
        }
        return;
    }
    memory.destinations[at] = memory.now.rows.claim(entry.row, memory.now.tile.first + item);
    if (precedes)
        marks.tail_runs[item >> stretch_shift] = (uint16_t)(at + 1);
}

template <class Ending, class G>
__device__ __forceinline__ void stage_source(TileMemory<Ending, G> &memory, uint32_t item,
                                             const Source<float> &source) {
    if constexpr (std::is_void_v<G>)
        memory.sources[item] = source;
    else
        memory.sources[item] = {(uint32_t)(source.at / UNIT_COLUMNS<G>), source.factor};
}

/* Calls body(round, item) for each round in which the warp has items. */
template <class Body>
__device__ __forceinline__ void each_round(uint32_t count, Body body) {
    uint32_t first_of_warp = uniform(threadIdx.x - lane_id());
#pragma unroll
    for (uint32_t round = 0; round < ROUNDS; round++) {
        if (round * BLOCK + first_of_warp >= count)
            break;
        body(round, round * BLOCK + threadIdx.x);
    }
}

/* source_of for a usual tile, arranged so that the loads of all rounds are in flight together. */
template <class Ending, class G>
__device__ __forceinline__ void stage_usual_sources(const SumJob &sum, TileMemory<Ending, G> &memory,
                                                    const SumTile &tile, const Neighbourhood (&read)[ROUNDS]) {
    const Job &job = sum.job;
    uint32_t bags[ROUNDS];
    float factors[ROUNDS];
    auto is_real = [&](uint32_t round) {
        return round * BLOCK + threadIdx.x < tile.count && read[round].row != EB_NO_ROW;
    };
#pragma unroll
    for (uint32_t round = 0; round < ROUNDS; round++) {
        bags[round] = read[round].source;
        factors[round] = 1;
    }
    uint32_t first_bag = job.pooled ? tile.only_feature * job.batch.size : 0;
    if (tile.by_position && job.pooled) {
        PackedSource packed = tile.packed_source(job);
        const float *weights = static_cast<const float *>(job.batch.weights) + memory.now.first_position;
#pragma unroll
        for (uint32_t round = 0; round < ROUNDS; round++) {
            if (uint32_t source = read[round].source; is_real(round)) {
                bags[round] = packed.fits() ? first_bag + packed.sample(source) : sum.group.bag_of[source];
                factors[round] = weights[packed.fits() ? packed.item(source) : source];
            }
        }
    }
    if (memory.now.averages) {
        uint32_t counts[ROUNDS];
#pragma unroll
        for (uint32_t round = 0; round < ROUNDS; round++)
            counts[round] = is_real(round) ? sum.incoming.bag_counts[bags[round]] : 1;
        each_round(tile.count, [&](uint32_t round, uint32_t) { factors[round] /= (float)counts[round]; });
    }
    uint32_t column = memory.now.first_column;
    each_round(tile.count, [&](uint32_t round, uint32_t item) {
        uint32_t line = bags[round] - first_bag;
        factors[round] *= sum.incoming.narrow_scale;
        if constexpr (std::is_void_v<G>)
            memory.sources[item] = {line * sum.incoming.gradient.stride + column, factors[round], EB_NO_ROW};
        else
            memory.sources[item] = {line * (uint32_t)((uint64_t)sum.incoming.gradient.stride / UNIT_COLUMNS<G>)+column /
                                        UNIT_COLUMNS<G>,
                                    factors[round]};
    });
}

/* Reads the entries again, so that its rounds need not be unrolled. */
template <class Ending, class G>
__device__ __forceinline__ void stage_any_sources(const SumJob &sum, TileMemory<Ending, G> &memory,
                                                  const SumTile &tile) {
    bool by_frequency = std::is_void_v<G> && memory.now.by_frequency;
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < tile.count; item += BLOCK) {
        Sorted own = sum.group.sorted[0][tile.first + item];
        if (own.row != EB_NO_ROW)
            stage_source(memory, item, source_of<float>(sum, tile, own.row, own.source, by_frequency));
    }
    __syncwarp();
}

template <class Ending, class G>
__device__ __forceinline__ void stage_tile(const SumJob &sum, TileMemory<Ending, G> &memory,
                                           const Neighbourhood (&read)[ROUNDS]) {
    const SumTile tile = memory.now.tile;
    if (memory.now.usual)
        stage_usual_sources(sum, memory, tile, read);
    each_round(tile.count, [&](uint32_t round, uint32_t item) {
        list_runs(memory, Entry::of(read[round], tile, item), item, tile.stretch_shift);
    });
    if (!memory.now.usual)
        stage_any_sources(sum, memory, tile);
}

} // namespace eb
