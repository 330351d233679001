/* Sums runs of rows. A block of columns stays in registers while a run's rows are added to it, in order. */
#ifndef EMBANK_KERNELS_CPU_ROWS_SUM_H
#define EMBANK_KERNELS_CPU_ROWS_SUM_H

#include "kernels/cpu/rows/vector.h"

#define BLOCK_VECTORS (LANES >= 8 ? 8 : 4)
#define MOST_ROWS_AHEAD 128
#define AHEAD_BYTES 16384
/* A row from a cache comes sooner, and more rows on their way would push each other out of the first-level one. */
#define CACHED_AHEAD_BYTES 4096
#define IDS_PER_LINE 8

/* Which options of eb_sources a loop is compiled for: none, only next_ids, only scales of the sums' type, or all. */
typedef enum sum_options { PLAIN, CACHED, SCALED, GENERAL } sum_options;

EB_INLINE sum_options options_of(const eb_sources *sources) {
    if (sources->mapped || sources->columns || sources->winners || !isinf(sources->limit))
        return GENERAL;
    if (sources->scales)
        return sources->scale_dtype == REAL_DTYPE ? SCALED : GENERAL;
    return sources->next_ids && sources->matrix.dtype == REAL_DTYPE && LANES > 4 ? CACHED : PLAIN;
}

/* How many rows ahead to prefetch, so that about the same number of cache lines is on its way. */
EB_INLINE uint32_t rows_ahead(size_t row_bytes, size_t ahead_bytes) {
    size_t rows = row_bytes ? ahead_bytes / row_bytes : 0;
    return rows < 8 ? 8 : rows > MOST_ROWS_AHEAD ? MOST_ROWS_AHEAD : (uint32_t)rows;
}

/* Some columns of a list of rows, which fill `vectors` vectors. That, `dtype` and `options` are constants. The fields
 * that every row needs are copied here, where the stores cannot alias them. */
typedef struct column_block {
    const eb_sources *sources;
    eb_dtype dtype;
    int vectors, last_lanes;
    sum_options options;
    uint32_t column;
    uint32_t first_odd; /* a row from this one up is skipped, or is a guest */
    const uint32_t *rows;
    size_t listed;
    const void *scales;
    eb_next_ids next;
    char *base;
    size_t pitch;
    size_t last_byte; /* of the columns, if they may reach into one more cache line than they fill; else 0 */
} column_block;

EB_INLINE column_block block_at(const eb_sources *sources, uint32_t column, eb_dtype dtype, int vectors,
                                sum_options options) {
    const size_t size = eb_dtype_size(dtype);
    column_block block = {.sources = sources,
                          .dtype = dtype,
                          .vectors = vectors,
                          .last_lanes = lanes_from(column + (vectors - 1) * LANES, sources->dim),
                          .options = options,
                          .column = column,
                          .first_odd = sources->guests ? EB_FIRST_GUEST : EB_SKIPPED,
                          .rows = sources->rows,
                          .listed = sources->listed,
                          .scales = sources->scales,
                          .base = eb_element(&sources->matrix, 0, column),
                          .pitch = sources->matrix.stride * size};
    if (options == CACHED) /* whose loop is better off without a test for last_byte */
        block.next = *sources->next_ids;
    else if (((uintptr_t)block.base | block.pitch) % EB_CACHE_LINE != 0)
        block.last_byte = ((vectors - 1) * LANES + block.last_lanes) * size - 1;
    return block;
}

EB_INLINE int lanes_in(const column_block *block, int v) {
    return v + 1 < block->vectors ? LANES : block->last_lanes;
}

EB_INLINE size_t bytes_of(const column_block *block) {
    return (size_t)eb_dtype_size(block->dtype) * block->vectors * LANES;
}

EB_INLINE void prefetch_columns(const column_block *block, size_t i) {
    uintptr_t row = (uintptr_t)block->base + block->rows[i] * block->pitch;
    if (block->options == GENERAL && block->sources->columns)
        row += (size_t)block->sources->columns[i] * eb_dtype_size(block->dtype);
    eb_prefetch(row, bytes_of(block));
    if (__builtin_expect(block->last_byte != 0, 0))
        eb_prefetch(row + block->last_byte, 1);
}

