/* Graphs and pipelines must give the bits of plain calls. */
#include "tests/core/rig.h"

#include <stdlib.h>

enum { TABLES = 3, BATCH = 200, BAGS = TABLES * BATCH, IDS = 6 * BAGS, STEPS = 6 };

static void start(rig *r, embank_device device, embank_optimizer_kind kind) {
    rig_init(r, device, TABLES);
    for (int t = 0; t < TABLES; t++) {
        r->tables[t].rows = 5 + 700 * t;
        r->tables[t].dim = 8 << t;
        r->tables[t].dtype = t == 1 ? EMBANK_F16 : EMBANK_F32;
        r->tables[t].init = EMBANK_INIT_NORMAL;
        r->tables[t].init_value = 1;
    }
    r->features[2].pooling = EMBANK_POOL_MEAN;
    r->optimizer.kind = kind;
    r->optimizer.lr = 0.01;
    r->limits.max_batch_size = BATCH;
    r->limits.max_indices = IDS;
    rig_start(r);
    ASSERT_OK(embank_reserve(r->engine, IDS));
    static const double zeros[IDS];
    rig_load(r, (numbers){IDS, zeros}, (numbers){BAGS + 1, zeros}, NOTHING);
}

/* A new batch in the same buffers. */
static void draw(const rig *r, const matrix *ids, const matrix *offsets, int step) {
    rng random = {step};
    int64_t end = 0;
    matrix_set(offsets, 0, 0, 0);
    for (int64_t bag = 0; bag < BAGS; bag++) {
        for (int64_t left = random_between(&random, 0, 1 + step % 6); left > 0; left--)
            matrix_set(ids, end++, 0, (double)random_between(&random, 0, r->tables[bag / BATCH].rows - 1));
        matrix_set(offsets, bag + 1, 0, (double)end);
    }
    matrix_upload(ids);
    matrix_upload(offsets);
}

/* The output is its own gradient, so a forward that is stale or out of order shows in the weights. */
static void queue_step(rig *r, void *side_stream, bool deferred) {
    if (side_stream) {
        stream_follow(side_stream, r->stream);
        ASSERT_OK(embank_prepare(r->lookup, &r->batch, side_stream));
    }
    ASSERT_OK(rig_forward(r));
    embank_gradients gradients = matrix_as_gradients(&r->output);
    ASSERT_OK((deferred ? embank_accumulate : embank_backward)(r->lookup, &gradients, r->stream));
    if (deferred)
        ASSERT_OK(embank_step(r->engine, NULL, r->stream));
}

static void change(rig *r, int step) {
    draw(r, &r->ids, &r->offsets, step);
    ASSERT_OK(embank_set_lr(r->engine, EMBANK_ALL_TABLES, 0.01 / (step + 1), r->stream));
    ASSERT_OK(embank_set_frozen(r->engine, 1, step % 3 == 1, r->stream));
}

static void assert_replays(embank_optimizer_kind kind, bool forked, bool deferred) {
    rig plain, replayed;
    start(&plain, EMBANK_DEVICE_CUDA, kind);
    start(&replayed, EMBANK_DEVICE_CUDA, kind);
    void *side_stream = forked ? stream_create(EMBANK_DEVICE_CUDA) : NULL;
    ASSERT_OK(embank_set_frozen(replayed.engine, 1, true, replayed.stream)); /* the graph must not remember this */
    replayed.batch.backward_follows = !forked;
    graph_begin(replayed.stream);
    queue_step(&replayed, side_stream, deferred);
    void *graph = graph_end(replayed.stream);

    for (int step = 0; step < STEPS; step++) {
        change(&plain, step);
        queue_step(&plain, NULL, deferred);
        change(&replayed, step);
        if (step == 3)
            queue_step(&replayed, side_stream, deferred);
        else
            graph_launch(graph, replayed.stream);
        assert_same_tables(&plain, &replayed);
    }
    embank_table_state state = EMBANK_TABLE_STATE_INIT;
    ASSERT_OK(embank_get_state(replayed.engine, 1, &state));
    cr_assert_eq(state.steps, STEPS - 2);

    matrix_set(&replayed.ids, 0, 0, 5);
    matrix_upload(&replayed.ids);
    graph_launch(graph, replayed.stream);
    ASSERT_FAILS(embank_check(replayed.engine, NULL), EMBANK_BAD_BATCH, "user");
    assert_same_tables(&plain, &replayed);

    graph_destroy(graph);
    stream_destroy(side_stream);
    rig_stop(&plain);
    rig_stop(&replayed);
}

