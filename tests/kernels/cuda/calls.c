/* What the library asks of the CUDA runtime. */
#include "tests/engine/fixture.h"
#include "tests/kernels/cuda/dry_run.h"

#include <cuda_runtime_api.h>
#include <string.h>

static void placed_model(model *source, embank_placement placement) {
    model_init(source, EMBANK_DEVICE_CUDA, EMBANK_ADAM);
    source->tables[ITEM].placement = placement;
    source->config.device_index = 1;
}

Test(dry_calls, each_can_fail_with_no_leak) {
    step data = step_create(EMBANK_DEVICE_CPU);
    for (embank_placement placement = EMBANK_PLACE_DEVICE; placement <= EMBANK_PLACE_AUTO; placement++) {
        model source;
        placed_model(&source, placement);
        dry_restart();
        ASSERT_OK(live_a_life(&source, &data));
        const int64_t calls = dry.calls;
        cr_assert_gt(dry.allocations, 8);
        for (int64_t nth = 1; nth <= calls; nth++) {
            dry_restart();
            dry.failing_call = nth;
            cr_assert_neq(live_a_life(&source, &data), EMBANK_OK, "call %ld, placement %d", nth, placement);
            cr_assert(strstr(embank_last_error(), "memory"), "%s", embank_last_error());
            cr_assert_eq(dry.held, 0, "call %ld, placement %d", nth, placement);
            cr_assert_eq(dry.device, 0, "call %ld, placement %d", nth, placement);
        }
    }
    step_destroy(&data);
}

Test(dry_calls, all_go_to_the_engines_device) {
    step data = step_create(EMBANK_DEVICE_CPU);
    model source;
    placed_model(&source, EMBANK_PLACE_CACHED);
    ASSERT_OK(live_a_life(&source, &data));
    cr_assert_gt(dry.calls, 0);
    cr_assert_eq(dry.calls_on[1], dry.calls);
    cr_assert_eq(dry.device, 0);
    source.config.device_index = DRY_DEVICES;
    ASSERT_FAILS(live_a_life(&source, &data), EMBANK_UNAVAILABLE, "CUDA device 2 is unavailable");
    step_destroy(&data);
}

Test(dry_calls, auto_takes_the_cpu_only_where_there_is_no_gpu) {
    const struct {
        bool has_no_driver;
        cudaError_t count_error;
        int64_t failing_call;
        bool takes_cpu;
    } machines[] = {{true, cudaErrorInsufficientDriver, 0, true},
                    {false, cudaErrorNoDevice, 0, true},
                    {false, cudaErrorInsufficientDriver, 0, false},
                    {false, cudaSuccess, 2, false}}; /* the probe of this build's code for the card */
    model source;
    model_init(&source, EMBANK_DEVICE_AUTO, EMBANK_SGD);
    for (size_t i = 0; i < sizeof machines / sizeof *machines; i++) {
        dry_restart();
        dry.has_no_driver = machines[i].has_no_driver;
        dry.count_error = (int)machines[i].count_error;
        dry.failing_call = machines[i].failing_call;
        embank_engine *engine;
        embank_info info = EMBANK_INFO_INIT;
        if (machines[i].takes_cpu) {
            ASSERT_OK(embank_describe(engine = engine_of(&source), &info));
            cr_assert_eq(info.config->device, EMBANK_DEVICE_CPU);
            ASSERT_OK(embank_destroy(engine));
        } else {
            ASSERT_FAILS(embank_create(&source.config, &engine), EMBANK_UNAVAILABLE, "set device to cpu");
        }
    }
}

Test(dry_calls, a_thread_that_chose_no_device_gets_no_context_on_device_0) {
    step data = step_create(EMBANK_DEVICE_CPU);
    model source;
    placed_model(&source, EMBANK_PLACE_DEVICE);
    dry.has_no_device = true;
    ASSERT_OK(live_a_life(&source, &data));
    cr_assert(dry.chosen[1]);
    cr_assert_not(dry.chosen[0]);
    cr_assert(dry.has_no_device);

    source.config.device_index = -1; /* the thread's own, which is still the first */
    dry.calls_on[1] = 0;
    ASSERT_OK(live_a_life(&source, &data));
    cr_assert_eq(dry.calls_on[1], 0);
    step_destroy(&data);
}

Test(dry_calls, a_gpu_in_the_hosts_memory_may_use_what_cached_files_hold) {
    model source;
    placed_model(&source, EMBANK_PLACE_DEVICE);
    source.tables[ITEM].rows = ((int64_t)8 << 20) / source.tables[ITEM].dim;
    dry.integrated = true;
    ASSERT_OK(embank_destroy(engine_of(&source)));
}

Test(dry_calls, steps_neither_allocate_nor_wait) {
    step data = step_create(EMBANK_DEVICE_CPU);
    for (embank_placement placement = EMBANK_PLACE_DEVICE; placement <= EMBANK_PLACE_CACHED; placement++) {
        model source;
        placed_model(&source, placement);
        embank_engine *engine = engine_of(&source);
        embank_lookup *lookup = lookup_of(engine);
        ASSERT_OK(embank_reserve(engine, MAX_IDS));
        dry_restart();
        for (int i = 0; i < 40; i++)
            ASSERT_OK(take_steps(engine, lookup, &data));
        cr_assert_gt(dry.calls, 0);
        cr_assert_eq(dry.allocations, 0, "placement %d", placement);
        cr_assert_eq(dry.waits, 0, "placement %d", placement);
        ASSERT_OK(embank_destroy(engine));
    }
    step_destroy(&data);
}

