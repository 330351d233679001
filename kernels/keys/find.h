/* The work on one group of a batch before the forward, and on one position before the backward. Any number of threads
 * may do it at once, each on its own. */
#ifndef EMBANK_KERNELS_KEYS_FIND_H
#define EMBANK_KERNELS_KEYS_FIND_H

#include "kernels/keys/keys.h"

#define EB_MOST_USES 0x7fffffffU

/* What the positions of one feature have in common. */
typedef struct eb_key_reader {
    eb_key_index index; /* its buckets are NULL for an ordinary table */
    eb_row_history history;
    int64_t padding_id;
    uint32_t feature, table, padding, rows, now;
    bool counts, unseen_zeros;
} eb_key_reader;

/* The number of the batch that is being counted, as last_used has it. */
EB_INLINE uint32_t eb_batch_now(const eb_key_map *map) {
    return (uint32_t)map->counts.batches + 1;
}

EB_INLINE eb_key_reader eb_reader_of(const eb_key_job *job, uint32_t feature) {
    const eb_feature *read = &job->features[feature];
    const eb_table *table = &job->tables[read->table];
    const eb_key_map *map = &job->maps[read->table];
    eb_key_reader reader = {map->index,       map->history,      read->padding_id,
                            feature,          read->table,       read->padding,
                            table->rows,      eb_batch_now(map), job->counts && !table->frozen,
                            map->unseen_zeros};
    return reader;
}

EB_INLINE int64_t eb_raw_id(const eb_key_job *job, uint32_t position) {
    return eb_load_integer(job->batch.indices, job->batch.index_dtype, position);
}

EB_INLINE uint32_t eb_repeats(const eb_key_job *job, uint32_t position) {
    return job->batch.repeats ? job->batch.repeats[position] : 1;
}

EB_INLINE uint32_t eb_index_at(const eb_key_job *job, uint32_t position) {
    return (uint32_t)eb_load_integer(job->indices, job->index_dtype, position);
}

EB_INLINE void eb_set_index(const eb_key_job *job, uint32_t position, int64_t index) {
    if (job->index_dtype == EB_I64)
        ((int64_t *)job->indices)[position] = index;
    else
        ((int32_t *)job->indices)[position] = (int32_t)index;
}

/* Where a feature's ids begin, or for `feature_count` where the last one's end. Within the ids, even in a bad batch. */
EB_INLINE uint32_t eb_feature_begin(const eb_key_job *job, uint32_t feature) {
    const eb_batch *batch = &job->batch;
    int64_t offset = batch->size ? eb_load_integer(batch->offsets, batch->offset_dtype, feature * batch->size) : 0;
    return offset < 0 ? 0 : offset > batch->index_count ? batch->index_count : (uint32_t)offset;
}

/* The ordinary lookup reports bad input. It is looked for here too, because a bad batch must change nothing. */
EB_INLINE bool eb_is_good_bag(const eb_key_job *job, uint32_t bag) {
    int64_t begin = eb_load_integer(job->batch.offsets, job->batch.offset_dtype, bag);
    int64_t end = eb_load_integer(job->batch.offsets, job->batch.offset_dtype, bag + 1);
    return (begin >= 0) & (begin <= end) & (end <= job->batch.index_count);
}

EB_INLINE void eb_note_bad_input(const eb_key_job *job, uint32_t input) {
    eb_atomic_raise(&job->space.header->input, input);
    eb_atomic_raise(&job->space.header->veto, EB_VETO_BAD_INPUT);
}

EB_INLINE void eb_check_ordinary_id(const eb_key_job *job, const eb_key_reader *reader, int64_t id) {
    if ((uint64_t)id >= reader->rows && !job->skip_bad_indices)
        eb_note_bad_input(job, EB_BAD_IDS);
}

/* The count stops at EB_MOST_USES, in whatever order the threads come. */
EB_INLINE void eb_add_uses(uint32_t *uses, uint32_t more) {
    if (eb_atomic_add(uses, more) + more > EB_MOST_USES)
        eb_atomic_lower(uses, EB_MOST_USES);
}

EB_INLINE bool eb_is_padding_id(const eb_key_reader *reader, int64_t id) {
    return (reader->padding != EB_NO_ROW) & (id == reader->padding_id);
}

EB_INLINE bool eb_keeps_history(const eb_key_reader *reader) {
    return reader->counts && reader->history.width > 0;
}

/* A row's history is written at once, so that a good batch needs no second pass. The caller must list the note. Under
 * LFU one operation adds to the uses and reads both words, since each costs a GPU a request to its L2 cache. */
EB_INLINE eb_key_note eb_use_row(const eb_key_reader *reader, uint32_t row, uint32_t count) {
    uint32_t *last_used = eb_last_used(&reader->history, row), *uses = eb_uses_of(&reader->history, row);
    eb_key_note note = {reader->table, row, 0, uses ? count : 0};
    if (!uses) {
        note.last_used = eb_stamp(last_used, reader->now);
        return note;
    }
    const uint64_t before = eb_atomic_add_64((uint64_t *)last_used, (uint64_t)count << 32);
    note.last_used = (uint32_t)before;
    if (note.last_used != reader->now)
        eb_atomic_store(last_used, reader->now);
    if ((uint32_t)(before >> 32) + count > EB_MOST_USES)
        eb_atomic_lower(uses, EB_MOST_USES);
    return note;
}

/* What a missing group reads, unless settling gives its id a row. */
EB_INLINE uint32_t eb_guest_for(const eb_key_job *job, bool unseen_zeros, uint32_t leader) {
    return unseen_zeros ? EB_ZERO_GUEST : eb_padding_guest(job->feature_count) + leader;
}

/* Whether settling has work for the feature's misses. */
EB_INLINE bool eb_lists_misses(const eb_key_reader *reader) {
    return reader->counts || !reader->unseen_zeros;
}

EB_INLINE eb_key_miss eb_miss_of(const eb_key_reader *reader, int64_t id, uint32_t leader, uint32_t count) {
    eb_key_miss miss = {id,    (uint64_t)leader << 32 | reader->feature, leader,
                        count, reader->counts ? 0 : EB_NO_ROW,           EB_NO_ROW};
    return miss;
}

/* Before the review of any position: rows that were pending before the last step no longer hold anything back. */
EB_INLINE void eb_begin_holding(const eb_key_job *job, uint32_t segment) {
    uint32_t table = job->segments[segment].table;
    if (!job->tables[table].accumulated)
        job->maps[table].pending_age = 0;
}

EB_INLINE void eb_review_position(const eb_key_job *job, eb_key_review review, uint32_t feature, uint32_t position) {
    eb_key_map *map = &job->maps[job->features[feature].table];
    uint32_t row = eb_index_at(job, position);
    if (!map->index.buckets || row >= EB_FIRST_GUEST || job->space.header->vetoed)
        return;
    if (review.finds) {
        uint32_t then = job->space.intakes[job->features[feature].segment].forwards;
        row = eb_find_row(&map->index, eb_raw_id(job, position));
        /* An id that has been admitted again since the forward has started again, so this gradient is not its own. */
        bool lost = row == EB_NO_ROW || map->born[row] - (then + 1) <= map->forwards - then;
        eb_set_index(job, position, lost ? EB_ZERO_GUEST : row);
        if (lost)
            return;
    }
    if (review.holds && map->history.width > 0) {
        uint32_t age = (uint32_t)map->counts.batches - *eb_last_used(&map->history, row);
        if (age > eb_cached_load(&map->pending_age))
            eb_atomic_raise(&map->pending_age, age);
    }
}

#endif
