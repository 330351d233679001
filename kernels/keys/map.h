/* A hash table from 64-bit ids to rows, for the host and the device. Every id is allowed, and zeroed memory is an empty
 * index.
 *
 * An id's hash chooses a bucket, which is one cache line of five entries. If that bucket is full, the id goes to the
 * next one with room, and each bucket that it passes counts it. A search so ends at the first bucket that no id has
 * passed. Dropping an id takes those counts back, which leaves no tombstone: an index that has seen many ids come and
 * go is searched as quickly as a new one.
 *
 * Many threads may add and drop different ids at once, or search at once, but not both. Which entry an id gets then
 * depends on timing, and no result depends on that. */
#ifndef EMBANK_KERNELS_KEYS_MAP_H
#define EMBANK_KERNELS_KEYS_MAP_H

#include "kernels/keys/atomic.h"
#include "kernels/model.h"

#define EB_BUCKET_ENTRIES 5

typedef struct __attribute__((aligned(16))) eb_bucket {
    int64_t ids[EB_BUCKET_ENTRIES];
    uint32_t rows[EB_BUCKET_ENTRIES]; /* the row plus one; 0 marks a free entry */
    uint32_t passed;                  /* the ids that found this bucket full, and lie in a later one */
} eb_bucket;

typedef struct eb_key_index {
    eb_bucket *buckets;
    uint32_t bucket_count;
    uint64_t salt; /* any value */
} eb_key_index;

/* The word must not be 0. */
EB_INLINE uint32_t eb_lowest_bit(uint32_t word) {
#ifdef __CUDA_ARCH__
    return __ffs((int)word) - 1;
#else
    return (uint32_t)__builtin_ctz(word);
#endif
}

/* Keeps half of the entries free, so that few ids pass a bucket. */
EB_INLINE uint32_t eb_buckets_for(uint32_t rows) {
    return (uint32_t)((uint64_t)rows * 2 / EB_BUCKET_ENTRIES) + 1;
}

/* Spreads the top half of a hash evenly over 0 to count - 1. */
EB_INLINE uint32_t eb_hash_below(uint64_t hash, uint32_t count) {
    return (uint32_t)((hash >> 32) * count >> 32);
}

/* Which of a table's shards holds an id. Checkpoints rest on this, so it must never change. */
EB_INLINE uint32_t eb_key_shard(int64_t id, uint32_t shards) {
    return eb_hash_below(eb_mix64(eb_mix64((uint64_t)id) + EB_GOLDEN_64), shards);
}

EB_INLINE uint32_t eb_home_bucket(const eb_key_index *index, int64_t id) {
    return eb_hash_below(eb_mix64((uint64_t)id + index->salt), index->bucket_count);
}

EB_INLINE void eb_fetch_bucket(const eb_key_index *index, int64_t id) {
    eb_fetch_ahead(&index->buckets[eb_home_bucket(index, id)]);
}

EB_INLINE uint32_t eb_next_bucket(const eb_key_index *index, uint32_t bucket) {
    return bucket + 1 == index->bucket_count ? 0 : bucket + 1;
}

/* Left to itself, the GPU's compiler reads a bucket in six loads. */
EB_INLINE eb_bucket eb_read_bucket(const eb_bucket *stored) {
#ifdef __CUDA_ARCH__
    const uint4 *from = (const uint4 *)stored;
    const uint4 quarters[] = {__ldca(from), __ldca(from + 1), __ldca(from + 2), __ldca(from + 3)};
    eb_bucket bucket;
    memcpy(&bucket, quarters, sizeof bucket);
    return bucket;
#else
    return *stored;
#endif
}

/* The id's row plus one, or 0 if this bucket does not have it. A free entry may still hold the id, but its row is 0. */
EB_INLINE uint32_t eb_search_bucket(const eb_bucket *bucket, int64_t id) {
    uint32_t found = 0;
    for (int entry = 0; entry < EB_BUCKET_ENTRIES; entry++)
        found |= bucket->rows[entry] & -(uint32_t)(bucket->ids[entry] == id);
    return found;
}

/* EB_NO_ROW if the id has none. */
EB_INLINE uint32_t eb_find_row(const eb_key_index *index, int64_t id) {
    uint32_t home = eb_home_bucket(index, id), at = home;
    for (;;) {
        const eb_bucket bucket = eb_read_bucket(&index->buckets[at]);
        const uint32_t found = eb_search_bucket(&bucket, id);
        at = eb_next_bucket(index, at);
        if ((found != 0) | (bucket.passed == 0) | (at == home))
            return found - 1;
    }
}

/* A bit for each entry whose row, plus one, is `stored`. */
EB_INLINE uint32_t eb_entries_with(const eb_bucket *bucket, uint32_t stored) {
    uint32_t entries = 0;
    for (int entry = 0; entry < EB_BUCKET_ENTRIES; entry++)
        entries |= (uint32_t)(eb_atomic_load(&bucket->rows[entry]) == stored) << entry;
    return entries;
}

/* The index must not hold the id yet, and must have been sized for at least as many rows as it will hold. */
EB_INLINE void eb_index_add(const eb_key_index *index, int64_t id, uint32_t row) {
    for (uint32_t at = eb_home_bucket(index, id);; at = eb_next_bucket(index, at)) {
        eb_bucket *bucket = &index->buckets[at];
        for (uint32_t vacant = eb_entries_with(bucket, 0); vacant; vacant &= vacant - 1) {
            const uint32_t entry = eb_lowest_bit(vacant);
            if (eb_atomic_replace(&bucket->rows[entry], 0, row + 1) == 0) {
                bucket->ids[entry] = id;
                return;
            }
        }
        eb_atomic_add(&bucket->passed, 1);
    }
}

/* The index must hold the id, with that row. */
EB_INLINE void eb_index_drop(const eb_key_index *index, int64_t id, uint32_t row) {
    for (uint32_t at = eb_home_bucket(index, id);; at = eb_next_bucket(index, at)) {
        eb_bucket *bucket = &index->buckets[at];
        const uint32_t holder = eb_entries_with(bucket, row + 1);
        if (holder) {
            eb_atomic_store(&bucket->rows[eb_lowest_bit(holder)], 0);
            return;
        }
        eb_atomic_add(&bucket->passed, UINT32_MAX);
    }
}

#endif
