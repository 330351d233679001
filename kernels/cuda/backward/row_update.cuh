/* The optimizer's update of one row. The sums, the rows that cross tiles, the deferred step and the approximate mode
 * all end here.
 *
 * A team (team.cuh) loads the row's weights and state, and works out all their new values in its registers. Its lanes
 * share only two things: the sum of the gradient's squares, under a row-wise rule, and a vote on whether every new
 * value is finite. If the vote fails, the team stores nothing and reports the row, so one bad gradient spoils no table.
 *
 * The result repeats because each element's arithmetic is fixed, the squares are added in a fixed order, and the
 * rounding noise is a function of the table, the step, the row and the column. */
#pragma once

#include "kernels/cuda/backward/bad_rows.cuh"
#include "kernels/cuda/backward/rules.cuh"
#include "kernels/cuda/backward/team.cuh"
#include "kernels/cuda/single_use.cuh"
#include "kernels/cuda/table.cuh"

#include <cfloat>

namespace eb {

/* What a kernel may take for granted about its tables. The first three give the same bits. */
enum class Form {
    LEAN,  // has_lean_update and has_plain_quads
    PLAIN, // has_plain_quads
    ANY,
    RACING // as ANY, but other teams may update the same row at the same time: the approximate mode
};

template <class Real>
__device__ void add_atomically(Real *to, const Quad<Real> &change, uint32_t count, [[maybe_unused]] bool whole) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if constexpr (std::is_same_v<Real, float>) {
        if (whole) {
            asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(change.at[0]),
                         "f"(change.at[1]), "f"(change.at[2]), "f"(change.at[3]));
            return;
        }
    }
#endif
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        if (i < count)
            atomicAdd(to + i, change.at[i]);
}

/* One update of one table: its constants, and what to do with a row. `Weight` is the type of the table's weights, or
 * void for whichever of f32, f16 and bf16 the table has. */
template <class Weight, Form form>
struct alignas(16) RowUpdate {
    using Real = SumOf<Weight>;
    using Rule = Rules<Real>;
    static constexpr bool LEAN = form == Form::LEAN, RACING = form == Form::RACING;
    static constexpr bool PLAIN = LEAN || form == Form::PLAIN, ELEMENT_STATE = !LEAN && !RACING;
    static constexpr Real LARGEST = std::is_same_v<Real, float> ? FLT_MAX : DBL_MAX;
    /* Less than half the last place of LARGEST, so that adding it to any finite number gives a finite one. */
    static constexpr Real LARGEST_RACING_CHANGE = std::is_same_v<Real, float> ? 0x1p102 : 0x1p969;

    /* A row's weights, or one kind of its state. */
    struct Part {
        char *data;
        int64_t pitch; // in bytes
    };

    Part weights, second, first;
    typename Rule::Update update;
    Real inverse_dim;
    eb_rule rule;
    uint32_t decays, rounds_at_random, first_row, first_pair;
    uint64_t step_key;
    int64_t first_slot;
    const uint32_t *map;
    const int64_t *ids;
    eb_dtype dtype;
    uint32_t table, dim;
    bool whole_quads, stands_still;

    /* `step` counts this update. */
    static __device__ RowUpdate of(const eb_table *tables, uint32_t index, int64_t step) {
        const eb_table &table = tables[index];
        eb_optimizer optimizer = table.optimizer;
        if constexpr (!ELEMENT_STATE) // so that the other rules' constants are not worked out
            optimizer.rule = optimizer.rule == EB_SGD ? EB_SGD : EB_ROWWISE_ADAGRAD;
        RowUpdate rows = {};
        rows.weights = {static_cast<char *>(table.weights), table.stride * eb_dtype_size(table.dtype)};
        rows.second = {static_cast<char *>(table.second), table.second_stride * (int64_t)sizeof(Real)};
        rows.update = Rule::begin_update(&optimizer, table.lr, step);
        rows.inverse_dim = Rule::quotient((Real)1, (Real)max(table.dim, 1U));
        rows.rule = optimizer.rule;
        rows.decays = rows.update.l2_decay != 0 || rows.update.weight_keep != 1;
        rows.rounds_at_random = optimizer.stochastic_rounding;
        rows.first_row = table.first_row;
        rows.first_pair = table.first_column / 2;
        rows.step_key = eb_step_key(table.key, step);
        rows.ids = table.ids;
        rows.table = index;
        if (LEAN)
            return rows;
        rows.first = {static_cast<char *>(table.first), table.first_stride * (int64_t)sizeof(Real)};
        rows.first_slot = table.first_slot;
        rows.map = table.map;
        rows.dtype = table.dtype;
        rows.dim = table.dim;
        rows.whole_quads = has_whole_vectors(table, 4);
        rows.stands_still = eb_stands_still(optimizer.rule, table.lr);
        return rows;
    }

