/* Sums each row's gradient in the registers of a team, and hands it to an ending.
 *
 * After grouping, a row's occurrences lie side by side. A hot row may have a million of them and a cold one has one, so
 * the work is cut by occurrences and not by rows. A tile is cut into equal stretches of at most 32 occurrences, and a
 * run is one row's part of one stretch. With stretches of four:
 *
 *     rows   3 7 7 7 | 7 7 7 7 | 7 9 12 12        runs: (3) (7 7 7) | (7 7 7 7) | (7) (9) (12 12)
 *
 * Rows 3, 9 and 12 are one run each, and go straight to the ending. Row 7 leaves a tail in the first stretch and a head
 * in each of the next two, which are joined in shared memory. A row that crosses tiles is left to sum_seams.cuh.
 *
 * A block owns one tile at a time, and draws tiles of its class until none is left. A team owns one run at a time, and
 * a thread one or two quads of its row. Tiles and runs are drawn in any order, but each run is summed in order and a
 * row's runs are joined in order, so the result repeats. */
#pragma once

#include "kernels/cuda/backward/sum_stage.cuh"

namespace eb {

/* The same shared object, with its address kept in a register. The compiler would work the address out again at each
 * use, from a special register that is slow to read. `zero` must be unknown to it. */
template <class T>
__device__ __forceinline__ T &in_register(T &shared, uint32_t zero) {
    void *address = __cvta_shared_to_generic((uint32_t)__cvta_generic_to_shared(&shared) + zero * alignof(T));
    return *static_cast<T *>(__builtin_assume_aligned(address, alignof(T)));
}

template <class Ending, class G, int Quads, int InFlight>
struct TileSum {
    static constexpr bool PLAIN = !std::is_void_v<G>, ALIGNED = PLAIN && !std::is_same_v<G, Unaligned>;
    static constexpr uint32_t FOLDING_LANES = 4;
    using Memory = TileMemory<Ending, G>;
    using Held = typename Ending::template Rows<float>::template Held<Quads>;

    const SumJob &sum;
    Memory &memory;
    Team team;

    /* In an aligned gradient, a lane with no such quad repeats another lane's load, which spares a test. Its sum is
     * never used. */
    template <class T>
    __device__ Packed<T, 4> load(const PlainSource &source, int quad) const {
        const T *gradient = static_cast<const T *>(sum.incoming.gradient.data);
        if constexpr (ALIGNED) {
            int first = team.full ? 0 : quad;
            const T *base = gradient + (team.has(first) ? team.column(first) : 0);
            return load_whole<T, 4>(advance(base, source.unit, sum.unit_bytes) + (quad - first) * team.spacing);
        } else {
            uint32_t column = team.column(quad), count = team.dim - min(column, team.dim);
            return load_packed<T, 4>(advance(gradient + column, source.unit, sum.unit_bytes), count, false);
        }
    }

    template <class T>
    __device__ Packed<T, 4> load(const Source<float> &source, int quad) const {
        uint32_t column = team.column(quad);
        if (!team.has(quad))
            return {};
        return load_packed<T, 4>(static_cast<const T *>(sum.incoming.gradient.data) + source.at + column,
                                 team.dim - column, sum.aligned);
    }

    template <class T, bool Clamps, int Rows>
    __device__ void add(Quad<float> (&sums)[Quads], const Packed<T, 4> (&loaded)[Rows * Quads],
                        const float (&factors)[Rows]) const {
#pragma unroll
        for (int i = 0; i < Rows * Quads; i++) {
            Quad<float> term = widen<T, 4, float>(loaded[i]);
            if constexpr (Clamps)
                clamp(term, sum.incoming.narrow_limit);
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[i % Quads].at[j] = fmaf(factors[i / Quads], term.at[j], sums[i % Quads].at[j]);
        }
    }

