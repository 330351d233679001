/* What a serving bank does with deltas: good ones, bad ones, and many. */
#include "tests/engine/serving/request.h"
#include "tests/support/scratch.h"

#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

static twin two_tables(int64_t ids) {
    return (twin){.tables = {{ids, 6, EMBANK_EXPORT_INT4}, {ids, 5, EMBANK_EXPORT_INT8, .keyed = true}},
                  .features = {{0, EMBANK_POOL_SUM, ABSENT}, {1, EMBANK_POOL_SUM, ABSENT}},
                  .table_count = 2,
                  .feature_count = 2};
}

static embank_serving_table_info table_info(const twin *both, int table) {
    embank_serving_table_info info = EMBANK_SERVING_TABLE_INFO_INIT;
    ASSERT_OK(embank_serving_describe_table(both->bank, table, &info));
    return info;
}

static void flip_last_byte(const char *pattern) {
    glob_t found;
    cr_assert(glob(scratch(pattern), 0, NULL, &found) == 0);
    FILE *file = fopen(found.gl_pathv[0], "r+b");
    cr_assert(file && fseek(file, -1, SEEK_END) == 0);
    int byte = fgetc(file);
    cr_assert(fseek(file, -1, SEEK_END) == 0 && fputc(byte ^ 1, file) != EOF && fclose(file) == 0);
    globfree(&found);
}

BACKEND_TEST(serving, a_refused_delta_leaves_the_bank_as_it_was) {
    twin foreign = two_tables(20), both = two_tables(20);
    twin_open(&foreign, device);
    twin_set(&foreign, 0, 3, 9);
    twin_export(&foreign, "foreign", true);
    twin_close(&foreign);
    twin_open(&both, device);
    twin_set(&both, 0, 3, 1);
    twin_export(&both, "first", true);
    twin_set(&both, 1, 3, 2);
    twin_export(&both, "second", true);
    both.tables[0].versions[3] = both.tables[1].versions[3] = 0;

    ASSERT_FAILS(embank_serving_apply(both.bank, scratch("second")), EMBANK_INVALID_ARGUMENT, "out of order");
    ASSERT_FAILS(embank_serving_apply(both.bank, scratch("foreign")), EMBANK_INVALID_ARGUMENT, "another export");
    ASSERT_FAILS(embank_serving_apply(both.bank, scratch("full")), EMBANK_INVALID_ARGUMENT, "a full export");
    ASSERT_FAILS(embank_serving_apply(both.bank, scratch("nothing")), EMBANK_IO_ERROR, "nothing");
    flip_last_byte("first/*.safetensors");
    ASSERT_FAILS(embank_serving_apply(both.bank, scratch("first")), EMBANK_DAMAGED, "checksum");
    check_every_id(&both, device);

    flip_last_byte("first/*.safetensors");
    ASSERT_OK(embank_serving_apply(both.bank, scratch("first")));
    ASSERT_FAILS(embank_serving_apply(both.bank, scratch("first")), EMBANK_INVALID_ARGUMENT, "applied already");
    ASSERT_OK(embank_serving_apply(both.bank, scratch("second")));
    both.tables[0].versions[3] = 1;
    both.tables[1].versions[3] = 2;
    check_every_id(&both, device);
    embank_serving_info info = EMBANK_SERVING_INFO_INIT;
    ASSERT_OK(embank_serving_describe(both.bank, &info));
    cr_assert(info.deltas == 2 && info.device == device);
    twin_close(&both);
}

BACKEND_TEST(serving, neither_a_delta_nor_a_new_export_changes_what_another_reader_has) {
    twin both = two_tables(200), other = two_tables(200);
    twin_open(&both, device);
    other.bank = open_bank(scratch("full"), device);
    ASSERT_OK(embank_serving_lookup_create(other.bank, NULL, 0, &other.lookup));
    int before[2][200];
    for (int t = 0; t < 2; t++) {
        other.tables[t].versions = before[t];
        for (int64_t number = 0; number < 200; number++) {
            before[t][number] = both.tables[t].versions[number];
            twin_set(&both, t, number, 1);
        }
    }
    ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
    ASSERT_OK(embank_serving_close(open_bank(scratch("full"), device))); /* its checksums still hold */
    twin_export(&both, "full", false);
    check_every_id(&other, device);
    check_every_id(&both, device);
    ASSERT_OK(embank_serving_close(other.bank));
    twin_close(&both);
}