EB_INLINE vector keep_won(vector value, const uint32_t *winners, uint32_t position) {
    words won;
    memcpy(&won, winners, sizeof won);
    return (vector)((mask)value & __builtin_convertvector(won == position, mask));
}

EB_INLINE void add_source(const column_block *block, size_t i, vector *sums) {
    const eb_sources *sources = block->sources;
    const size_t size = eb_dtype_size(block->dtype);
    const bool general = block->options == GENERAL, scaled = general || block->options == SCALED;
    const char *row = (const char *)((uintptr_t)block->base + block->rows[i] * block->pitch); /* or no row at all */
    if (__builtin_expect(block->rows[i] >= block->first_odd, 0) || (general && sources->mapped)) {
        if (block->rows[i] & EB_SKIPPED)
            return;
        row = (const char *)eb_source_row(sources, block->rows[i]).data + block->column * size;
    }
    if (general && sources->columns)
        row += sources->columns[i] * size;
    real scale = 1;
    if (scaled && block->scales)
        scale = TYPED(eb_load)(block->scales, general ? sources->scale_dtype : REAL_DTYPE, (int64_t)i);
    const uint32_t *winners = general && sources->winners ? sources->winners[i] : NULL;
    UNROLLED for (int v = 0; v < block->vectors; v++) {
        vector value = load(row + size * v * LANES, block->dtype, lanes_in(block, v));
        if (general && !isinf(sources->limit))
            value = clamp(value, (real)sources->limit);
        if (winners)
            value = keep_won(value, winners + block->column + (size_t)v * LANES, sources->positions[i]);
        sums[v] += scaled ? value * scale : value;
    }
}

/* Sums the sources from `begin` to `end`, and prefetches those `ahead` of each. Rows from a cache come so quickly that
 * the loop's own tests show in the time, so it makes those once for a line of ids. Unrolling that loop is slower. */
EB_INLINE void sum_run(const column_block *block, size_t begin, size_t end, size_t ahead, vector *sums) {
    UNROLLED for (int v = 0; v < block->vectors; v++) sums[v] = (vector){0};
    size_t i = begin;
    for (; block->options == CACHED && i + IDS_PER_LINE <= end && i + IDS_PER_LINE + ahead <= block->listed;
         i += IDS_PER_LINE) {
        __builtin_prefetch((const void *)(block->next.ids + i * block->next.id_bytes), 0, 2);
        __builtin_prefetch((const void *)(block->next.checked + i * sizeof(uint32_t)), 0, 2);
        _Pragma("GCC unroll 1") for (size_t k = i; k < i + IDS_PER_LINE; k++) {
            prefetch_columns(block, k + ahead);
            add_source(block, k, sums);
        }
    }
    for (; i < end; i++) {
        if (__builtin_expect(i + ahead < block->listed, 1))
            prefetch_columns(block, i + ahead);
        add_source(block, i, sums);
    }
}

EB_INLINE void rescale_sums(const eb_runs *runs, size_t run, int vectors, vector *sums) {
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] *= (real)runs->factor;
    if (runs->divisors && runs->divisors[run] > 1) {
        UNROLLED for (int v = 0; v < vectors; v++) sums[v] /= (real)runs->divisors[run];
    }
}

EB_INLINE void store_sums(const column_block *block, char *out, eb_dtype dtype, const vector *sums) {
    UNROLLED for (int v = 0; v < block->vectors; v++)
        store(out + (size_t)eb_dtype_size(dtype) * v * LANES, dtype, lanes_in(block, v), sums[v]);
}

static __attribute__((noinline)) void store_converted(char *out, eb_dtype dtype, const vector *sums, uint32_t columns) {
    for (uint32_t column = 0; column < columns; column += LANES)
        store(out + (size_t)eb_dtype_size(dtype) * column, dtype, lanes_from(column, columns), sums[column / LANES]);
}

