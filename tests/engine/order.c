/* Neither a prepare, wherever it is placed among the other calls, nor backward_follows changes their result. */
#include "tests/engine/fixture.h"

/* A script's letters: p prepares the batch and q another, f is a forward, b a backward, n refills the batch's buffers,
 * z freezes a table and u thaws it. */
static uint64_t play(embank_device device, const char *script, bool with_prepare, bool backward_follows) {
    embank_engine *engine = default_engine(device, EMBANK_ADAGRAD);
    embank_lookup *lookup = lookup_of(engine);
    void *main = stream_create(device), *side = stream_create(device);
    step data = step_create(device), other = step_create(device);
    step_draw(&other, 99, MAX_SAMPLES);
    for (const char *call = script; *call; call++) {
        data.batch.backward_follows = backward_follows;
        if ((*call == 'p' || *call == 'q') && with_prepare)
            ASSERT_OK(embank_prepare(lookup, *call == 'p' ? &data.batch : &other.batch, side));
        else if (*call == 'f')
            ASSERT_OK(embank_forward(lookup, &data.batch, &data.output, main));
        else if (*call == 'b')
            ASSERT_OK(embank_backward(lookup, &data.gradients, main));
        else if (*call == 'n')
            step_draw(&data, (uint64_t)(call - script), MAX_SAMPLES);
        else if (*call == 'z' || *call == 'u')
            ASSERT_OK(embank_set_frozen(engine, ITEM, *call == 'z', main));
    }
    ASSERT_OK(embank_check(engine, NULL));
    uint64_t digest = engine_digest(engine);
    step_destroy(&data);
    step_destroy(&other);
    stream_destroy(main);
    stream_destroy(side);
    ASSERT_OK(embank_destroy(engine));
    return digest;
}

BACKEND_TEST(order, grouping_early_never_changes_the_result) {
    static const char *const scripts[] = {"pfb",   "fpb",    "pfbnfb", "pfnfb",   "fpbnfb", "qfb",     "fqb",   "pfqb",
                                          "pqfb",  "qpfb",   "pfbb",   "pfbqb",   "pfbpfb", "pfbnpfb", "zpufb", "pzfb",
                                          "zpfub", "zpfbub", "zfbub",  "zfbupfb", "fnfb",   "zfub",    "fzb"};
    for (size_t i = 0; i < sizeof scripts / sizeof *scripts; i++) {
        const uint64_t plain = play(device, scripts[i], false, false);
        for (int way = 1; way < 4; way++)
            cr_assert_eq(play(device, scripts[i], way & 1, way & 2), plain, "%s, way %d", scripts[i], way);
    }
    cr_assert_eq(play(device, "zfbub", false, false), play(device, "zfbufb", false, false));
    cr_assert_neq(play(device, "fb", false, false), play(device, "zfb", false, false));
}

CUDA_TEST(order, a_graph_does_not_rest_on_a_prepare_before_its_capture) {
    embank_engine *engine = default_engine(device, EMBANK_ADAGRAD), *twin = default_engine(device, EMBANK_ADAGRAD);
    embank_lookup *lookup = lookup_of(engine);
    void *main = stream_create(device), *side = stream_create(device);
    step data = step_create(device);
    ASSERT_OK(embank_prepare(lookup, &data.batch, side));
    device_wait(device);
    graph_begin(main);
    ASSERT_OK(embank_forward(lookup, &data.batch, &data.output, main));
    ASSERT_OK(embank_backward(lookup, &data.gradients, main));
    void *graph = graph_end(main);
    for (uint64_t seed = 1; seed <= 3; seed++) {
        step_draw(&data, seed, MAX_SAMPLES);
        graph_launch(graph, main);
    }
    train(twin, 1, 3);
    cr_assert_eq(engine_digest(engine), engine_digest(twin));
    graph_destroy(graph);
    step_destroy(&data);
    stream_destroy(main);
    stream_destroy(side);
    ASSERT_OK(embank_destroy(engine));
    ASSERT_OK(embank_destroy(twin));
}

/* The forward is a graph of its own. The backward is another, or a plain call. */
static void assert_follows_replays(embank_device device, bool backward_follows, bool captures_backward) {
    embank_engine *engine = default_engine(device, EMBANK_ADAGRAD), *twin = default_engine(device, EMBANK_ADAGRAD);
    embank_lookup *lookup = lookup_of(engine);
    void *main = stream_create(device), *backward = NULL;
    step data = step_create(device);
    data.batch.backward_follows = backward_follows;
    graph_begin(main);
    ASSERT_OK(embank_forward(lookup, &data.batch, &data.output, main));
    void *forward = graph_end(main);
    if (captures_backward) {
        graph_begin(main);
        ASSERT_OK(embank_backward(lookup, &data.gradients, main));
        backward = graph_end(main);
    }
    for (uint64_t seed = 1; seed <= 3; seed++) {
        step_draw(&data, seed, MAX_SAMPLES);
        graph_launch(forward, main);
        if (backward)
            graph_launch(backward, main);
        else
            ASSERT_OK(embank_backward(lookup, &data.gradients, main));
    }
    train(twin, 1, 3);
    cr_assert_eq(engine_digest(engine), engine_digest(twin), "hint %d, graph %d", backward_follows, captures_backward);
    graph_destroy(forward);
    if (backward)
        graph_destroy(backward);
    step_destroy(&data);
    stream_destroy(main);
    ASSERT_OK(embank_destroy(engine));
    ASSERT_OK(embank_destroy(twin));
}

CUDA_TEST(order, a_backward_follows_each_replay_of_a_forward) {
    for (int way = 0; way < 4; way++)
        assert_follows_replays(device, way & 1, way & 2);
}
