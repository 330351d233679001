/* A served lookup on the calling thread. It takes the ids a chunk at a time: it finds the chunk's rows, and then pools
 * them while it prefetches the rows ahead. A chunk may span features, so that a small batch waits for memory once, and
 * not once for each table. All its arrays are on the stack. */
#include "kernels/cpu/serving/lookup.h"

#include "kernels/cpu/cpu.h"
#include "kernels/cpu/serving/rows.h"

#define CHUNK_IDS 1024U
#define CHUNK_BAGS 512U
#define CHUNK_FEATURES 64U
#define SLAB_COLUMNS 512U

typedef struct call {
    const eb_served_kernels *kernels;
    const eb_served_lookup *lookup;
    const eb_batch *batch;
    const eb_matrix *output;
    bool has_bad_id;
    uint32_t prefetched; /* the rows of the ids before this position are on their way already */
} call;

/* The ids from `first` on. */
typedef struct chunk {
    uint32_t first;
    eb_found_row rows[CHUNK_IDS + EB_MOST_ROWS_AHEAD];
    float weights[CHUNK_IDS];
} chunk;

/* Neighbouring bags of one feature. */
typedef struct run {
    uint32_t feature, first_bag, end_bag;
    eb_misses misses;
} run;

static uint32_t offset_of(const call *c, uint32_t bag) {
    return (uint32_t)eb_load_integer(c->batch->offsets, c->batch->offset_dtype, bag);
}

static int64_t id_at(const call *c, uint32_t position) {
    return eb_load_integer(c->batch->indices, c->batch->index_dtype, position);
}

static const eb_served_table *table_of(const call *c, uint32_t feature) {
    return &c->lookup->tables[c->lookup->features[feature].table];
}

/* `dtype` is a constant. Each offset is compared with the one before, in a loop that the compiler can vectorize. */
EB_INLINE bool offsets_rise(const void *offsets, eb_dtype dtype, uint32_t bags) {
    uint32_t falls = 0;
    for (int64_t bag = 0; bag < bags; bag++)
        falls |= dtype == EB_I64 ? ((const int64_t *)offsets)[bag + 1] < ((const int64_t *)offsets)[bag]
                                 : ((const int32_t *)offsets)[bag + 1] < ((const int32_t *)offsets)[bag];
    return !falls;
}

static bool offsets_are_good(const eb_batch *batch, uint32_t bags) {
    const eb_dtype dtype = batch->offset_dtype;
    return bags == 0 || (eb_load_integer(batch->offsets, dtype, 0) >= 0 &&
                         eb_load_integer(batch->offsets, dtype, bags) <= batch->index_count &&
                         (dtype == EB_I64 ? offsets_rise(batch->offsets, EB_I64, bags)
                                          : offsets_rise(batch->offsets, EB_I32, bags)));
}

/* Finds the rows of one feature's ids, and starts the chunk's first rows on their way. */
static eb_misses find_rows(call *c, uint32_t feature, uint32_t begin, uint32_t end, chunk *found) {
    const eb_served_table *table = table_of(c, feature);
    eb_found_row *rows = found->rows + (begin - found->first);
    eb_misses misses = c->kernels->find(table, &c->lookup->features[feature], c->batch, begin, end, rows);
    c->has_bad_id |= misses.bad && !c->lookup->skip_bad_indices;
    uint32_t stop = eb_lesser(end, found->first + eb_served_rows_ahead(table, table->pitch));
    for (uint32_t at = eb_greater(begin, c->prefetched); at < stop; at++)
        eb_prefetch_row(rows[at - begin], eb_lesser(table->pitch, 8 * EB_CACHE_LINE));
    return misses;
}

/* The part of one of the batch's arrays that lies two chunks on. It may lie past the end, which a prefetch allows. */
static eb_later later_than(const chunk *found, const void *array, eb_dtype dtype) {
    const size_t size = eb_dtype_size(dtype);
    return (eb_later){(uintptr_t)array + ((size_t)found->first + (size_t)2 * CHUNK_IDS) * size, size};
}

