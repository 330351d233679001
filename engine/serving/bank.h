/* engine/serving/ holds read-only tables that come from an export, and looks batches up in them from many threads.
 * It owns the served rows, a keyed table's index, and the gate between lookups and deltas. It calls engine/checkpoint/
 * to verify and map exports, and kernels/serving.h for all work on rows. It uses no training engine. */
#ifndef EMBANK_ENGINE_SERVING_BANK_H
#define EMBANK_ENGINE_SERVING_BANK_H

#include "engine/serving/scratch.h"
#include "engine/serving/table.h"
#include "engine/tables/settings.h"

typedef struct eb_serving_bank {
    eb_device device;
    eb_settings settings;
    eb_mapped_export export; /* open on the CPU, whose tables lie in it */
    eb_serving_table *tables;
    eb_block descriptors; /* each table's `published` */
    eb_gate gate;
    eb_scratch_list scratch;
    pthread_mutex_t applying; /* held through a delta, which alone changes `tables` */
    size_t page_allowance;    /* CPU: for the copies that deltas make (see eb_take_room) */
    uint64_t generation;      /* these two change while the gate is closed */
    int64_t deltas;
} eb_serving_bank;

/* `bank` is zeroed but for its device. Close it even after a failure. */
embank_status eb_serving_bank_open(eb_serving_bank *bank, const char *folder);
void eb_serving_bank_close(eb_serving_bank *bank);

#endif
