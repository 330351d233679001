/* The per-sample weights' gradient: for each occurrence, its row times its bag's gradient.
 *
 * It reads the forward's rows, and in the forward's way: a warp owns a tile, stages its rows, and gives each of its
 * teams a chunk of 8 ids of one bag at a time (forward/pass.cuh). A lane multiplies one quad of each band of columns,
 * and the team adds its lanes' products in an order that the dim fixes, so the result repeats. */
#include "kernels/cuda/backward/gradient_source.cuh"
#include "kernels/cuda/forward/pass.cuh"
#include "kernels/cuda/operations.cuh"

namespace eb {
namespace {

struct WeightJob {
    ForwardJob forward; // its output is the incoming gradient
    Incoming incoming;
    void *out;
};

/* Each lane has a term of each of a chunk's products, and gets the whole of product number `lane % CHUNK`. At each of
 * the first steps a lane hands half of its terms to another, which takes 7 shuffles where 8 plain sums take 24. */
template <class Real>
__device__ __forceinline__ Real add_across_team(Real (&terms)[CHUNK], uint32_t lane, uint32_t lanes) {
#pragma unroll
    for (uint32_t half = CHUNK / 2; half > 0; half /= 2) {
#pragma unroll
        for (uint32_t i = 0; i < half; i++) {
            Real kept = lane & half ? terms[i + half] : terms[i], given = lane & half ? terms[i] : terms[i + half];
            terms[i] = kept + __shfl_xor_sync(ALL_LANES, given, half);
        }
    }
#pragma unroll
    for (uint32_t distance = CHUNK; distance < WARP; distance *= 2)
        if (distance < lanes)
            terms[0] += __shfl_xor_sync(ALL_LANES, terms[0], distance);
    return terms[0];
}

/* Adds one quad's products to `terms`, for the ids from `at` on, of which there are `left`. A row's padding holds
 * zeros. With `Plain`, the rows and the gradient are whole, aligned quads, and neither is f64. */
template <class T, bool Plain>
__device__ __forceinline__ void multiply_quads(const WeightJob &job, const Stage &stage, char *source, uint32_t column,
                                               uint32_t at, int32_t left, bool whole_rows, SumOf<T> (&terms)[CHUNK]) {
    using Real = SumOf<T>;
    uint32_t count = stage.output.dim - column;
    Packed<T, 4> rows[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        const char *row = (i < left ? &stage.rows[at] : &stage.rows[Stage::NOTHING])[i];
        rows[i] = load_packed<T, 4>(reinterpret_cast<const T *>(row) + column, count, Plain || whole_rows);
    }
    Quad<Real> gradient;
    if constexpr (Plain)
        with_narrow_type(job.incoming.gradient.dtype, [&](auto type) {
            using G = decltype(type);
            gradient = widen<G, 4>(load_whole<G, 4>(reinterpret_cast<const G *>(source) + column));
        });
    else
        gradient =
            load_quad<Real>({source, 0, job.incoming.gradient.dtype}, column, count, stage.output.has_aligned_quads);
    if (job.incoming.clamps)
        clamp(gradient, std::is_same_v<Real, float> ? job.incoming.narrow_limit : (Real)job.incoming.limit);
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        Quad<Real> row = widen<T, 4>(rows[i]);
#pragma unroll
        for (int j = 0; j < 4; j++)
            terms[i] = fma(row.at[j], gradient.at[j], terms[i]);
    }
}

template <class T, bool Plain>
__device__ __forceinline__ void multiply_pass(const WeightJob &job, const Stage &stage, bool is_mean, bool whole_rows) {
    using Real = SumOf<T>;
    const ForwardJob &forward = job.forward;
    const PassBags &pass = stage.pass;
    uint32_t lanes = max(lanes_for(stage.output.dim, 4), CHUNK), shift = __ffs(lanes) - 1,
             lane = own_lane() & (lanes - 1);
#pragma unroll 1
    for (uint32_t done = 0; done < pass.count;) {
        Turn turn(stage, WARP >> shift, own_lane() >> shift, done);
#pragma unroll 1
        for (uint32_t at = turn.first_chunk(); __any_sync(ALL_LANES, at < turn.bag.end()); at += turn.sharers * CHUNK) {
            int32_t left = (int32_t)turn.bag.end() - (int32_t)at;
            char *source = stage.output.data + turn.bag.sample() * forward.output_pitch;
            Real product = 0;
#pragma unroll 1
            for (uint32_t band = 0; band < stage.output.dim; band += 4 * WARP) {
                Real terms[CHUNK] = {};
                if (band + 4 * lane < stage.output.dim)
                    multiply_quads<T, Plain>(job, stage, source, band + 4 * lane, at, left, whole_rows, terms);
                product += add_across_team(terms, lane, lanes);
            }
            if (is_mean)
                product /= (Real)job.incoming.bag_counts[pass.first_bag + turn.bag.sample()];
            if ((int32_t)lane < min(left, (int32_t)CHUNK) && !turn.is_spare)
                store_real<Real>(job.out, forward.job.batch.weight_dtype, pass.first_position + at + lane,
                                 stage.rows[at + lane] == forward.space.zeros ? 0 : product);
        }
    }
}

/* The whole grid. */
__device__ __forceinline__ void write_zeros(const WeightJob &job, uint32_t begin, uint32_t end) {
    constexpr uint32_t THREADS = FORWARD_WARPS * WARP;
#pragma unroll 1
    for (uint32_t at = begin + blockIdx.x * THREADS + threadIdx.x; at < end; at += gridDim.x * THREADS)
        eb_store_f32(job.out, job.forward.job.batch.weight_dtype, at, 0);
}

template <bool Plain>
__global__ void __launch_bounds__(FORWARD_WARPS *WARP, FORWARD_BLOCKS_PER_SM / (Plain ? 1 : 2))
    weight_gradient_kernel(const __grid_constant__ WeightJob job) {
    const ForwardJob &forward = job.forward;
    Stage &stage = warp_stage(forward);
    stage.prepare(forward);
    await_previous_kernel();
    if (*forward.job.faulted || forward.job.bags == 0)
        return write_zeros(job, 0, forward.job.batch.index_count);
    uint32_t first = forward.offset(0), end = forward.offset(forward.job.bags);
    Tile tile = find_tile(forward, uniform(warp_in_grid()));
    write_zeros(job, 0, first);
    write_zeros(job, end, forward.job.batch.index_count);
    for_each_pass(forward, stage, tile, [&](const eb_feature &feature, const PassBags &bags) {
        const eb_table &table = forward.job.tables[feature.table];
        stage_rows<false>(forward, stage, {table, feature.padding, bags.first_position, bags.ids});
        if (own_lane() == 0)
            stage.output = output_of(forward, stage, feature, table.dim);
        __syncwarp();
        auto multiply = [&](auto type) {
            multiply_pass<decltype(type), Plain>(job, stage, feature.pooling == EB_MEAN, has_whole_vectors(table, 4));
        };
        if constexpr (Plain)
            with_narrow_type(table.dtype, multiply);
        else
            with_type(table.dtype, multiply);
    });
}

} // namespace

eb_error weight_gradient(const eb_lookup *lookup, const eb_batch *batch, const eb_matrix *gradient, void *out,
                         void *stream) {
    const eb_model &model = *lookup->model;
    bool plain = gradient->dtype != EB_F64 && !lookup->has_f64 &&
                 std::all_of(lookup->host_features, lookup->host_features + lookup->feature_count,
                             [&](const eb_feature &feature) {
                                 const eb_table &table = model.host_tables[feature.table];
                                 return has_whole_vectors(table, 4) && !may_move(model, table, stream) &&
                                        is_aligned(*gradient, feature.column, table.dim, 4);
                             });
    ForwardJob forward(*lookup, *batch, *gradient);
    forward.job.batch.weights = nullptr; // so that none are staged
    forward.stage_bytes = offsetof(Stage, weights);
    forward.tiling.slabs = 1;
    forward.notes_bad_ids = false;
    return launch(plain ? weight_gradient_kernel<true> : weight_gradient_kernel<false>, forward.grid(model.device),
                  stream, WeightJob{forward, Incoming(*lookup, forward.space, *gradient), out});
}

} // namespace eb