/* Ends the chunk at `end`, and returns its weights as floats, or NULL. The kernels prefetch past the end, so the rows
 * that come next in `feature` go there. Any places left repeat a real address: prefetching a wrong one is slow. */
static const float *close_chunk(call *c, uint32_t feature, chunk *found, uint32_t end) {
    const eb_batch *batch = c->batch;
    const uint32_t next =
        eb_lesser(offset_of(c, (feature + 1) * batch->size) - end, eb_served_rows_ahead(table_of(c, feature), 1));
    eb_found_row *beyond = found->rows + (end - found->first);
    c->kernels->find(table_of(c, feature), &c->lookup->features[feature], batch, end, end + next, beyond);
    c->prefetched = end + next;
    for (uint32_t at = next; at < EB_MOST_ROWS_AHEAD; at++)
        beyond[at] = (eb_found_row)found;
    if (!batch->weights || batch->weight_dtype == EB_F32)
        return batch->weights ? (const float *)batch->weights + found->first : NULL;
    for (uint32_t at = found->first; at < end; at++)
        found->weights[at - found->first] = eb_load_f32(batch->weights, batch->weight_dtype, at);
    return found->weights;
}

/* Some columns of a bag that is pooled in parts. */
typedef struct slab {
    uint32_t first_column, columns, count; /* count: of the rows in `total` */
    bool takes_max;
    float total[SLAB_COLUMNS], part[SLAB_COLUMNS];
} slab;

static void join_part(slab *s, float weight, uint32_t count) {
    if (!s->takes_max)
        for (uint32_t column = 0; column < s->columns; column++)
            s->total[column] += weight * s->part[column];
    else if (count > 0)
        for (uint32_t column = 0; column < s->columns; column++)
            s->total[column] = s->count == 0 || s->part[column] > s->total[column] ? s->part[column] : s->total[column];
    s->count += count;
}

static void add_chunk(call *c, uint32_t feature, uint32_t begin, uint32_t end, slab *s) {
    const eb_served_table *table = table_of(c, feature);
    chunk found;
    found.first = begin;
    const eb_misses misses = find_rows(c, feature, begin, end, &found);
    const float *weights = close_chunk(c, feature, &found, end);
    c->kernels->pool(&(eb_found_bags){.table = table,
                                      .rows = found.rows,
                                      .weights = weights,
                                      .starts = (uint32_t[]){0, end - begin},
                                      .count = 1,
                                      .first_column = s->first_column,
                                      .end_column = s->first_column + s->columns,
                                      .pooling = s->takes_max ? EB_MAX : EB_SUM,
                                      .may_lack_rows = misses.bad || misses.unseen || misses.padding,
                                      .out = {s->part, SLAB_COLUMNS, EB_F32},
                                      .later_ids = later_than(&found, c->batch->indices, c->batch->index_dtype),
                                      .later_weights = later_than(&found, c->batch->weights, c->batch->weight_dtype)});
    uint32_t stored = 0;
    for (uint32_t at = 0; at < end - begin; at++)
        stored += found.rows[at] > EB_FOUND_UNSEEN;
    join_part(s, 1, stored);
    for (uint32_t at = 0; at < end - begin; at++) {
        if (found.rows[at] == EB_FOUND_UNSEEN) {
            c->kernels->unseen_row(table, id_at(c, begin + at), s->first_column, s->columns, s->part);
            join_part(s, weights ? weights[at] : 1, 1);
        }
    }
}

static eb_matrix output_of(const call *c, uint32_t feature, uint32_t bag, uint32_t column) {
    return eb_corner(c->output, bag - feature * c->batch->size, c->lookup->features[feature].column + column);
}