/* The large deltas outgrow the index and the spare rows, and take the CPU several turns. */
BACKEND_TEST(serving, a_keyed_table_empties_and_grows) {
    enum { IDS = 30000 };
    twin both = two_tables(3);
    both.tables[1].ids = IDS;
    twin_open(&both, device);
    for (int version = 1; version <= 4; version++) {
        int64_t stored = (int64_t[]){0, 10, IDS, IDS / 2}[version - 1];
        for (int64_t number = 0; number < IDS; number++)
            if (number < stored || both.tables[1].versions[number] != ABSENT)
                twin_set(&both, 1, number, number < stored ? version : ABSENT);
        ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
        cr_assert_eq(table_info(&both, 1).rows, stored);
        check_every_id(&both, device);
        if (stored == 0) { /* go on from an export with no rows */
            ASSERT_OK(embank_serving_close(both.bank));
            both.bank = open_bank(twin_export(&both, "full", false), device);
            ASSERT_OK(embank_serving_lookup_create(both.bank, NULL, 0, &both.lookup));
            check_every_id(&both, device);
        }
    }
    twin_close(&both);
}

CPU_TEST(serving, deltas_take_memory_only_for_the_pages_that_they_change) {
    enum { IDS = 4096, ROWS = 65536, ROW_BYTES = 7, KEYED_ROW_BYTES = 13 };
    const int64_t page = sysconf(_SC_PAGESIZE);
    twin both = two_tables(IDS);
    both.tables[0].ballast = both.tables[1].ballast = ROWS - IDS;
    twin_open(&both, device);
    cr_assert(table_info(&both, 0).mapped_bytes == ROWS * ROW_BYTES && table_info(&both, 0).private_bytes == 0);
    const int64_t index_bytes = table_info(&both, 1).private_bytes;
    for (int version = 1; version <= 100; version++) {
        twin_set(&both, 0, 0, version);
        twin_set(&both, 0, IDS - 1, version);
        for (int64_t i = 0; i < 20; i++) {
            twin_set(&both, 1, version * 20 + i, version);
            twin_set(&both, 1, version * 20 + i - 20, ABSENT);
        }
        ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
        cr_assert(table_info(&both, 0).private_bytes >= page && table_info(&both, 0).private_bytes <= 4 * page);
    }
    cr_assert_leq(table_info(&both, 1).private_bytes, index_bytes + IDS * KEYED_ROW_BYTES + 2 * page);
    check_every_id(&both, device);
    twin_close(&both);
}

/* The two tables lie side by side in one file, so a page holds the last rows of one and the first rows of the other. */
CPU_TEST(serving, a_table_moves_to_a_whole_copy_slice_by_slice_and_its_neighbour_keeps_its_changes) {
    enum { IDS = 6000, DIM = 201, ROW_BYTES = DIM + 8, CHANGED = 3 };
    const int64_t page = sysconf(_SC_PAGESIZE), most_per_row = 8 * (page + ROW_BYTES) + 2 * page;
    for (int moving = 0; moving < 2; moving++) {
        twin both = two_tables(IDS);
        both.tables[0] = both.tables[1] = (twin_table){IDS, DIM, EMBANK_EXPORT_INT8};
        twin_open(&both, device);
        twin_set(&both, 0, IDS - 1, 1);
        twin_set(&both, 1, 0, 1);
        ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
        for (int version = 2; version < 50; version++) {
            const int64_t before = table_info(&both, moving).private_bytes;
            for (int64_t i = 0; i < CHANGED; i++) /* before the moved slices' end, and after it */
                twin_set(&both, moving, i * IDS / CHANGED + version * 37, version);
            ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
            cr_assert_leq(table_info(&both, moving).private_bytes, before + CHANGED * most_per_row);
            if (version % 8 == 0)
                check_every_id(&both, device);
        }
        const embank_serving_table_info moved = table_info(&both, moving);
        cr_assert(moved.mapped_bytes == 0 && table_info(&both, !moving).mapped_bytes > 0);
        cr_assert(moved.private_bytes >= IDS * ROW_BYTES && moved.private_bytes <= IDS * ROW_BYTES + 2 * page);
        twin_close(&both);
    }
}

