#include "rig.h"

#include "failure.h"
#include "numbers.h"
#include "raw_ids.h"

#include <stdlib.h>

static int64_t offset_count(const workload *load, int64_t samples) {
    return load->config.feature_count * samples + 1;
}

/* This rank's bags of one feature, in the batch on the host. */
static const int64_t *own_offsets(const rig *bench, int64_t feature) {
    return bench->first.offsets + feature * bench->load->bench.batch_size + bench->first_sample;
}

static int64_t own_index_count(const rig *bench) {
    int64_t count = 0;
    for (int64_t f = 0; f < bench->load->config.feature_count; f++)
        count += own_offsets(bench, f)[bench->sample_count] - own_offsets(bench, f)[0];
    return count;
}

static void find_most_indices(rig *bench, int64_t batch_count) {
    const workload *load = bench->load;
    bool ragged = false;
    for (int64_t f = 0; f < load->config.feature_count; f++)
        ragged |= load->plans[f].draws->ragged;
    for (int64_t number = 0; number < (ragged ? batch_count : 1); number++) {
        draw_bags(load, number, &bench->first);
        bench->max_indices = greater(bench->max_indices, own_index_count(bench));
        bench->max_whole_indices = greater(bench->max_whole_indices, bench->first.index_count);
    }
}

static void create_lookups(rig *bench) {
    const workload *load = bench->load;
    embank_limits limits = EMBANK_LIMITS_INIT;
    limits.max_batch_size = bench->sample_count;
    limits.max_indices = bench->max_indices;
    for (int i = 0; i <= load->bench.pipelined; i++)
        require(embank_lookup_create(bench->engine, &limits, &bench->lookups[i]));
    require(embank_lookup_describe(bench->lookups[0], &bench->shape));
    if (load->bench.deferred) {
        int64_t rows = 0;
        for (int64_t t = 0; t < load->config.table_count; t++)
            rows += load->tables[t].keys ? bench->max_whole_indices : load->tables[t].rows;
        require(embank_reserve(bench->engine, lesser(rows, bench->max_whole_indices)));
    }
}

static void allocate_batches(rig *bench) {
    const bench_config *section = &bench->load->bench;
    size_t index_bytes = dtype_bytes(section->index_dtype);
    for (embank_batch *batch = bench->batches; batch < bench->batches + ROUND; batch++) {
        *batch = (embank_batch)EMBANK_BATCH_INIT;
        batch->batch_size = bench->sample_count;
        batch->index_dtype = batch->offset_dtype = section->index_dtype;
        batch->indices = bench->device->allocate((size_t)bench->max_indices * index_bytes);
        batch->offsets = bench->device->allocate((size_t)offset_count(bench->load, bench->sample_count) * index_bytes);
        if (section->weighted)
            batch->weights = bench->device->allocate((size_t)bench->max_indices * sizeof(float));
    }
    bench->first.indices = allocate(bench->max_whole_indices, sizeof(int64_t));
    if (section->weighted)
        bench->first.weights = allocate(bench->max_whole_indices, sizeof(float));
}

/* Draws one period of the gradient on the host, and doubles it on the device. */
static void fill_gradient(const rig *bench, char *gradient, int64_t rows) {
    embank_dtype dtype = bench->output.dtype;
    int64_t width = bench->shape.width, drawn = lesser(rows, GRADIENT_PERIOD);
    size_t row_bytes = (size_t)width * dtype_bytes(dtype);
    void *period = allocate(drawn, row_bytes);
#pragma omp parallel for
    for (int64_t row = 0; row < drawn; row++)
        for (int64_t column = 0; column < width; column++)
            store_exact_real(period, dtype, row * width + column, gradient_at(bench->ranks->rank, row, column));
    bench->device->transfer(gradient, period, (size_t)drawn * row_bytes);
    free(period);
    for (; drawn < rows; drawn *= 2)
        bench->device->transfer(gradient + (size_t)drawn * row_bytes, gradient,
                                (size_t)lesser(drawn, rows - drawn) * row_bytes);
}

static void allocate_output(rig *bench) {
    int64_t rows = bench->shape.pooled ? bench->sample_count : bench->max_indices;
    bench->output.dtype = bench->gradients.dtype = bench->load->config.output_dtype;
    size_t bytes = (size_t)(rows * bench->shape.width) * dtype_bytes(bench->output.dtype);
    bench->output.data = bench->device->allocate(bytes);
    void *gradient = bench->device->allocate(bytes);
    fill_gradient(bench, gradient, rows);
    bench->gradients.output = gradient;
    if (bench->load->bench.learned_weights)
        bench->gradients.weights = bench->device->allocate((size_t)bench->max_indices * sizeof(float));
}

rig *open_rig(const workload *load, const team *ranks, embank_engine *engine, int64_t rounds) {
    rig *bench = allocate(1, sizeof *bench);
    *bench = (rig){.load = load,
                   .ranks = ranks,
                   .device = &ranks->device,
                   .first_sample = first_sample(ranks, load->bench.batch_size, ranks->rank),
                   .engine = engine,
                   .new_id_share = load->new_id_share,
                   .shape = EMBANK_LOOKUP_INFO_INIT,
                   .output = EMBANK_MATRIX_INIT,
                   .gradients = EMBANK_GRADIENTS_INIT};
    bench->sample_count = first_sample(ranks, load->bench.batch_size, ranks->rank + 1) - bench->first_sample;
    bench->first.offsets = allocate(offset_count(load, load->bench.batch_size), sizeof(int64_t));
    find_most_indices(bench, rounds * ROUND);
    if (has_keyed_table(load) && ranks->size > 1)
        quit(EXIT_BAD_INPUT, "keyed tables are timed in one process; run it without mpirun");
    store_known_ids(load, engine);
    create_lookups(bench);
    allocate_batches(bench);
    allocate_output(bench);
    draw_round(bench);
    return bench;
}