CUDA_TEST(graph, follows_a_table_that_is_rebound_out_of_alignment) {
    rig r;
    rig_init(&r, EMBANK_DEVICE_CUDA, 1);
    r.tables[0].borrowed = true;
    rig_start(&r);
    matrix aligned = matrix_create(EMBANK_DEVICE_CUDA, EMBANK_F32, 8, 4, (spacing){0});
    matrix odd = matrix_create(EMBANK_DEVICE_CUDA, EMBANK_F32, 8, 4, (spacing){.gap = 1, .shift = 1});
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 4; column++)
            matrix_set(&odd, row, column, row + 1);
    matrix_upload(&odd);
    embank_matrix before = matrix_argument(&aligned), after = matrix_argument(&odd);
    ASSERT_OK(embank_bind(r.engine, 0, &before, r.stream));
    rig_load(&r, NUMBERS(1, 2), NUMBERS(0, 2), NOTHING);
    graph_begin(r.stream);
    queue_step(&r, NULL, false);
    void *graph = graph_end(r.stream);

    ASSERT_OK(embank_bind(r.engine, 0, &after, r.stream));
    graph_launch(graph, r.stream);
    assert_part(&r, 0, EMBANK_WEIGHTS, NUMBERS(1, -3, -2, 4, 5, 6, 7, 8));
    graph_destroy(graph);
    rig_stop(&r);
    matrix_destroy(&aligned);
    matrix_destroy(&odd);
}

CUDA_TEST(graph, replays_a_step) {
    assert_replays(EMBANK_ADAM, false, false);
}

CUDA_TEST(graph, replays_a_forked_prepare) {
    assert_replays(EMBANK_ROWWISE_ADAGRAD, true, false);
}

CUDA_TEST(graph, replays_a_deferred_step) {
    assert_replays(EMBANK_ROWWISE_ADAM, true, true);
}

/* Two lookups take turns, each prepared beside the other's step, and the host never waits. */
BACKEND_TEST(pipeline, equals_plain_calls) {
    rig plain, piped;
    start(&plain, device, EMBANK_ADAGRAD);
    start(&piped, device, EMBANK_ADAGRAD);
    embank_lookup *lookups[2] = {piped.lookup};
    ASSERT_OK(embank_lookup_create(piped.engine, &piped.limits, &lookups[1]));
    matrix ids[STEPS], offsets[STEPS];
    embank_batch batches[STEPS];
    for (int step = 0; step < STEPS; step++) {
        draw(&plain, &plain.ids, &plain.offsets, step);
        queue_step(&plain, NULL, false);
        ids[step] = matrix_create(device, EMBANK_I64, IDS, 1, (spacing){0});
        offsets[step] = matrix_create(device, EMBANK_I64, BAGS + 1, 1, (spacing){0});
        draw(&piped, &ids[step], &offsets[step], step);
        batches[step] = piped.batch;
        batches[step].indices = ids[step].memory.data;
        batches[step].offsets = offsets[step].memory.data;
    }

    void *side_stream = stream_create(device);
    ASSERT_OK(embank_prepare(lookups[0], &batches[0], side_stream));
    for (int step = 0; step < STEPS; step++) {
        if (step + 1 < STEPS)
            ASSERT_OK(embank_prepare(lookups[(step + 1) % 2], &batches[step + 1], side_stream));
        piped.lookup = lookups[step % 2];
        piped.batch = batches[step];
        queue_step(&piped, NULL, false);
    }
    assert_same_tables(&plain, &piped);

    for (int step = 0; step < STEPS; step++) {
        matrix_destroy(&ids[step]);
        matrix_destroy(&offsets[step]);
    }
    stream_destroy(side_stream);
    rig_stop(&plain);
    rig_stop(&piped);
}