    /* A whole warp gets a copy in shared memory, as the constants would not fit its registers beside a row. The copy
     * lasts until the warp's next call. */
    static __device__ const RowUpdate &for_warp(const eb_table *tables, uint32_t index) {
        __shared__ RowUpdate of_warps[BLOCK / WARP];
        RowUpdate &own = of_warps[threadIdx.x / WARP];
        __syncwarp();
        if (lane_id() == 0)
            own = of(tables, index, tables[index].steps + 1);
        __syncwarp();
        return own;
    }

    /* `update`, with each factor that is known to be 1 spelled out for the compiler. `decay` has kept the weights. */
    __device__ typename Rule::Update constants() const {
        typename Rule::Update known = update;
        known.weight_keep = 1;
        if constexpr (!ELEMENT_STATE)
            known.second_keep = known.second_gain = known.second_correction = 1;
        return known;
    }

    /* ---- Where things lie ---- */

    __device__ bool is_rowwise() const {
        return ELEMENT_STATE ? eb_is_rowwise(rule) : rule != EB_SGD;
    }
    __device__ bool has_first() const {
        return ELEMENT_STATE && eb_has_first(rule);
    }
    __device__ bool has_second_per_element() const {
        return ELEMENT_STATE && eb_has_second_per_element(rule);
    }
    __device__ eb_dtype weight_dtype() const {
        return std::is_void_v<Weight>          ? dtype
               : std::is_same_v<Weight, F16>   ? EB_F16
               : std::is_same_v<Weight, BF16>  ? EB_BF16
               : std::is_same_v<Weight, float> ? EB_F32
                                               : EB_F64;
    }
    __device__ uint32_t weight_bytes() const {
        return eb_dtype_size(weight_dtype());
    }
    __device__ bool adds_atomically() const {
        return RACING && weight_bytes() > 2;
    }

    template <class T>
    __device__ T *at(const Part &part, Destination to, uint32_t column) const {
        if constexpr (LEAN)
            return advance(reinterpret_cast<T *>(part.data), to.row, (uint32_t)part.pitch) + column;
        int64_t strides = map && to.detail & EB_IN_SLOT ? first_slot + (to.detail & ~EB_IN_SLOT) : to.row;
        return reinterpret_cast<T *>(part.data + strides * part.pitch) + column;
    }

    /* Row-wise state is found by row, wherever the weights are. */
    __device__ Real *moment_of(uint32_t row) const {
        return advance(reinterpret_cast<Real *>(second.data), row, (uint32_t)second.pitch);
    }

    template <class Body>
    __device__ void with_weight_type(Body body) const {
        if constexpr (std::is_void_v<Weight>)
            with_narrow_type(dtype, body);
        else
            body(Weight{});
    }

    /* One thread, some time before the update. The detail is the row's entry in the map if the table has one, and else
     * the key of its rounding noise, which the team then need not work out. */
    __device__ Destination claim(uint32_t row, uint32_t /*entry*/ = 0) const {
        if (!LEAN && is_rowwise()) // the lean form leaves this to prefetch_row
            prefetch(moment_of(row));
        if (!LEAN && map)
            return {row, map[row]};
        if (weight_bytes() != 2)
            return {row, 0};
        return {row, ids ? eb_id_key(step_key, ids[row]) : eb_row_key(step_key, first_row + row)};
    }

    /* ---- A lane's quads of a row ---- */

    /* The weights stay as they are stored until `decay`, so that nothing waits for their load before then. */
    struct RowQuad {
        Packed<std::conditional_t<std::is_void_v<Weight>, uint32_t, Weight>, 4> stored;
        Quad<Real> weights, first, second;
    };