    /* Adds `count` occurrences, at most Rows. */
    template <class T, int Rows>
    __device__ void gather_as(Quad<float> (&sums)[Quads], uint32_t first, uint32_t count) const {
        Packed<T, 4> loaded[Rows * Quads] = {};
        [[maybe_unused]] Quad<uint32_t> winners[Rows * Quads] = {};
        float factors[Rows];
#pragma unroll
        for (int i = 0; i < Rows; i++) {
            factors[i] = ABSENT_FACTOR;
            if (i >= count)
                continue;
            auto source = memory.sources[first + i];
            factors[i] = source.factor;
#pragma unroll
            for (int quad = 0; quad < Quads; quad++) {
                loaded[i * Quads + quad] = load<T>(source, quad);
                if constexpr (!PLAIN)
                    winners[i * Quads + quad] =
                        load_winners(sum.job, sum.incoming, source, team.column(quad), team.dim, sum.aligned);
            }
        }
        factors[0] = after_loads(factors[0], loaded, sum.job.zero);
        if constexpr (!PLAIN) {
#pragma unroll
            for (int i = 0; i < Rows * Quads; i++)
                if (i / Quads < count)
                    add_source(sums[i % Quads], widen<T, 4, float>(loaded[i]), winners[i], sum.incoming,
                               memory.sources[first + i / Quads]);
        } else if (sum.incoming.clamps) {
            add<T, true>(sums, loaded, factors);
        } else {
            add<T, false>(sums, loaded, factors);
        }
    }

    template <int Rows>
    __device__ void gather(Quad<float> (&sums)[Quads], uint32_t first, uint32_t count) const {
        auto gather_typed = [&](auto type) { gather_as<decltype(type), Rows>(sums, first, count); };
        if constexpr (ALIGNED)
            gather_as<G, Rows>(sums, first, count);
        else if constexpr (PLAIN)
            with_narrow_type(sum.incoming.gradient.dtype, gather_typed);
        else
            with_type(sum.incoming.gradient.dtype, gather_typed);
    }

    /* Sums one listed run. Returns whether that is all of its row, which is then on its way to `held`: those loads go
     * out with the last of the gradient's, as far as the registers allow. */
    __device__ bool sum_run(Quad<float> (&sums)[Quads], Held &held, Destination &to, uint32_t place, bool real) const {
        Span span = real ? memory.spans[place] : Span{Span::ABSENT};
        uint32_t first = span.first(), left = span.count();
        bool several = __any_sync(ALL_LANES, left > 1);
        if (several) {
#pragma unroll 1
            for (; left >= InFlight; first += InFlight, left -= InFlight)
                gather<InFlight>(sums, first, InFlight);
            several = InFlight > 2 && __any_sync(ALL_LANES, left > 1);
        }
        if (Ending::HOLDS_STATE && several) {
            gather<InFlight - 1>(sums, first, left);
            left = 0;
        }
        to = memory.destinations[place];
        if (span.joins() == 0)
            memory.now.rows.fetch(held, to, team);
        if (!Ending::HOLDS_STATE && several)
            gather<InFlight - 1>(sums, first, left);
        else
            gather<1>(sums, first, left);
        if (span.joins() & (Span::FOLLOWS | Span::PRECEDES)) {
            auto &partials = span.joins() & Span::FOLLOWS ? memory.heads : memory.tails;
            uint32_t thread = (span.first() >> memory.now.tile.stretch_shift) * team.lanes + team.lane();
#pragma unroll
            for (int quad = 0; quad < Quads; quad++)
                partials[quad][thread] = sums[quad];
        }
        return span.joins() == 0;
    }

    /* The last stretch that a row reaches, if it has a head in this one. That may be one past the tile's. */
    __device__ uint32_t end_of_chain(uint32_t stretch) const {
        uint32_t stops;
        while ((stops = ~memory.marks.going_on[stretch / WARP] >> stretch % WARP) == 0)
            stretch = round_up(stretch + 1, WARP);
        return stretch + __ffs(stops) - 1;
    }

    __device__ uint32_t last_stretch() const {
        return (memory.now.tile.count - 1) >> memory.now.tile.stretch_shift;
    }

