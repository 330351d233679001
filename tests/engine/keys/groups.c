/* Batches in which a few ids recur all the time, as the GPU looks each group of an id's occurrences up only once. */
#include "tests/engine/keys/rig.h"

#include <stdlib.h>
#include <string.h>

enum { DIM = 2, SAMPLES = 50, UNIVERSE = 3000, MOST_IDS = 60000, KEYED = 2, ORDINARY_ROWS = 7, PADDING = 3 };

/* What one keyed table should hold. Its ids are numbers below UNIVERSE, moved to the high bits. */
typedef struct census {
    int occurrences[UNIVERSE], uses[UNIVERSE], last_used[UNIVERSE];
    bool stored[UNIVERSE];
    int order[UNIVERSE], rows;
} census;

static int64_t id_of(int number) {
    return (int64_t)number << 45;
}

/* Features a and d read table a. Feature b has a padding id and reads zeros for unseen ids, and table c is ordinary. */
static embank_engine *create(setup *source, embank_device device, int64_t admit_after) {
    setup_init(source, device, MOST_TABLES, DIM);
    source->config.feature_count = MOST_FEATURES;
    source->config.threads = 3;
    source->tables[KEYED].keys = NULL;
    source->tables[KEYED].rows = ORDINARY_ROWS;
    source->features[1].has_padding_idx = true;
    source->features[1].padding_idx = id_of(PADDING);
    source->keys[1].unseen = EMBANK_UNSEEN_ZEROS;
    for (int t = 0; t < KEYED; t++) {
        source->keys[t].max_rows = UNIVERSE;
        source->keys[t].evict = EMBANK_EVICT_LFU;
        source->keys[t].admit_after = admit_after;
        source->keys[t].sketch_size = 1 << 20;
    }
    return engine_of(source);
}

/* A feature is empty, a few ids long or many tiles long. */
static void draw_batch(port *way, rng *random, int step) {
    static const int longest_bags[] = {500, 0, 2, 400, 40};
    int64_t count = 0;
    for (int f = 0; f < MOST_FEATURES; f++) {
        for (int b = 0; b < SAMPLES; b++) {
            way->offsets[f * SAMPLES + b] = count;
            for (int64_t left = random_between(random, 0, longest_bags[(f + step) % 5]); left > 0; left--) {
                const int number = (int)(random_between(random, 0, UNIVERSE - 1) >> random_between(random, 0, 11));
                way->ids[count++] = f == KEYED ? number % ORDINARY_ROWS : id_of(number);
            }
        }
    }
    way->batch.batch_size = SAMPLES;
    way->batch.index_count = way->offsets[MOST_FEATURES * SAMPLES] = count;
    memset(way->gradient, 0, (size_t)port_outputs(way) * sizeof *way->gradient);
}

static void take_census(census *table, int index, const port *way, int64_t admit_after, int batch) {
    for (int pass = 0; pass < 2; pass++) {
        for (int f = index; f < MOST_FEATURES; f += MOST_TABLES) {
            for (int64_t at = way->offsets[f * SAMPLES]; at < way->offsets[(f + 1) * SAMPLES]; at++) {
                const int number = (int)(way->ids[at] >> 45);
                if (f == 1 && number == PADDING)
                    continue;
                table->occurrences[number] += pass == 0;
                if (pass == 0 || table->occurrences[number] < admit_after)
                    continue;
                if (!table->stored[number])
                    table->order[table->rows++] = number;
                table->stored[number] = true;
                table->uses[number]++;
                table->last_used[number] = batch;
            }
        }
    }
}

static void assert_census(const census *table, embank_engine *engine, int index) {
    snapshot taken = snapshot_take(engine, index);
    int wrong = 0;
    cr_assert_eq(taken.keys.rows, table->rows, "table %d", index);
    for (int row = 0; row < table->rows; row++) {
        const int number = table->order[row];
        wrong += taken.keys.ids[row] != id_of(number) || taken.keys.uses[row] != table->uses[number] ||
                 taken.keys.last_used[row] != table->last_used[number];
    }
    cr_assert_eq(wrong, 0, "table %d", index);
    snapshot_free(&taken);
}