    /* Calls body(quad, its address, how many of its columns the row has) for each quad that the lane has. */
    template <class T, int Quads, class Body>
    __device__ void each_quad(const Part &part, Destination to, const Team &team, Body body) const {
        T *address = at<T>(part, to, team.first_column);
#pragma unroll
        for (int q = 0; q < Quads; q++)
            if (team.has(q))
                body(q, address + q * team.spacing, team.dim - team.column(q));
    }

    template <class T, int Quads, class Field>
    __device__ void load(const Part &part, Destination to, const Team &team, RowQuad (&quads)[Quads],
                         Field RowQuad::*field) const {
        each_quad<T, Quads>(part, to, team, [&](int q, const T *from, [[maybe_unused]] uint32_t count) {
            Packed<T, 4> values;
            /* A row that does not fill its team may end within one of L2's 32-byte sectors. If that sector left L2
             * early, the store would have to read it from device memory again. */
            if constexpr (PLAIN)
                values = team.full ? load_once(from) : load_whole<T, 4>(from);
            else
                values = load_packed<T, 4>(from, count, whole_quads);
            memcpy(&(quads[q].*field), &values, sizeof values);
        });
    }

    template <class T, int Quads, class Values>
    __device__ void store(const Part &part, Destination to, const Team &team, Values values) const {
        each_quad<T, Quads>(part, to, team, [&](int q, T *address, [[maybe_unused]] uint32_t count) {
            if constexpr (PLAIN)
                store_once(address, values(q));
            else if constexpr (RACING && sizeof(T) > 2)
                add_atomically(address, values(q), count, whole_quads);
            else
                store_packed<T, 4>(address, values(q), count, whole_quads);
        });
    }

    template <int Quads>
    __device__ void load(RowQuad (&quads)[Quads], Destination to, const Team &team) const {
        if (adds_atomically() && !decays) // the change does not depend on the weights
            return;
        if constexpr (!std::is_void_v<Weight>)
            load<Weight>(weights, to, team, quads, &RowQuad::stored);
        else if (dtype == EB_F32)
            load<float>(weights, to, team, quads, &RowQuad::stored);
        else
            load<F16>(weights, to, team, quads, &RowQuad::stored);
        if (has_first())
            load<Real>(first, to, team, quads, &RowQuad::first);
        if (has_second_per_element())
            load<Real>(second, to, team, quads, &RowQuad::second);
    }

    template <class T>
    static __device__ Quad<Real> widened(const RowQuad &quad) {
        Packed<T, 4> packed;
        memcpy(&packed, &quad.stored, sizeof packed);
        return widen<T, 4>(packed);
    }

    /* Widens the weights, and applies either kind of weight decay. */
    template <int Quads>
    __device__ void decay(RowQuad (&quads)[Quads], Quad<Real> (&gradient)[Quads]) const {
        with_weight_type([&](auto type) {
#pragma unroll
            for (RowQuad &quad : quads)
                quad.weights = widened<decltype(type)>(quad);
        });
        if (!decays)
            return;
        const typename Rule::Update known = update;
        if (known.l2_decay != 0) {
#pragma unroll
            for (int i = 0; i < 4 * Quads; i++)
                gradient[i / 4].at[i % 4] =
                    Rule::decayed_gradient(&known, gradient[i / 4].at[i % 4], quads[i / 4].weights.at[i % 4]);
        } else {
#pragma unroll
            for (int i = 0; i < 4 * Quads; i++)
                quads[i / 4].weights.at[i % 4] = multiply(quads[i / 4].weights.at[i % 4], known.weight_keep);
        }
    }

