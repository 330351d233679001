/* An engine, a serving bank that follows it, and a record of what each id should read.
 *
 * Every row is a function of its table, its id and a version number, and every export dtype holds it without loss. Its
 * values are small multiples of a half, so sums are exact in any order. */
#ifndef EMBANK_TESTS_ENGINE_SERVING_TWIN_H
#define EMBANK_TESTS_ENGINE_SERVING_TWIN_H

#include "tests/support/device.h"
#include "tests/support/random.h"

#include <embank/keys.h>
#include <embank/serving.h>

enum { MOST_TABLES = 5, MOST_FEATURES = 80, ABSENT = -1 };
#define UNSEEN_VALUE 3 /* the constant `init` of a keyed table */

typedef struct twin_table {
    int64_t ids, dim; /* the table's ids are id_of(table, 0) to id_of(table, ids - 1) */
    embank_export_dtype dtype;
    bool keyed, unseen_zeros;
    int64_t ballast; /* more rows, which nothing reads, so that the CPU does not copy the table whole */
    int *versions;   /* of each id's row, or ABSENT */
} twin_table;

typedef struct twin_feature {
    int table;
    embank_pooling pooling;
    int64_t padding; /* a number of one of the table's ids, or ABSENT */
} twin_feature;

typedef struct twin {
    twin_table tables[MOST_TABLES];
    twin_feature features[MOST_FEATURES];
    int table_count, feature_count;
    embank_bad_input on_bad_input;
    embank_engine *engine; /* on the CPU */
    embank_serving_bank *bank;
    embank_serving_lookup *lookup; /* of all features */
} twin;

/* A keyed table's ids are spread over all 64 bits, and include the extremes. */
int64_t id_of(const twin_table *table, int64_t number);
float row_value(const twin_table *table, int64_t number, int version, int64_t column);

/* Makes the engine that the tables and features describe, with version 0 of every row; a keyed table gets two in three.
 * Then exports it to the scratch folder "full", and serves that. */
void twin_open(twin *both, embank_device device);
void twin_close(twin *both);

/* Gives the engine this version of a row, or removes a keyed table's id. */
void twin_set(twin *both, int table, int64_t number, int version);
/* To a scratch folder, whose path it returns. */
const char *twin_export(const twin *both, const char *name, bool changes);
embank_serving_bank *open_bank(const char *folder, embank_device device);

/* A figure from /proc/self/status, such as "RssAnon". */
int64_t process_bytes(const char *name);

#endif
