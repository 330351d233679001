/* Checks a batch's offsets and ids, and narrows them to 32 bits. The loops are plain C without branches, which the
 * compiler turns into vector instructions. */
#ifndef EMBANK_KERNELS_CPU_ROWS_CHECK_H
#define EMBANK_KERNELS_CPU_ROWS_CHECK_H

#include "kernels/cpu/rows/rows.h"

EB_INLINE uint32_t check_offsets_as(const eb_batch batch, eb_dtype dtype, size_t begin, size_t end, uint32_t *starts) {
    uint32_t longest = 0;
    for (size_t bag = begin; bag < end; bag++) {
        int64_t first = eb_load_integer(batch.offsets, dtype, (int64_t)bag);
        int64_t last = eb_load_integer(batch.offsets, dtype, (int64_t)bag + 1);
        uint32_t length = ((uint32_t)last - (uint32_t)first) | -(uint32_t)eb_is_bad_bag(&batch, first, last);
        starts[bag + 1] = (uint32_t)last;
        longest = length > longest ? length : longest;
    }
    return longest;
}

static uint32_t check_offsets(const eb_batch *batch, uint32_t begin, uint32_t end, uint32_t *starts) {
    return batch->offset_dtype == EB_I64 ? check_offsets_as(*batch, EB_I64, begin, end, starts)
                                         : check_offsets_as(*batch, EB_I32, begin, end, starts);
}

EB_INLINE uint32_t check_ids_as(const void *ids, eb_dtype dtype, size_t begin, size_t end, uint32_t limit,
                                uint32_t padding, uint32_t *rows) {
    uint32_t bad = 0;
    for (size_t position = begin; position < end; position++) {
        uint64_t id = (uint64_t)eb_load_integer(ids, dtype, (int64_t)position);
        uint32_t row = (uint32_t)id;
        bool outside = ((uint32_t)(id >> 32) != 0) | (row >= limit);
        rows[position] = row | (outside ? EB_NO_ROW : 0) | (row == padding ? EB_SKIPPED : 0);
        bad += outside;
    }
    return bad;
}

static uint32_t check_ids(const eb_batch *batch, uint32_t begin, uint32_t end, uint32_t limit, uint32_t padding,
                          uint32_t *rows) {
    return batch->index_dtype == EB_I64 ? check_ids_as(batch->indices, EB_I64, begin, end, limit, padding, rows)
                                        : check_ids_as(batch->indices, EB_I32, begin, end, limit, padding, rows);
}

#endif