EB_INLINE void sum_block(const column_block block, const eb_runs *runs) {
    const uint32_t *starts = runs->starts;
    const eb_dtype out_dtype = runs->out.dtype;
    const size_t count = runs->count, out_pitch = runs->out.stride * eb_dtype_size(out_dtype);
    const size_t ahead = rows_ahead(bytes_of(&block), block.options == CACHED ? CACHED_AHEAD_BYTES : AHEAD_BYTES);
    const size_t sources = starts[count] - starts[0];
    /* The output is prefetched about as many sources ahead as the rows are. */
    const size_t out_ahead = (ahead * count / (sources > count ? sources : count + 1) + 2) * out_pitch;
    const bool rescales = runs->factor != 1 || runs->divisors;
    char *out = eb_element(&runs->out, 0, block.column);
    for (size_t i = starts[0]; i < starts[0] + ahead && i < block.listed && !runs->continues; i++)
        prefetch_columns(&block, i);
    for (size_t run = 0; run < count; run++, out += out_pitch) {
        vector sums[BLOCK_VECTORS];
        sum_run(&block, starts[run], starts[run + 1], ahead, sums);
        if (__builtin_expect(rescales, 0))
            rescale_sums(runs, run, block.vectors, sums);
        if (out_dtype == REAL_DTYPE) {
            eb_prefetch((uintptr_t)out + out_ahead, sizeof(vector) * block.vectors);
            store_sums(&block, out, REAL_DTYPE, sums);
            continue;
        }
        eb_prefetch((uintptr_t)out + out_ahead, sizeof(uint16_t) * LANES * block.vectors);
        if (block.dtype == EB_F16 && out_dtype == EB_F16 && block.options == PLAIN) {
            store_sums(&block, out, EB_F16, sums);
        } else {
            vector spilled[BLOCK_VECTORS];
            UNROLLED for (int v = 0; v < block.vectors; v++) spilled[v] = sums[v];
            store_converted(out, out_dtype, spilled, (block.vectors - 1) * LANES + block.last_lanes);
        }
    }
}

/* Takes the widest block that the remaining columns fill, again and again. */
EB_INLINE void sum_blocks(const eb_sources *sources, const eb_runs *runs, eb_dtype dtype, sum_options options) {
    for (uint32_t column = 0; column < sources->dim;) {
        uint32_t left = (sources->dim - column + LANES - 1) / LANES;
        if (left >= 8 && BLOCK_VECTORS == 8) {
            sum_block(block_at(sources, column, dtype, BLOCK_VECTORS, options), runs);
            column += 8 * LANES;
        } else if (left >= 4) {
            sum_block(block_at(sources, column, dtype, 4, options), runs);
            column += 4 * LANES;
        } else if (left >= 2) {
            sum_block(block_at(sources, column, dtype, 2, options), runs);
            column += 2 * LANES;
        } else {
            sum_block(block_at(sources, column, dtype, 1, options), runs);
            column += LANES;
        }
    }
}

/* Each is a function of its own because, in one with all their loops, the compiler keeps counters on the stack. */
#define DEFINE_SUM(name, dtype, options)                                                                               \
    static __attribute__((noinline, unused)) void name(const eb_sources *sources, const eb_runs *runs) {               \
        sum_blocks(sources, runs, dtype, options);                                                                     \
    }
DEFINE_SUM(sum_reals, REAL_DTYPE, PLAIN)
DEFINE_SUM(sum_cached_reals, REAL_DTYPE, CACHED)
DEFINE_SUM(sum_f16, EB_F16, PLAIN)
DEFINE_SUM(sum_bf16, EB_BF16, PLAIN)
DEFINE_SUM(sum_scaled_reals, REAL_DTYPE, SCALED)
DEFINE_SUM(sum_any_reals, REAL_DTYPE, GENERAL)
DEFINE_SUM(sum_any, sources->matrix.dtype, GENERAL)

static void sum(const eb_sources *sources, const eb_runs *runs) {
    const eb_dtype dtype = sources->matrix.dtype;
    const sum_options options = options_of(sources);
    if (dtype == REAL_DTYPE && options == PLAIN)
        sum_reals(sources, runs);
    else if (options == CACHED)
        sum_cached_reals(sources, runs);
    else if (dtype == REAL_DTYPE && options == SCALED && LANES > 4)
        sum_scaled_reals(sources, runs);
    else if (dtype == REAL_DTYPE)
        sum_any_reals(sources, runs);
    else if (dtype == EB_F16 && options == PLAIN && LANES > 4)
        sum_f16(sources, runs);
    else if (dtype == EB_BF16 && options == PLAIN && LANES > 4)
        sum_bf16(sources, runs);
    else
        sum_any(sources, runs);
}

#endif