CPU_TEST(serving, a_large_delta_moves_a_table_at_once) {
    enum { IDS = 3000, DIM = 201 };
    twin both = two_tables(IDS);
    both.tables[0] = (twin_table){IDS, DIM, EMBANK_EXPORT_INT8};
    twin_open(&both, device);
    for (int64_t number = 0; number < IDS; number += 7)
        twin_set(&both, 0, number, 1);
    ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
    cr_assert(table_info(&both, 0).mapped_bytes == 0 && table_info(&both, 0).private_bytes == IDS * (DIM + 8));
    check_every_id(&both, device);
    twin_close(&both);
}

/* An allocator must clear a block that it hands out again, and that takes all of the block's memory at once. */
CPU_TEST(serving, the_first_slice_takes_only_its_own_memory_in_a_process_that_has_freed_a_large_block) {
    enum { MEBIBYTE = 1 << 20, IDS = 800, ROWS = 6144, ROW_BYTES = 4096, BEFORE_THE_MOVE = 750 };
    twin both = two_tables(IDS);
    both.tables[0] = (twin_table){IDS, ROW_BYTES / 4, EMBANK_EXPORT_F32, .ballast = ROWS - IDS};
    twin_open(&both, device);
    for (int64_t number = 0; number < BEFORE_THE_MOVE; number++)
        twin_set(&both, 0, number, 1);
    ASSERT_OK(embank_serving_apply(both.bank, twin_export(&both, "delta", true)));
    for (int64_t number = BEFORE_THE_MOVE; number < IDS; number++)
        twin_set(&both, 0, number, 1);
    const char *delta = twin_export(&both, "delta", true);

    /* The C library comes to these settings by itself in a process that frees large blocks. */
    (void)mallopt(M_MMAP_THRESHOLD, 32 * MEBIBYTE);
    (void)mallopt(M_TRIM_THRESHOLD, 64 * MEBIBYTE);
    (void)malloc_trim(0);
    void *volatile block = malloc(30 * MEBIBYTE);
    free(block);

    const int64_t counted = table_info(&both, 0).private_bytes, resident = process_bytes("RssAnon");
    ASSERT_OK(embank_serving_apply(both.bank, delta));
    const int64_t growth = table_info(&both, 0).private_bytes - counted;
    cr_assert_gt(growth, 2 * MEBIBYTE);
    cr_assert_lt(process_bytes("RssAnon") - resident, growth + 6 * MEBIBYTE);
    check_every_id(&both, device);

    const int64_t reserved = process_bytes("VmData");
    ASSERT_OK(embank_serving_close(both.bank));
    both.bank = NULL;
    cr_assert_geq(reserved - process_bytes("VmData"), 2 * ROWS * ROW_BYTES - MEBIBYTE); /* the mapping and the copy */
    twin_close(&both);
}

CPU_TEST(serving, a_delta_is_refused_if_the_system_grants_no_private_pages) {
    twin both = two_tables(20);
    both.tables[0].ballast = 1 << 22;
    twin_open(&both, device);
    twin_set(&both, 0, 3, 1);
    const char *delta = twin_export(&both, "delta", true);
    struct rlimit usual;
    cr_assert(getrlimit(RLIMIT_DATA, &usual) == 0);
    cr_assert(setrlimit(RLIMIT_DATA, &(struct rlimit){(rlim_t)process_bytes("VmData") + (16 << 20), usual.rlim_max}) ==
              0);
    embank_status status = embank_serving_apply(both.bank, delta);
    cr_assert(setrlimit(RLIMIT_DATA, &usual) == 0);
    ASSERT_FAILS(status, EMBANK_OUT_OF_MEMORY, "cannot copy the pages");
    both.tables[0].versions[3] = 0;
    check_every_id(&both, device);
    ASSERT_OK(embank_serving_apply(both.bank, delta));
    both.tables[0].versions[3] = 1;
    check_every_id(&both, device);
    twin_close(&both);
}