    /* Small teams have up to 256 stretches, and one of them would take long to add a hot row's heads. So first each
     * head takes in the later heads of its row that lie with the same warp, in a tree. The whole block. */
    __device__ void fold_heads() const {
        uint32_t stretch = team.number(), teams = WARP / team.lanes, last = min(end_of_chain(stretch), last_stretch());
        uint32_t later = min(last, stretch | (teams - 1)) - min(stretch, last);
#pragma unroll 1
        for (int quad = 0; quad < (team.dim > ONE_QUAD_MAX_DIM ? 2 : 1); quad++) {
            Quad<float> head = memory.heads[quad][threadIdx.x];
#pragma unroll 1
            for (uint32_t distance = 1; distance < teams; distance *= 2) {
#pragma unroll
                for (float &value : head.at) {
                    float other = __shfl_down_sync(ALL_LANES, value, distance * team.lanes);
                    value = distance <= later ? value + other : value;
                }
            }
            memory.heads[quad][threadIdx.x] = head;
        }
        __syncthreads();
    }

    /* Adds the heads from `stretch` on, and returns whether the row ends in this tile. */
    __device__ bool add_heads(Quad<float> (&sums)[Quads], uint32_t stretch) const {
        uint32_t last = end_of_chain(stretch), last_here = min(last, last_stretch());
        uint32_t folded = team.lanes <= FOLDING_LANES ? (WARP >> (__ffs(team.lanes) - 1)) - 1 : 0;
#pragma unroll 2
        for (; stretch <= last_here; stretch = (stretch | folded) + 1)
#pragma unroll
            for (int quad = 0; quad < Quads; quad++)
                add_to(sums[quad], memory.heads[quad][stretch * team.lanes + team.lane()]);
        return last == last_here;
    }

    __device__ void hand_on(const Quad<float> (&sums)[Quads], Quad<float> *partial) const {
#pragma unroll
        for (int quad = 0; quad < Quads; quad++)
            if (team.has(quad))
                partial[team.column(quad) / 4] = sums[quad];
    }

    /* Team t joins the row that starts in stretch t and leaves it, and returns whether that row ends in the tile. The
     * last team also passes on the tile's head. */
    __device__ bool join_runs(Quad<float> (&sums)[Quads], Held &held, Destination &to) const {
        uint32_t stretch = team.number(), tail = memory.marks.tail_runs[stretch], index = memory.now.tile.index;
        if (threadIdx.x >= BLOCK - team.lanes && memory.marks.follows_tile) {
            bool ends = add_heads(sums, 0);
            hand_on(sums, sum.space.partials.head<Quad<float>>(index));
            if (team.lane() == 0)
                sum.space.seams[index].head_goes_on = !ends;
        }
        if (!tail)
            return false;
        to = memory.destinations[tail - 1];
        memory.now.rows.fetch(held, to, team);
#pragma unroll
        for (int quad = 0; quad < Quads; quad++)
            sums[quad] = memory.tails[quad][threadIdx.x];
        if (add_heads(sums, stretch + 1))
            return true;
        hand_on(sums, sum.space.partials.tail<Quad<float>>(index));
        if (team.lane() == 0)
            sum.space.seams[index].tail = to;
        return false;
    }

    __device__ void finish(Quad<float> (&sums)[Quads], Held &held, Destination to, bool finishes) const {
        if (__any_sync(ALL_LANES, finishes))
            memory.now.rows.finish(held, to, team, sums, finishes);
    }

