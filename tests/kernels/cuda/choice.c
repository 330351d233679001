/* Which kernels a batch gets. All forms give the same bits, so results cannot show the loss of a quick one. */
#include "tests/engine/fixture.h"
#include "tests/kernels/cuda/dry_run.h"

#define LEAN_SUM "*sum_tile_kernel*FormE0EEEfE*"
#define UNALIGNED_SUM "*sum_tile_kernel*FormE0E*Unaligned*"
#define FULL_SUM "*sum_tile_kernel*FormE1E*"
#define GENERAL_SUM "*sum_tile_kernel*FormE2E*"
#define STREAMED_SUM "*sum_streamed_kernel*"
#define GRADIENT_COPY "*align_kernel*"
#define FOLD "*fold_kernel*"
#define ORDER "*order_kernel*"
#define STREAMED_STEP "*step_kernel*TableClassE0E*"
#define FULL_STEP "*step_kernel*TableClassE2E*"
#define LEAN_STEP "*step_kernel*TableClassE3E*"

/* No kernel runs, so a batch needs addresses and no contents. */
static _Alignas(16) float memory[8];

typedef struct shape {
    int64_t dim, offset;  /* of the output and its gradient, in elements */
    int64_t ids, samples; /* 0 for MAX_IDS and MAX_SAMPLES */
    embank_dtype dtype;
    embank_placement placement;
    embank_pooling pooling;
    embank_optimizer_kind optimizer;
    double weight_decay;
    bool borrowed, bound_in_graph, in_graph, approximate, deferred;
    bool beside_usual; /* a second table follows, of dim 8 and with nothing unusual */
} shape;

