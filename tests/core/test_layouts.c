/* Whole steps on batches that are laid out to reach each way in which a GPU cuts its work. Every number is a small
 * whole one, so that any order of adding gives the exact result. */
#include "tests/core/rig.h"

#include <stdio.h>
#include <stdlib.h>

typedef enum lengths {
    EVEN,        /* every bag has `length` ids */
    NEARLY_EVEN, /* as many in all, but two bags in the middle of each feature differ */
    RAGGED,      /* from none to twice `length` */
    FEW_LONG,    /* one feature in 64 is RAGGED, and the others have a few ids or none */
} lengths;

/* Feature f reads table f % tables. Each table has one column. */
typedef struct layout {
    const char *name;
    int64_t tables, features, rows, samples, length;
    lengths lengths;
    bool weighted, padded;
    int64_t spare_ids; /* past the last offset. A GPU sizes its chunks by the whole buffer */
} layout;

typedef struct run {
    const layout *given;
    rig rig;
    embank_table_config *tables;
    embank_feature_config *features;
    char (*names)[24];
    double *weights; /* what the tables should hold, one after another */
    rng random;
} run;

static int64_t draw_length(run *r, int64_t feature, int64_t sample) {
    const layout *given = r->given;
    if (given->lengths == EVEN)
        return given->length;
    if (given->lengths == NEARLY_EVEN)
        return given->length + (sample == given->samples / 3) - (sample == given->samples / 2);
    if (given->lengths == FEW_LONG && feature % 64 != 5)
        return feature % 3 == 0 ? 0 : random_between(&r->random, 0, 2);
    return random_between(&r->random, 0, 2 * given->length);
}

static void open_tables(run *r, embank_device device) {
    const layout *given = r->given;
    r->tables = host_array(given->tables, sizeof *r->tables);
    r->features = host_array(given->features, sizeof *r->features);
    r->names = host_array(given->features, sizeof *r->names);
    r->weights = host_array(given->tables * given->rows, sizeof *r->weights);
    for (int64_t f = 0; f < given->features; f++) {
        snprintf(r->names[f], sizeof r->names[f], "n%ld", f);
        r->features[f] = (embank_feature_config)EMBANK_FEATURE_CONFIG_INIT;
        r->features[f].name = r->names[f];
        r->features[f].table = r->names[f % given->tables];
        r->features[f].has_padding_idx = given->padded;
    }
    for (int64_t t = 0; t < given->tables; t++) {
        r->tables[t] = (embank_table_config)EMBANK_TABLE_CONFIG_INIT;
        r->tables[t].name = r->names[t];
        r->tables[t].rows = given->rows;
        r->tables[t].dim = 1;
        r->tables[t].init = EMBANK_INIT_CONSTANT;
    }
    rig_init(&r->rig, device, given->tables);
    r->rig.config.tables = r->tables;
    r->rig.config.features = r->features;
    r->rig.config.feature_count = given->features;
    r->rig.limits.max_batch_size = given->samples;
    r->rig.limits.max_indices = 2 * given->features * given->samples * given->length + given->spare_ids;
    if (given->lengths == FEW_LONG)
        r->rig.limits.max_indices /= 16;
    rig_start(&r->rig);
}

static void close_tables(run *r) {
    rig_stop(&r->rig);
    free(r->tables);
    free(r->features);
    free(r->names);
    free(r->weights);
}

/* The first and the last row come often: one may be padding, and the other sorts just before it. */
static void load_batch(run *r) {
    const layout *given = r->given;
    const int64_t bags = given->features * given->samples;
    double *offsets = host_array(bags + 1, sizeof *offsets);
    for (int64_t bag = 0; bag < bags; bag++)
        offsets[bag + 1] = offsets[bag] + (double)draw_length(r, bag / given->samples, bag % given->samples);
    const int64_t used = (int64_t)offsets[bags], count = used + given->spare_ids;
    double *ids = host_array(count, sizeof *ids), *factors = host_array(count, sizeof *factors);
    for (int64_t at = 0; at < used; at++) {
        const int64_t row = random_between(&r->random, 0, given->rows - 1);
        ids[at] = (double)(at % 97 == 0 ? 0 : at % 89 == 0 ? given->rows - 1 : row);
        factors[at] = (double)random_between(&r->random, 1, 3);
    }
    rig_load(&r->rig, (numbers){count, ids}, (numbers){bags + 1, offsets},
             given->weighted ? (numbers){count, factors} : NOTHING);
    for (int64_t bag = 0; bag < bags; bag++)
        matrix_set(&r->rig.gradient, bag % given->samples, bag / given->samples,
                   (double)random_between(&r->random, -4, 4));
    matrix_upload(&r->rig.gradient);
    free(offsets);
    free(ids);
    free(factors);
}

static void assert_exactly(const run *r, double got, double wanted, const char *what, int64_t at) {
    if (got != wanted)
        cr_assert_fail("%s: %s %ld is %g, not %g", r->given->name, what, at, got, wanted);
}