static void free_batch(host_batch *batch) {
    free(batch->offsets);
    free(batch->indices);
    free(batch->weights);
}

void close_rig(rig *bench) {
    require(embank_destroy(bench->engine));
    for (const embank_batch *batch = bench->batches; batch < bench->batches + ROUND; batch++) {
        bench->device->release((void *)batch->indices);
        bench->device->release((void *)batch->offsets);
        bench->device->release((void *)batch->weights);
    }
    bench->device->release(bench->output.data);
    bench->device->release((void *)bench->gradients.output);
    bench->device->release(bench->gradients.weights);
    free_batch(&bench->first);
    free(bench);
}

static void upload_integers(const rig *bench, const void *to, const int64_t *from, int64_t count) {
    if (bench->load->bench.index_dtype == EMBANK_I64) {
        bench->device->transfer((void *)to, from, (size_t)count * sizeof *from);
        return;
    }
    int32_t *narrow = allocate(count, sizeof *narrow);
#pragma omp parallel for
    for (int64_t i = 0; i < count; i++)
        narrow[i] = (int32_t)from[i];
    bench->device->transfer((void *)to, narrow, (size_t)count * sizeof *narrow);
    free(narrow);
}

static void upload(const rig *bench, const host_batch *share, embank_batch *batch) {
    batch->index_count = share->index_count;
    upload_integers(bench, batch->offsets, share->offsets, offset_count(bench->load, bench->sample_count));
    upload_integers(bench, batch->indices, share->indices, share->index_count);
    if (share->weights)
        bench->device->transfer((void *)batch->weights, share->weights, (size_t)share->index_count * sizeof(float));
}

static void upload_own_share(const rig *bench, embank_batch *batch) {
    const host_batch *whole = &bench->first;
    int64_t samples = bench->sample_count;
    host_batch share = {.offsets = allocate(offset_count(bench->load, samples), sizeof(int64_t)),
                        .indices = allocate(bench->max_indices, sizeof(int64_t)),
                        .weights = whole->weights ? allocate(bench->max_indices, sizeof(float)) : NULL};
    for (int64_t f = 0; f < bench->load->config.feature_count; f++) {
        const int64_t *offsets = own_offsets(bench, f);
        for (int64_t b = 1; b <= samples; b++)
            share.offsets[f * samples + b] = share.index_count + offsets[b] - offsets[0];
        for (int64_t i = offsets[0]; i < offsets[samples]; i++, share.index_count++) {
            share.indices[share.index_count] = whole->indices[i];
            if (share.weights)
                share.weights[share.index_count] = whole->weights[i];
        }
    }
    upload(bench, &share, batch);
    free_batch(&share);
}

static void upload_whole(rig *bench, int64_t number, embank_batch *batch) {
    const double share = number == 0 ? 0 : bench->new_id_share; /* the check knows only the first ids */
    host_batch whole = bench->first;
    int64_t *ids = has_keyed_table(bench->load) ? raw_ids_of(bench->load, &whole, ++bench->generation, share) : NULL;
    whole.indices = ids ? ids : whole.indices;
    upload(bench, &whole, batch);
    free(ids);
}

void draw_round(rig *bench) {
    const workload *load = bench->load;
    for (int call = (load->batches_used ? load->batches_used : ROUND) - 1; call >= 0;
         call--) { /* backwards, so that the first stays on the host */
        int64_t number = bench->next_number + call;
        draw_bags(load, number, &bench->first);
        if (number == 0) /* the check needs every rank's samples */
            draw_ids(load, number, 0, load->bench.batch_size, &bench->first);
        else
            draw_ids(load, number, bench->first_sample, bench->first_sample + bench->sample_count, &bench->first);
        if (bench->ranks->size == 1)
            upload_whole(bench, number, &bench->batches[call]);
        else
            upload_own_share(bench, &bench->batches[call]);
    }
    bench->next_number += ROUND;
}

static embank_lookup *lookup_of(const rig *bench, int call) {
    return bench->lookups[bench->load->bench.pipelined ? call % 2 : 0];
}

void run_prepare(const rig *bench, int call) {
    if (bench->load->bench.prepare && (bench->load->bench.pipelined || bench->load->config.comm))
        require(embank_prepare(lookup_of(bench, call), &bench->batches[call], bench->device->side_stream));
}

static void forward_batch(const rig *bench, int call, bool groups) {
    embank_batch batch = bench->batches[call];
    batch.backward_follows = groups;
    require(embank_make_room(lookup_of(bench, call), &batch, NULL, bench->device->stream));
    require(embank_forward(lookup_of(bench, call), &batch, &bench->output, bench->device->stream));
}

void run_forward(const rig *bench, int call) {
    forward_batch(bench, call, false);
}

void run_training_forward(const rig *bench, int call) {
    forward_batch(bench, call, bench->load->bench.prepare);
}

void run_backward(const rig *bench, int call) {
    if (bench->load->bench.deferred) {
        require(embank_accumulate(lookup_of(bench, call), &bench->gradients, bench->device->stream));
        require(embank_step(bench->engine, NULL, bench->device->stream));
    } else {
        require(embank_backward(lookup_of(bench, call), &bench->gradients, bench->device->stream));
    }
}