    /* Gives the quads their new values. Weights that are added atomically become their changes. */
    template <int Quads>
    __device__ void move(RowQuad (&quads)[Quads], Quad<Real> (&gradient)[Quads], Real row_rate) const {
        const typename Rule::Update known = constants();
        Real rates[4 * Quads];
        auto each = [&](auto body) {
#pragma unroll
            for (int i = 0; i < 4 * Quads; i++) {
                RowQuad &quad = quads[i / 4];
                body(quad.weights.at[i % 4], gradient[i / 4].at[i % 4], quad.first.at[i % 4], quad.second.at[i % 4],
                     rates[i]);
            }
        };
        if (ELEMENT_STATE && rule == EB_FTRL)
            return each([&](Real &w, Real g, Real &z, Real &n, Real) { w = Rule::next_ftrl(&known, w, g, &z, &n); });
        each([&](Real, Real, Real, Real, Real &rate) { rate = row_rate; });
        if (has_second_per_element())
            each([&](Real, Real g, Real, Real &v, Real &rate) {
                v = Rule::next_second(&known, v, g * g);
                rate = Rule::rate(&known, v);
            });
        if (has_first())
            each([&](Real, Real &g, Real &m, Real, Real) { g = m = Rule::next_first(&known, m, g); });
        each([&](Real &w, Real g, Real, Real, Real rate) { w = Rule::next_weight(&known, w, g, rate); });
        if (adds_atomically())
#pragma unroll
            for (int i = 0; i < 4 * Quads; i++)
                quads[i / 4].weights.at[i % 4] -= widened<Real>(quads[i / 4]).at[i % 4];
    }

    /* Whether this lane's new state is finite, and its new weights are within `limit`. */
    template <int Quads>
    __device__ bool are_within(const RowQuad (&quads)[Quads], const Team &team, Real limit) const {
        bool within = true;
#pragma unroll
        for (int q = 0; q < Quads; q++) {
            bool state = !ELEMENT_STATE || (is_within(quads[q].first, LARGEST) & is_within(quads[q].second, LARGEST));
            within &= (is_within(quads[q].weights, limit) & state) | !team.has(q);
        }
        return within;
    }

    __device__ Real finite_limit() const {
        return adds_atomically() ? LARGEST_RACING_CHANGE : LARGEST;
    }
    __device__ Real storable_limit() const {
        return weight_bytes() == 2 ? eb_largest_half(weight_dtype()) : finite_limit();
    }

    /* A finite weight that outgrows a 16-bit type stops at that type's largest value. */
    template <int Quads>
    __device__ void saturate(RowQuad (&quads)[Quads]) const {
        if (weight_bytes() == 2)
#pragma unroll
            for (RowQuad &quad : quads)
                clamp(quad.weights, storable_limit());
    }

    template <int Quads>
    __device__ void store(const RowQuad (&quads)[Quads], Destination to, const Team &team) const {
        with_weight_type([&](auto type) {
            using T = decltype(type);
            if constexpr (sizeof(T) == 2) {
                if (rounds_at_random) {
                    uint32_t key = !LEAN && map ? eb_row_key(step_key, first_row + to.row) : to.detail;
                    uint32_t pair = first_pair + team.first_column / 2;
                    return store<T, Quads>(weights, to, team, [&](int q) {
                        return round_at_random<T>(quads[q].weights, key, pair + q * team.spacing / 2);
                    });
                }
            }
            store<T, Quads>(weights, to, team, [&](int q) { return narrow<T>(quads[q].weights); });
        });
        if (has_first())
            store<Real, Quads>(first, to, team, [&](int q) { return quads[q].first; });
        if (has_second_per_element())
            store<Real, Quads>(second, to, team, [&](int q) { return quads[q].second; });
    }

    /* ---- What a row-wise rule keeps for the whole row ---- */

    struct Moment {
        Real value, added;
    };

    __device__ Moment load_moment(Destination to) const {
        return {!RACING && is_rowwise() ? *moment_of(to.row) : 0, 0};
    }

    /* Whole warps; returns the row's rate. `leads` marks the first of a real row's `lanes`. Racing teams add to the
     * moment at once, so that each sees the others' squares, and a hot row slows down as under one update after
     * another. */
    __device__ Real advance_moment(Moment &moment, Destination to, Real squares, uint32_t lanes, bool leads) const {
        const typename Rule::Update known = constants();
        Real mean = multiply(squares, inverse_dim);
        if constexpr (RACING) {
            bool adds = leads && mean <= LARGEST_RACING_CHANGE;
            moment.added = adds ? mean : 0;
            moment.value = __shfl_sync(ALL_LANES, adds ? atomicAdd(moment_of(to.row), mean) : INFINITY, 0, lanes);
        }
        moment.value = Rule::next_second(&known, moment.value, mean);
        return Rule::rate(&known, moment.value);
    }

    /* The leading lane. */
    __device__ void keep_moment(const Moment &moment, Destination to) const {
        if (!RACING && is_rowwise())
            *moment_of(to.row) = moment.value;
    }