    /* The whole block. A warp that is done with its runs draws the next ones on the list. (The compiler would wrap an
     * atomicAdd in code to combine the lanes' calls.) Teams of several warps take turns instead. */
    __device__ void sum_runs() const {
        uint32_t shift = __ffs(team.lanes) - 1, teams = BLOCK >> shift;
        int end = (int)memory.marks.short_runs, start = -(int)memory.marks.long_runs;
        int own = start + (int)(threadIdx.x >> shift);
        /* Prefetching a later run's row pays only if the batch has more tiles than blocks, and rows repeat. Where few
         * rows repeat, device memory is already as busy as it can be. */
        const SumTile &tile = memory.now.tile;
        bool looks_ahead = tile.tiles_in_class > gridDim.x && 4 * (end - start) <= 3 * (int)tile.count;
#pragma unroll 1
        while (__any_sync(ALL_LANES, own < end)) {
            if constexpr (Ending::IS_LEAN)
                if (int later = own + (int)teams; looks_ahead && later < end)
                    memory.now.rows.template prefetch_row<Quads>(memory.destinations[later & (SUM_MAX_TILE - 1)], team);
            Quad<float> sums[Quads] = {};
            Held held = {};
            Destination to;
            bool finishes = sum_run(sums, held, to, own & (SUM_MAX_TILE - 1), own < end);
            finish(sums, held, to, finishes);
            if (team.lanes > WARP) {
                own += teams;
            } else {
                uint32_t turn = lane_id() == 0 ? atomicInc(&memory.marks.drawn_turns, INT32_MAX) : 0;
                own = (int)((uniform(turn) * WARP + BLOCK + lane_id()) >> shift) - (int)memory.marks.long_runs;
            }
        }
    }