/* For a bag that is longer than a chunk, or has unseen ids. */
static __attribute__((noinline)) void pool_in_parts(call *c, uint32_t feature, uint32_t bag) {
    const eb_pooling pooling = c->lookup->features[feature].pooling;
    const uint32_t dim = table_of(c, feature)->dim, end = offset_of(c, bag + 1);
    slab s;
    s.takes_max = pooling == EB_MAX;
    for (s.first_column = 0; s.first_column < dim; s.first_column += SLAB_COLUMNS) {
        s.columns = eb_lesser(dim - s.first_column, SLAB_COLUMNS);
        s.count = 0;
        memset(s.total, 0, s.columns * sizeof(float));
        for (uint32_t begin = offset_of(c, bag); begin < end; begin += CHUNK_IDS)
            add_chunk(c, feature, begin, eb_lesser(begin + CHUNK_IDS, end), &s);
        for (uint32_t column = 0; pooling == EB_MEAN && s.count > 1 && column < s.columns; column++)
            s.total[column] /= (float)s.count;
        eb_matrix out = output_of(c, feature, bag, s.first_column);
        c->kernels->write(s.total, s.columns, &out);
    }
}

static bool holds_unseen(const eb_found_row *rows, uint32_t begin, uint32_t end) {
    while (begin < end && rows[begin] != EB_FOUND_UNSEEN)
        begin++;
    return begin < end;
}

/* `starts` begins with the run's first bag. */
static void pool_run(call *c, const run *r, const chunk *found, const float *weights, const uint32_t *starts) {
    const uint32_t count = r->end_bag - r->first_bag;
    const eb_served_table *table = table_of(c, r->feature);
    for (uint32_t first = 0, end; first < count; first = end + 1) {
        end = r->misses.unseen ? first : count;
        while (end < count && !holds_unseen(found->rows, starts[end], starts[end + 1]))
            end++;
        c->kernels->pool(
            &(eb_found_bags){.table = table,
                             .rows = found->rows,
                             .weights = weights,
                             .starts = starts + first,
                             .count = end - first,
                             .end_column = table->dim,
                             .pooling = c->lookup->features[r->feature].pooling,
                             .may_lack_rows = r->misses.bad || r->misses.padding,
                             .out = output_of(c, r->feature, r->first_bag + first, 0),
                             .later_ids = later_than(found, c->batch->indices, c->batch->index_dtype),
                             .later_weights = later_than(found, c->batch->weights, c->batch->weight_dtype)});
        if (end < count)
            pool_in_parts(c, r->feature, r->first_bag + end);
    }
}

/* Counts the bags from `first_bag` on that fit in a chunk, up to `most`, and notes where they start in it. `dtype` is a
 * constant. */
EB_INLINE uint32_t fill_chunk(const void *offsets, eb_dtype dtype, int64_t first_bag, uint32_t most, uint32_t *starts) {
    const int64_t first = eb_load_integer(offsets, dtype, first_bag);
    uint32_t count = 0;
    starts[0] = 0;
    while (count < most && (starts[count + 1] = (uint32_t)(eb_load_integer(offsets, dtype, first_bag + count + 1) -
                                                           first)) <= CHUNK_IDS)
        count++;
    return count;
}