/* Each spoils the batch in another way, after most of it has been looked up. */
static void try_bad_batches(port *way, port *flood) {
    const int64_t last_of_ordinary = way->offsets[(KEYED + 1) * SAMPLES] - 1;
    if (last_of_ordinary >= way->offsets[KEYED * SAMPLES]) {
        way->ids[last_of_ordinary] += ORDINARY_ROWS;
        cr_assert_eq(port_forward(way, true), EMBANK_BAD_BATCH);
        way->ids[last_of_ordinary] -= ORDINARY_ROWS;
    }
    way->offsets[SAMPLES] += MOST_IDS;
    cr_assert_eq(port_forward(way, true), EMBANK_BAD_BATCH);
    way->offsets[SAMPLES] -= MOST_IDS;
    for (int bag = 0; bag <= MOST_FEATURES; bag++)
        flood->offsets[bag] = bag == 0 ? 0 : MOST_IDS;
    for (int at = 0; at < MOST_IDS; at++)
        flood->ids[at] = id_of(at % (2 * UNIVERSE));
    flood->batch.batch_size = 1;
    flood->batch.index_count = MOST_IDS;
    ASSERT_FAILS(port_forward(flood, true), EMBANK_BAD_BATCH, "max_rows");
}

BACKEND_TEST(keys, every_occurrence_of_a_popular_id_is_counted_and_reads_its_row) {
    for (int64_t admit_after = 1; admit_after <= 4; admit_after += 3) {
        setup source;
        embank_engine *engine = create(&source, device, admit_after);
        port way = port_open(engine, SAMPLES, MOST_IDS, false), flood = port_open(engine, 1, MOST_IDS, false);
        census *tables = host_array(KEYED, sizeof *tables);
        float *first_output = host_array((size_t)SAMPLES * MOST_FEATURES * DIM, sizeof *first_output);
        rng random = {11};
        for (int step = 0; step < 5; step++) {
            draw_batch(&way, &random, step);
            try_bad_batches(&way, &flood);
            /* A second forward finds the rows that the first has admitted. */
            for (int again = 0; again < 2; again++) {
                memcpy(first_output, way.output, (size_t)port_outputs(&way) * sizeof *first_output);
                way.batch.recomputed = again;
                ASSERT_OK(port_forward(&way, true));
            }
            way.batch.recomputed = false;
            for (int64_t i = 0; i < port_outputs(&way); i++)
                cr_assert_float_eq(way.output[i], first_output[i], 1e-5, "step %d, element %ld", step, i);
            ASSERT_OK(port_backward(&way, false));
            for (int t = 0; t < KEYED; t++) {
                take_census(&tables[t], t, &way, admit_after, step + 1);
                assert_census(&tables[t], engine, t);
            }
        }
        free(tables);
        free(first_output);
        port_close(&way);
        port_close(&flood);
        ASSERT_OK(embank_destroy(engine));
    }
}

/* Threads share the search of a list this long. */
CPU_TEST(keys, the_first_id_that_a_long_list_repeats_is_named) {
    enum { COUNT = 70000 };
    setup source;
    setup_init(&source, device, 1, 1);
    source.config.threads = 3;
    embank_engine *engine = engine_of(&source);
    int64_t *ids = host_array(COUNT, sizeof *ids);
    for (int64_t i = 0; i < COUNT; i++)
        ids[i] = i < COUNT - 9 ? i : COUNT - i;
    embank_key_state state = {sizeof state, COUNT, .ids = ids};
    ASSERT_REFUSED(embank_set_key_state(engine, 0, &state), "id 9 is given twice");
    state.rows = COUNT - 9;
    ASSERT_OK(embank_set_key_state(engine, 0, &state));
    free(ids);
    ASSERT_OK(embank_destroy(engine));
}