Test(dry_calls, ranges_name_each_call_and_its_stages) {
    step data = step_create(EMBANK_DEVICE_CPU);
    model source;
    placed_model(&source, EMBANK_PLACE_HOST);
    dry_ranges();
    embank_engine *engine = engine_of(&source);
    embank_lookup *lookup = lookup_of(engine);
    ASSERT_OK(embank_reserve(engine, MAX_IDS));
    dry_ranges();
    ASSERT_OK(embank_prepare(lookup, &data.batch, NULL));
    cr_assert_str_eq(dry_ranges(), "embank_prepare(pin rows()fetch rows()group by row())");
    ASSERT_OK(embank_forward(lookup, &data.batch, &data.output, NULL));
    cr_assert_str_eq(dry_ranges(), "embank_forward(fetch rows()look up())");
    ASSERT_OK(embank_backward(lookup, &data.gradients, NULL));
    cr_assert_str_eq(dry_ranges(), "embank_backward(sum and update()unpin rows())");
    ASSERT_OK(embank_accumulate(lookup, &data.gradients, NULL));
    cr_assert_str_eq(dry_ranges(), "embank_accumulate(sum and accumulate())");
    ASSERT_OK(embank_step(engine, NULL, NULL));
    cr_assert_str_eq(dry_ranges(), "embank_step(update pending rows())");
    ASSERT_OK(embank_destroy(engine));
    step_destroy(&data);
}

Test(dry_calls, a_sort_is_kept_unless_a_graph_can_replay_the_forward) {
    step data = step_create(EMBANK_DEVICE_CPU);
    for (int captured = 0; captured < 2; captured++) {
        embank_engine *engine = default_engine(EMBANK_DEVICE_CUDA, EMBANK_SGD);
        embank_lookup *lookup = lookup_of(engine);
        dry.capturing = captured;
        ASSERT_OK(embank_forward(lookup, &data.batch, &data.output, NULL));
        dry.capturing = false;
        dry_restart();
        for (int i = 0; i < 3; i++)
            ASSERT_OK(embank_backward(lookup, &data.gradients, NULL));
        cr_assert_eq(dry_launches("*sort_kernel*"), captured ? 3 : 1);
        ASSERT_OK(embank_destroy(engine));
    }
    step_destroy(&data);
}

Test(dry_calls, a_forward_that_a_backward_follows_sorts_once) {
    step data = step_create(EMBANK_DEVICE_CPU);
    data.batch.backward_follows = true;
    for (int way = 0; way < 4; way++) {
        const bool prepared = way & 1;
        dry_capability = way & 2 ? 75 : 90;
        embank_engine *engine = default_engine(EMBANK_DEVICE_CUDA, EMBANK_SGD);
        embank_lookup *lookup = lookup_of(engine);
        dry_restart();
        if (prepared)
            ASSERT_OK(embank_prepare(lookup, &data.batch, NULL));
        ASSERT_OK(embank_forward(lookup, &data.batch, &data.output, NULL));
        cr_assert_eq(dry_launches("*sort_kernel*"), 1, "way %d", way);
        ASSERT_OK(embank_backward(lookup, &data.gradients, NULL));
        cr_assert_eq(dry_launches("*sort_kernel*"), 1, "way %d", way);
        ASSERT_OK(embank_destroy(engine));
        cr_assert_eq(dry.held, 0, "way %d", way);
    }
    step_destroy(&data);
}

static int64_t workspace_bytes(embank_engine *engine, int64_t ids) {
    embank_limits limits = {.size = sizeof limits, .max_batch_size = ids / 10, .max_indices = ids};
    embank_lookup *lookup = NULL;
    embank_lookup_info info = EMBANK_LOOKUP_INFO_INIT;
    ASSERT_OK(embank_lookup_create(engine, &limits, &lookup));
    ASSERT_OK(embank_lookup_describe(lookup, &info));
    ASSERT_OK(embank_lookup_destroy(lookup));
    return info.workspace_bytes;
}

Test(dry_calls, ten_times_the_ids_take_at_most_eleven_times_the_workspace) {
    for (int64_t dim = 1; dim <= 1024; dim *= 4) {
        model source;
        model_init(&source, EMBANK_DEVICE_CUDA, EMBANK_SGD);
        source.config.table_count = source.config.feature_count = 1;
        source.tables[USER].dim = dim;
        embank_engine *engine = engine_of(&source);
        for (int64_t ids = 100; ids < 30000; ids += ids / 16)
            cr_assert_leq(workspace_bytes(engine, 10 * ids), 11 * workspace_bytes(engine, ids), "dim %ld, %ld ids", dim,
                          ids);
        ASSERT_OK(embank_destroy(engine));
    }
}