static void run_step(shape given) {
    model source;
    model_init(&source, EMBANK_DEVICE_CUDA, given.optimizer);
    source.config.table_count = source.config.feature_count = 1 + given.beside_usual;
    source.tables[ITEM].dim = 8;
    source.tables[ITEM].dtype = EMBANK_F32;
    source.tables[USER].dim = given.dim;
    source.tables[USER].dtype = given.dtype;
    source.tables[USER].placement = given.placement;
    source.tables[USER].borrowed = given.borrowed;
    source.features[USER].pooling = given.pooling;
    source.optimizer.weight_decay = given.weight_decay;
    source.optimizer.exact = !given.approximate;
    embank_engine *engine = engine_of(&source);
    embank_limits limits = {.size = sizeof limits,
                            .max_batch_size = given.samples ? given.samples : MAX_SAMPLES,
                            .max_indices = given.ids ? given.ids : MAX_IDS};
    embank_lookup *lookup = NULL;
    ASSERT_OK(embank_lookup_create(engine, &limits, &lookup));
    dry.capturing = given.bound_in_graph;
    if (given.borrowed)
        ASSERT_OK(embank_bind(engine, USER, &(embank_matrix){.size = sizeof(embank_matrix), .data = memory}, NULL));
    if (given.deferred)
        ASSERT_OK(embank_reserve(engine, MAX_IDS));

    embank_batch batch = EMBANK_BATCH_INIT;
    batch.batch_size = limits.max_batch_size;
    batch.index_count = limits.max_indices;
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

#define ASSERT_LAUNCHED(pattern, count) cr_assert_eq(dry_launches(pattern), count, "%s in:\n%s", pattern, dry.kernels)
#define ASSERT_CHOOSES(backward, ...)                                                                                  \
    do {                                                                                                               \
        run_step((shape){__VA_ARGS__});                                                                                \
        cr_assert_eq(dry_launches(backward), 1, "%s:\n%s", #__VA_ARGS__, dry.kernels);                                 \
    } while (0)

Test(dry_choice, usual_tables_get_the_quickest_kernels) {
    ASSERT_CHOOSES(LEAN_SUM, .dim = 4);
    ASSERT_CHOOSES(LEAN_SUM, .dim = 2048, .pooling = EMBANK_POOL_MEAN);
    ASSERT_CHOOSES(LEAN_SUM, .dim = 8, .dtype = EMBANK_F16, .optimizer = EMBANK_ROWWISE_ADAGRAD);
    ASSERT_CHOOSES(LEAN_SUM, .dim = 8, .dtype = EMBANK_BF16, .weight_decay = 0.1);
    ASSERT_CHOOSES(LEAN_SUM, .dim = 8, .borrowed = true);
    ASSERT_LAUNCHED(UNALIGNED_SUM, 0);
    ASSERT_LAUNCHED("*", 4);
}

Test(dry_choice, state_for_each_element_and_caches_get_the_full_update) {
    ASSERT_CHOOSES(FULL_SUM, .dim = 8, .optimizer = EMBANK_ADAM);
    ASSERT_CHOOSES(FULL_SUM, .dim = 8, .optimizer = EMBANK_FTRL);
    ASSERT_CHOOSES(FULL_SUM, .dim = 8, .placement = EMBANK_PLACE_CACHED);
}

Test(dry_choice, odd_dims_keep_their_class) {
    ASSERT_CHOOSES(FULL_SUM, .dim = 5, .optimizer = EMBANK_ADAM);
    ASSERT_CHOOSES(LEAN_SUM, .dim = 5);
    ASSERT_LAUNCHED(GRADIENT_COPY, 1);
    ASSERT_LAUNCHED(UNALIGNED_SUM, 0);
    ASSERT_CHOOSES(UNALIGNED_SUM, .dim = 8, .offset = 1);
    ASSERT_LAUNCHED(GRADIENT_COPY, 0);
}

Test(dry_choice, rare_rows_get_the_general_kernels) {
    ASSERT_CHOOSES(GENERAL_SUM, .dim = 5, .borrowed = true);
    ASSERT_CHOOSES(GENERAL_SUM, .dim = 8, .pooling = EMBANK_POOL_MAX);
    ASSERT_CHOOSES(STREAMED_SUM, .dim = 8, .dtype = EMBANK_F64);
    ASSERT_CHOOSES(STREAMED_SUM, .dim = 2052);
}

Test(dry_choice, an_odd_table_leaves_the_others_their_kernel) {
    const shape odd[] = {{.dim = 8, .pooling = EMBANK_POOL_MAX},
                         {.dim = 8, .placement = EMBANK_PLACE_CACHED},
                         {.dim = 1},
                         {.dim = 512},
                         {.dim = 4096},
                         {.dim = 8, .dtype = EMBANK_F64}};
    for (size_t i = 0; i < sizeof odd / sizeof *odd; i++) {
        shape pair = odd[i];
        pair.beside_usual = true;
        run_step(pair);
        ASSERT_LAUNCHED(LEAN_SUM, 1);
        ASSERT_LAUNCHED(UNALIGNED_SUM, 0);
    }
}

Test(dry_choice, a_graph_assumes_nothing_about_a_borrowed_table) {
    ASSERT_CHOOSES(LEAN_SUM, .dim = 8, .in_graph = true);
    ASSERT_CHOOSES(GENERAL_SUM, .dim = 8, .borrowed = true, .in_graph = true);
    ASSERT_CHOOSES(GENERAL_SUM, .dim = 8, .borrowed = true, .bound_in_graph = true);
    ASSERT_CHOOSES(FULL_STEP, .dim = 8, .borrowed = true, .in_graph = true, .deferred = true);
}

Test(dry_choice, the_deferred_step_has_classes_too) {
    ASSERT_CHOOSES(LEAN_STEP, .dim = 8, .deferred = true);
    ASSERT_LAUNCHED(FULL_STEP, 0);
    ASSERT_CHOOSES(FULL_STEP, .dim = 8, .deferred = true, .optimizer = EMBANK_ADAGRAD);
    ASSERT_CHOOSES(FULL_STEP, .dim = 260, .deferred = true);
    ASSERT_CHOOSES(STREAMED_STEP, .dim = 4096, .deferred = true, .beside_usual = true);
    ASSERT_LAUNCHED(LEAN_STEP, 1);
}

Test(dry_choice, only_large_batches_pay_for_folding_and_ordering) {
    ASSERT_CHOOSES(FOLD, .dim = 512, .ids = 100000);
    ASSERT_LAUNCHED(ORDER, 0);
    ASSERT_CHOOSES(ORDER, .dim = 512, .samples = 20000);
    ASSERT_LAUNCHED(FOLD, 0);
}

Test(dry_choice, approximate_updates_do_not_sort) {
    ASSERT_CHOOSES("*approximate_kernel*", .dim = 8, .approximate = true);
    ASSERT_LAUNCHED("*sort_kernel*", 0);
}

/* A T4 has room for one block of the sums where an H100 has four. */
Test(dry_choice, launches_follow_the_cards_occupancy) {
    for (int blocks = 1; blocks <= 4; blocks *= 2) {
        dry_blocks_per_processor = blocks;
        run_step((shape){.dim = 2048, .ids = 100000});
        cr_assert_eq(dry.last_sum_blocks, DRY_PROCESSORS * blocks);
    }
}