/* Checks one bag's output and its weights' gradient, and adds its part of the update to `changes`. */
static void follow_bag(const run *r, int64_t bag, double *changes) {
    const layout *given = r->given;
    const rig *on = &r->rig;
    const int64_t feature = bag / given->samples, sample = bag % given->samples;
    const int64_t end = (int64_t)matrix_get(&on->offsets, bag + 1, 0);
    const double gradient = matrix_get(&on->gradient, sample, feature);
    double sum = 0;
    for (int64_t at = (int64_t)matrix_get(&on->offsets, bag, 0); at < end; at++) {
        const int64_t id = (int64_t)matrix_get(&on->ids, at, 0), row = feature % given->tables * given->rows + id;
        const double factor = given->weighted ? matrix_get(&on->weights, at, 0) : 1;
        sum += factor * r->weights[row];
        changes[row] -= given->padded && id == 0 ? 0 : factor * gradient;
        if (given->weighted)
            assert_exactly(r, matrix_get(&on->weight_gradient, at, 0), gradient * r->weights[row], "weight", at);
    }
    assert_exactly(r, matrix_get(&on->output, sample, feature), sum, "bag", bag);
}

static void take_step(run *r, bool backward_follows, int64_t frozen_table) {
    const layout *given = r->given;
    load_batch(r);
    r->rig.batch.backward_follows = backward_follows;
    rig_train(&r->rig);
    matrix_download(&r->rig.output);
    if (given->weighted)
        matrix_download(&r->rig.weight_gradient);
    double *changes = host_array(given->tables * given->rows, sizeof *changes);
    for (int64_t bag = 0; bag < given->features * given->samples; bag++)
        follow_bag(r, bag, changes);
    for (int64_t t = 0; t < given->tables; t++) {
        double *got = rig_read(&r->rig, t, EMBANK_WEIGHTS, NULL);
        for (int64_t row = 0, at = t * given->rows; row < given->rows; row++, at++) {
            r->weights[at] += t == frozen_table ? 0 : changes[at];
            assert_exactly(r, got[row], r->weights[at], "row", at);
        }
        free(got);
    }
    free(changes);
}

/* The second step meets whatever the first left in the workspace, and has rows that are not zero to look up. */
static void assert_layouts(embank_device device, const layout *layouts, int64_t count) {
    for (const layout *given = layouts; given < layouts + count; given++) {
        run r = {.given = given, .random = {11}};
        open_tables(&r, device);
        take_step(&r, false, -1);
        const int64_t frozen_table = given->tables > 5 ? 5 : given->tables > 1 ? 0 : -1;
        if (frozen_table >= 0)
            ASSERT_OK(embank_set_frozen(r.rig.engine, frozen_table, true, r.rig.stream));
        take_step(&r, true, frozen_table);
        close_tables(&r);
    }
}

/* The sort keeps 128 tables' descriptions in shared memory, and plans 512 tables or features at a time. */
BACKEND_TEST(layout, many_tables_and_features) {
    static const layout layouts[] = {
        {"128 tables", 128, 128, 300, 40, 250, FEW_LONG, false, false, 0},
        {"129 tables", 129, 129, 3000, 40, 250, FEW_LONG, true, false, 0},
        {"over 512 tables", 600, 600, 300, 40, 250, FEW_LONG, false, true, 0},
        {"two features to each of over 512 tables", 520, 1040, 64, 40, 250, FEW_LONG, true, false, 0},
        {"over 1,024 features in two tables", 2, 1100, 4096, 9, 3, RAGGED, false, true, 0},
        {"the same, weighted and mostly empty", 2, 1100, 4096, 9, 100, FEW_LONG, true, false, 0},
    };
    assert_layouts(device, layouts, COUNT_OF(layouts));
}

/* A weighted id carries its sample and its position through the sort in one word, if they fit. */
BACKEND_TEST(layout, weighted_ids_whose_bag_and_position_just_fit_or_do_not) {
    static const layout layouts[] = {
        {"32 bits", 2, 2, 5000, 65536, 1, NEARLY_EVEN, true, false, 0},
        {"33 bits", 2, 2, 5000, 65536, 2, EVEN, true, false, 0},
        {"34 bits or more, ragged", 2, 2, 2048, 70000, 1, RAGGED, true, true, 0},
    };
    assert_layouts(device, layouts, COUNT_OF(layouts));
}

/* A chunk has two tiles once the buffer holds some two million ids, and more once one table has that many. */
BACKEND_TEST(layout, chunks_of_several_tiles) {
    static const layout layouts[] = {
        {"even", 2, 2, 2048, 10000, 5, EVEN, false, false, 2200000},
        {"nearly even", 1, 1, 100000, 10000, 7, NEARLY_EVEN, false, true, 2200000},
        {"shared and weighted", 1, 3, 100000, 3000, 6, RAGGED, true, false, 2200000},
        {"as many chunks as there can be", 1, 1, 100000, 2000, 1150, RAGGED, false, false, 0},
    };
    assert_layouts(device, layouts, COUNT_OF(layouts));
}

/* Two passes sort 22 bits, and padding needs one more in a table whose rows are a power of two. */
BACKEND_TEST(layout, tables_that_take_three_passes) {
    static const layout layouts[] = {
        {"one block", 1, 1, (1 << 22) + 1, 1000, 3, RAGGED, false, false, 0},
        {"chunks", 1, 1, 1 << 22, 6000, 5, RAGGED, true, true, 0},
    };
    assert_layouts(device, layouts, COUNT_OF(layouts));
}
