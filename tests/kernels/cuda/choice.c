/* Which kernels a batch gets. All forms give the same bits, so results cannot show the loss of a quick one. */
#include "tests/engine/fixture.h"
#include "tests/kernels/cuda/dry_run.h"

#define PLAIN_POOL "*pool_kernelILb0E*"
#define GENERAL_POOL "*pool_kernelILb1E*"
#define LEAN_SUM "*sum_narrow_kernel*Lean*PlainGradient*Lb1E*"
#define UNALIGNED_LEAN_SUM "*sum_narrow_kernel*Lean*PlainGradient*Lb0E*"
#define PLAIN_SUM "*sum_narrow_kernel*Optimize*PlainGradientIfLb1E*"
#define GENERAL_SUM "*sum_narrow_kernel*OptimizeEvE*"
#define WIDE_SUM "*sum_wide_kernel*"
#define LEAN_STEP "*lean_step_kernel*"
#define GENERAL_STEP "*[0-9]step_kernel*"

/* No kernel runs, so a batch needs addresses and no contents. */
static _Alignas(16) float memory[8];

typedef struct shape {
    int64_t dim, offset; /* of the output and its gradient, in elements */
    embank_dtype dtype;
    embank_placement placement;
    embank_pooling pooling;
    embank_optimizer_kind optimizer;
    double weight_decay;
    bool borrowed, bound_in_graph, in_graph, approximate, deferred;
} shape;

static void run_step(shape given) {
    model source;
    model_init(&source, EMBANK_DEVICE_CUDA, given.optimizer);
    source.config.table_count = source.config.feature_count = 1;
    source.tables[USER].dim = given.dim;
    source.tables[USER].dtype = given.dtype;
    source.tables[USER].placement = given.placement;
    source.tables[USER].borrowed = given.borrowed;
    source.features[USER].pooling = given.pooling;
    source.optimizer.weight_decay = given.weight_decay;
    source.optimizer.exact = !given.approximate;
    embank_engine *engine = engine_of(&source);
    embank_lookup *lookup = lookup_of(engine);
    dry.capturing = given.bound_in_graph;
    if (given.borrowed)
        ASSERT_OK(embank_bind(engine, USER, &(embank_matrix){.size = sizeof(embank_matrix), .data = memory}, NULL));
    if (given.deferred)
        ASSERT_OK(embank_reserve(engine, MAX_IDS));

    embank_batch batch = EMBANK_BATCH_INIT;
    batch.batch_size = MAX_SAMPLES;
    batch.index_count = MAX_IDS;
    batch.indices = batch.offsets = memory;
    embank_matrix output = {.size = sizeof output, .data = memory + given.offset};
    embank_gradients gradients = {.size = sizeof gradients, .output = output.data};
    dry.capturing = given.in_graph;
    dry_restart();
    ASSERT_OK(embank_forward(lookup, &batch, &output, NULL));
    ASSERT_OK((given.deferred ? embank_accumulate : embank_backward)(lookup, &gradients, NULL));
    ASSERT_OK(embank_step(engine, NULL, NULL));
    ASSERT_OK(embank_destroy(engine));
}

#define ASSERT_CHOOSES(forward, backward, ...)                                                                         \
    do {                                                                                                               \
        run_step((shape){__VA_ARGS__});                                                                                \
        cr_assert(dry_launches(forward) == 1 && dry_launches(backward) == 1, "%s:\n%s", #__VA_ARGS__, dry.kernels);    \
    } while (0)

Test(dry_choice, usual_tables_get_the_quickest_kernels) {
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_SUM, .dim = 4);
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_SUM, .dim = 256, .pooling = EMBANK_POOL_MEAN);
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_SUM, .dim = 8, .dtype = EMBANK_F16, .optimizer = EMBANK_ROWWISE_ADAGRAD);
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_SUM, .dim = 8, .dtype = EMBANK_BF16);
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_SUM, .dim = 8, .borrowed = true);
    cr_assert_eq(dry_launches("*"), 6);
}

Test(dry_choice, other_rules_keep_the_plain_kernels) {
    ASSERT_CHOOSES(PLAIN_POOL, PLAIN_SUM, .dim = 8, .optimizer = EMBANK_ADAM);
    ASSERT_CHOOSES(PLAIN_POOL, PLAIN_SUM, .dim = 8, .weight_decay = 0.1);
}

Test(dry_choice, odd_dims_keep_the_lean_update) {
    ASSERT_CHOOSES(GENERAL_POOL, UNALIGNED_LEAN_SUM, .dim = 5);
    ASSERT_CHOOSES(GENERAL_POOL, UNALIGNED_LEAN_SUM, .dim = 8, .offset = 1);
}

Test(dry_choice, rare_rows_get_the_general_kernels) {
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_SUM, .dim = 5, .optimizer = EMBANK_ADAM);
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_SUM, .dim = 5, .borrowed = true);
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_SUM, .dim = 8, .pooling = EMBANK_POOL_MAX);
    ASSERT_CHOOSES(GENERAL_POOL, LEAN_SUM, .dim = 4, .dtype = EMBANK_F16);
    ASSERT_CHOOSES(GENERAL_POOL, PLAIN_SUM, .dim = 8, .placement = EMBANK_PLACE_CACHED);
    ASSERT_CHOOSES(GENERAL_POOL, WIDE_SUM, .dim = 8, .dtype = EMBANK_F64);
    ASSERT_CHOOSES(PLAIN_POOL, WIDE_SUM, .dim = 260);
}

Test(dry_choice, a_graph_assumes_nothing_about_a_borrowed_table) {
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_SUM, .dim = 8, .in_graph = true);
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_SUM, .dim = 8, .borrowed = true, .in_graph = true);
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_SUM, .dim = 8, .borrowed = true, .bound_in_graph = true);
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_STEP, .dim = 8, .borrowed = true, .in_graph = true, .deferred = true);
}

Test(dry_choice, the_deferred_step_has_a_lean_form) {
    ASSERT_CHOOSES(PLAIN_POOL, LEAN_STEP, .dim = 8, .deferred = true);
    ASSERT_CHOOSES(PLAIN_POOL, GENERAL_STEP, .dim = 8, .deferred = true, .optimizer = EMBANK_ADAGRAD);
    ASSERT_CHOOSES(PLAIN_POOL, GENERAL_STEP, .dim = 260, .deferred = true);
    ASSERT_CHOOSES(GENERAL_POOL, GENERAL_STEP, .dim = 0, .deferred = true);
}

Test(dry_choice, approximate_updates_do_not_sort) {
    ASSERT_CHOOSES(PLAIN_POOL, "*approximate_kernel*", .dim = 8, .approximate = true);
    cr_assert_eq(dry_launches("*sort_kernel*"), 0);
}