    __device__ void refuse(const Moment &moment, Destination to) const {
        if (RACING && moment.added != 0)
            atomicAdd(moment_of(to.row), -moment.added);
        BadRows::note(table, to.row);
    }

    /* ---- A row in a team's registers ---- */

    template <int Quads>
    struct Held {
        RowQuad quads[Quads];
        Moment moment;
    };

    /* Only loads, so that a caller can overlap them with its own. `row` starts as zeros. */
    template <int Quads>
    __device__ void fetch(Held<Quads> &row, Destination to, const Team &team) const {
        load(row.quads, to, team);
        row.moment = load_moment(to);
    }

    /* Asks L2 for a row that some team will soon fetch. This asks for the row's moment too: `claim` comes so much
     * earlier that a moment fetched then would often have left L2 before its use. */
    template <int Quads>
    __device__ void prefetch_row(Destination to, const Team &team) const {
        each_quad<Weight, Quads>(weights, to, team, [](int, const Weight *from, uint32_t) { prefetch(from); });
        if (is_rowwise() && team.first_column == 0)
            prefetch(moment_of(to.row));
    }

    /* Whole warps, whose teams without a `real` row only take part in the votes. */
    template <int Quads>
    __device__ void finish(Held<Quads> &row, Destination to, const Team &team, Quad<Real> (&gradient)[Quads],
                           bool real) const {
        if (ELEMENT_STATE && stands_still)
            return;
        bool leads = team.first_column == 0;
        decay(row.quads, gradient);
        Real rate = update.lr;
        if (is_rowwise()) {
            Real squares = 0;
#pragma unroll
            for (int q = 0; q < Quads; q++)
                squares = team.has(q) ? add_squares(squares, gradient[q]) : squares;
            rate = advance_moment(row.moment, to, team.sum(squares), team.lanes, real && leads);
        }
        move(row.quads, gradient, rate);
        bool finite_moment = row.moment.value <= LARGEST;
        if (!team.all_nearby((finite_moment & are_within(row.quads, team, storable_limit())) | !real)) {
            bool finite = team.all(finite_moment & are_within(row.quads, team, finite_limit()));
            if (real && !finite && leads)
                refuse(row.moment, to);
            real &= finite;
            saturate(row.quads);
        }
        if (real) {
            store(row.quads, to, team);
            if (leads)
                keep_moment(row.moment, to);
        }
    }

    /* ---- A streamed row ---- */

    /* Whole warps, with `lanes` to a row and one quad to a lane at a time. So gradient(column) is asked for each quad
     * up to three times: for the squares, for the vote and for the stores. */
    template <class Gradient>
    __device__ void stream(Destination to, uint32_t lanes, bool real, Gradient gradient) const {
        enum { SQUARES, VOTE, STORES };
        if (stands_still)
            return;
        Team team = Team::of(lanes, dim);
        bool leads = real && team.lane() == 0, finite = true;
        Moment moment = real ? load_moment(to) : Moment{};
        Real rate = update.lr, squares = 0;
#pragma unroll 1
        for (int pass = is_rowwise() ? SQUARES : VOTE; pass <= STORES; pass++) {
#pragma unroll 1
            for (team.first_column = 4 * team.lane(); real && finite && team.has(0); team.first_column += 4 * lanes) {
                RowQuad quad[1] = {};
                load(quad, to, team);
                Quad<Real> given[1] = {gradient(team.first_column)};
                decay(quad, given);
                squares = add_squares(squares, given[0]);
                if (pass == SQUARES)
                    continue;
                move(quad, given, rate);
                bool quad_is_finite = are_within(quad, team, finite_limit());
                saturate(quad);
                if (pass == VOTE)
                    finite = quad_is_finite;
                else if (quad_is_finite) // a racing team may have changed the row since the vote
                    store(quad, to, team);
            }
            if (pass == SQUARES)
                rate = advance_moment(moment, to, team_sum(squares, lanes), lanes, leads);
            if (pass == VOTE)
                finite = team.all(finite && moment.value <= LARGEST);
        }
        if (leads && finite)
            keep_moment(moment, to);
        else if (leads)
            refuse(moment, to);
    }
};

} // namespace eb