/* Pools as many whole bags as fit in a chunk, or else one long bag. Returns the next bag. */
static uint32_t pool_chunk(call *c, uint32_t first_bag, uint32_t bags) {
    const uint32_t size = c->batch->size, first_feature = first_bag / size;
    const uint32_t features = eb_lesser(first_feature + CHUNK_FEATURES, c->lookup->feature_count);
    const uint32_t most = eb_lesser(eb_lesser(bags, features * size) - first_bag, CHUNK_BAGS);
    chunk found;
    uint32_t starts[CHUNK_BAGS + 1];
    const uint32_t count = c->batch->offset_dtype == EB_I64
                               ? fill_chunk(c->batch->offsets, EB_I64, first_bag, most, starts)
                               : fill_chunk(c->batch->offsets, EB_I32, first_bag, most, starts);
    found.first = offset_of(c, first_bag);
    if (count == 0) {
        pool_in_parts(c, first_feature, first_bag);
        return first_bag + 1;
    }
    run runs[CHUNK_FEATURES], *last = runs;
    for (uint32_t bag = first_bag, feature = first_feature; bag < first_bag + count; bag = last++->end_bag, feature++) {
        *last = (run){feature, bag, eb_lesser((feature + 1) * size, first_bag + count), {0}};
        last->misses = find_rows(c, feature, found.first + starts[bag - first_bag],
                                 found.first + starts[last->end_bag - first_bag], &found);
    }
    const float *weights = close_chunk(c, last[-1].feature, &found, found.first + starts[count]);
    for (const run *r = runs; r < last; r++)
        pool_run(c, r, &found, weights, starts + (r->first_bag - first_bag));
    return first_bag + count;
}

static void copy_unseen(const call *c, const eb_served_table *table, uint32_t position) {
    float values[SLAB_COLUMNS];
    for (uint32_t column = 0; column < table->dim; column += SLAB_COLUMNS) {
        uint32_t count = eb_lesser(table->dim - column, SLAB_COLUMNS);
        eb_matrix out = eb_corner(c->output, position, column);
        c->kernels->unseen_row(table, id_at(c, position), column, count, values);
        c->kernels->write(values, count, &out);
    }
}

static void copy_feature(call *c, uint32_t feature) {
    const eb_served_table *table = table_of(c, feature);
    const uint32_t begin = offset_of(c, feature * c->batch->size), end = offset_of(c, (feature + 1) * c->batch->size);
    chunk found;
    for (found.first = begin; found.first < end; found.first += CHUNK_IDS) {
        uint32_t count = eb_lesser(end - found.first, CHUNK_IDS);
        bool has_unseen = find_rows(c, feature, found.first, found.first + count, &found).unseen;
        close_chunk(c, feature, &found, found.first + count);
        eb_matrix out = eb_corner(c->output, found.first, 0), rest = eb_corner(c->output, 0, table->dim);
        c->kernels->copy(table, found.rows, count, &out);
        eb_zero_rows(&rest, found.first, found.first + count, c->lookup->width - table->dim);
        for (uint32_t at = 0; has_unseen && at < count; at++)
            if (found.rows[at] == EB_FOUND_UNSEEN)
                copy_unseen(c, table, found.first + at);
    }
}

static void copy_rows(call *c, uint32_t bags) {
    eb_zero_rows(c->output, 0, bags > 0 ? offset_of(c, 0) : 0, c->lookup->width);
    eb_zero_rows(c->output, bags > 0 ? offset_of(c, bags) : 0, c->batch->index_count, c->lookup->width);
    for (uint32_t feature = 0; bags > 0 && feature < c->lookup->feature_count; feature++)
        copy_feature(c, feature);
}

static const eb_served_kernels *kernels_for(const eb_device *device) {
    switch (device->capability) {
#ifdef __x86_64__
    case EB_CPU_AVX512:
        return eb_avx512_served_kernels();
    case EB_CPU_AVX2:
        return eb_avx2_served_kernels();
#endif
    default:
        return eb_portable_served_kernels();
    }
}

eb_error eb_cpu_look_up(const eb_device *device, const eb_served_lookup *lookup, const eb_batch *batch,
                        const eb_matrix *output, int32_t *faulted, __attribute__((unused)) void *stream) {
    call c = {kernels_for(device), lookup, batch, output, false, 0};
    const uint32_t bags = lookup->feature_count * batch->size;
    const bool good = offsets_are_good(batch, bags);
    if (good && !lookup->pooled)
        copy_rows(&c, bags);
    for (uint32_t bag = 0; good && lookup->pooled && bag < bags;)
        bag = pool_chunk(&c, bag, bags);
    if (faulted && (!good || c.has_bad_id))
        *faulted = 1;
    return NULL;
}