    __device__ void join() const {
        if (team.lanes <= FOLDING_LANES && memory.marks.any_going_on)
            fold_heads();
        Quad<float> sums[Quads] = {};
        Held held = {};
        Destination to = {};
        bool finishes = join_runs(sums, held, to);
        finish(sums, held, to, finishes);
    }
};

/* Each shape of row is compiled apart, as what is known of it saves registers and instructions. With two quads at a
 * distance that is not a constant, a fourth f32 row in flight would spill a load, and so wait for it. */
template <class Ending, class G>
__device__ __forceinline__ void sum_staged_tile(const SumJob &sum, TileMemory<Ending, G> &memory) {
    constexpr bool ALIGNED = !std::is_void_v<G> && !std::is_same_v<G, Unaligned>;
    constexpr int USUAL = SUM_ROWS_IN_FLIGHT, UNPAIRED = std::is_void_v<G>                                    ? 2
                                                         : sizeof(std::conditional_t<ALIGNED, G, float>) == 4 ? 3
                                                                                                              : USUAL;
    uint32_t dim = memory.now.tile.dim, lanes = memory.now.lanes;
    auto sum_full_rows = [&](uint32_t known_lanes) {
        TileSum<Ending, G, 2, USUAL>{sum, memory, Team::of_full_row(known_lanes)}.sum_runs();
    };
    if constexpr (ALIGNED) {
        if (dim <= ONE_QUAD_MAX_DIM) {
            __builtin_assume(lanes <= 4);
            return TileSum<Ending, G, 1, USUAL>{sum, memory, {lanes, dim, 4 * (threadIdx.x & (lanes - 1))}}.sum_runs();
        }
        if constexpr (Ending::IS_LEAN) {
            if (dim == 32)
                return sum_full_rows(4);
            if (dim == 512)
                return sum_full_rows(2 * WARP);
        }
        if (lanes >= 8 && lanes <= WARP) {
            if (dim == 8 * lanes)
                return sum_full_rows(lanes);
            Team team = Team::of(lanes, dim);
            team.spacing = Team::FULL_SPACING;
            return TileSum<Ending, G, 2, UNPAIRED>{sum, memory, team}.sum_runs();
        }
    }
    TileSum<Ending, G, 2, UNPAIRED>{sum, memory, Team::of(lanes, dim)}.sum_runs();
}

/* A whole warp draws the block's next tile, while the others work on this one. A block's first tile is its own number,
 * so a batch that fits one wave draws none. The rest of the warp's team waits for it, so it saves loads where it
 * can: a tile of the same segment reuses the heading. */
template <class Ending>
__device__ __forceinline__ void draw_tile(const SumJob &sum, const Ending &ending, TileHeading<Ending> &next) {
    if (next.tile.tiles_in_class <= gridDim.x) {
        __syncwarp();
        if (lane_id() == 0)
            next.tile.count = 0;
        return;
    }
    uint32_t drawn = lane_id() == 0 ? atomicAdd(&sum.space.drawn_tiles[sum.table_class], 1U) : 0;
    SumTile tile = next.tile;
    uint32_t number = gridDim.x + uniform(drawn);
    bool is_open = uniform(tile.segment_has(number));
    if (is_open)
        tile.move_to(sum, number);
    else
        tile = find_tile(sum, number);
    __syncwarp();
#pragma unroll 1
    for (uint32_t item = 8 * lane_id(); item < tile.count; item += 8 * WARP)
        prefetch(sum.group.sorted[0] + tile.first + item);
    if (lane_id() == 0) {
        next.tile = tile;
        if (tile.count > 0 && !is_open)
            next.open(sum, ending);
    }
}

/* The whole block, between two barriers. */
template <class Memory>
__device__ __forceinline__ void begin_tile(const SumJob &sum, Memory &memory) {
    static_assert(sizeof memory.now <= 16 * WARP && sizeof memory.marks <= 16 * (BLOCK - 2 * WARP));
    const SumTile &tile = memory.next.tile;
    if (threadIdx.x < sizeof memory.now / 16)
        reinterpret_cast<uint4 *>(&memory.now)[threadIdx.x] = reinterpret_cast<uint4 *>(&memory.next)[threadIdx.x];
    if (uint32_t at = threadIdx.x - 2 * WARP; at < sizeof memory.marks / 16)
        reinterpret_cast<uint4 *>(&memory.marks)[at] = {};
    if (threadIdx.x == WARP)
        sum.space.seams[tile.index] = tile.empty_seam(sum.table_class, memory.next.step);
}

template <class Ending, class G>
constexpr uint32_t TILE_BLOCKS_PER_SM =
    std::is_void_v<G> || std::is_same_v<G, Unaligned> || Ending::HOLDS_STATE ? 3 : SUM_BLOCKS_PER_SM;

template <class Ending, class G>
__global__ void __launch_bounds__(BLOCK, TILE_BLOCKS_PER_SM<Ending, G>)
    sum_tile_kernel(const __grid_constant__ SumJob sum, const __grid_constant__ Ending ending) {
    __shared__ TileMemory<Ending, G> storage;
    auto &memory = in_register(storage, sum.job.zero);
    ending.begin_block();
    sum.job.sibling.begin();
    if (uniform(threadIdx.x / WARP) == 0) {
        SumTile tile = find_tile(sum, blockIdx.x);
        if (threadIdx.x == 0)
            memory.next.tile = tile;
    }
    __syncthreads();
#pragma unroll 1
    for (bool is_first = true; memory.next.tile.count > 0; is_first = false) {
        Neighbourhood read[ROUNDS] = {};
        uint32_t at = memory.next.tile.first + threadIdx.x, count = memory.next.tile.count;
        const Sorted *sorted = sum.group.sorted[0] + at;
#pragma unroll
        for (uint32_t round = 0; round < ROUNDS; round++)
            if (round * BLOCK < count)
                read[round] = Neighbourhood::at(sorted + round * BLOCK);
        if (is_first && threadIdx.x == BLOCK - 1)
            memory.next.open(sum, ending);
        __syncthreads();
        begin_tile(sum, memory);
        __syncthreads();
        if (!memory.now.frozen)
            stage_tile(sum, memory, read);
        __syncthreads();
        if (uniform(threadIdx.x / WARP) == BLOCK / WARP - 1)
            draw_tile(sum, ending, memory.next);
        __syncwarp();
        sum_staged_tile(sum, memory);
        __syncthreads();
        TileSum<Ending, G, 2, 1>{sum, memory, Team::of(memory.now.lanes, memory.now.tile.dim)}.join();
    }
    ending.end_block();
    sum.job.sibling.end();
}

} // namespace eb
