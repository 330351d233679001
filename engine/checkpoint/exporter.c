/* Each table becomes one tensor, so that a server can map it. The rank that holds a whole table writes it alone; the
 * ranks go through the divided tables together, and send each chunk of rows to the table's writer.
 *
 * A file's header gives the tensors' sizes, so a delta takes two passes. The first encodes and hashes every row, to
 * find those that changed. The second reads them again, and writes them. */
#include "engine/checkpoint/exporter.h"

#include "engine/checkpoint/encode.h"
#include "engine/checkpoint/export_options.h"
#include "optim/random.h"

#include <omp.h>

enum { MOST_THREADS = 8, ROWS_PER_THREAD = 256 };
/* The floats between two threads' scratch rows, so that they write to no cache line together, nor to neighbouring ones.
 */
enum { SCRATCH_GAP = 1024 };

typedef enum content { WEIGHTS, IDS, REMOVED_IDS } content;

typedef struct planned_tensor {
    int64_t table;
    content holds;
    int64_t alignment;
    bool divided;
} planned_tensor;

typedef struct delta_size {
    int64_t changed, removed;
} delta_size;

typedef struct exporting {
    const eb_row_source *source;
    eb_history *history;
    embank_export_options options;
    eb_reader memory;
    eb_meter meter;
    eb_draft draft;
    bool agreed_on_failure; /* a read of a divided table failed on all ranks, so none waits for this one's status */

    eb_ledger *ledgers;  /* by table, with `history`: they replace its own at the commit */
    eb_changes *changes; /* by table, for a delta */
    delta_size *sizes, *all_sizes;

    int threads;
    int64_t chunk_bytes;
    eb_block raw;            /* a chunk of rows as the source has them */
    char *encoded, *earlier; /* that chunk encoded, and the one before, which is written meanwhile */
    float *scratch;          /* a row for each thread */
    int64_t scratch_stride;
    int64_t *picks; /* the rows of the chunk that are wanted */
} exporting;

static eb_table_origin origin_of(const exporting *job, int64_t table) {
    return job->source->origins ? job->source->origins[table] : (eb_table_origin){0};
}

static bool writes(const exporting *job, int64_t table) {
    return origin_of(job, table).writer == job->source->ranks->comm.rank;
}

static const eb_saved_table *held(const exporting *job, int64_t table) {
    return &job->source->contents->tables[table];
}

static int64_t raw_row_bytes(const exporting *job, int64_t table) {
    return held(job, table)->dim * eb_dtype_size((eb_dtype)held(job, table)->dtype);
}

static int64_t encoded_row_bytes(const exporting *job, int64_t table) {
    const eb_saved_table *saved = &job->draft.manifest.tables[table];
    return (int64_t)eb_encoded_row_bytes((eb_encoding)saved->encoding, (size_t)saved->dim);
}

/* The room that a row needs in any of the buffers. */
static int64_t most_row_bytes(const exporting *job, int64_t table) {
    return eb_most(eb_most(raw_row_bytes(job, table), encoded_row_bytes(job, table)), sizeof(int64_t));
}

static embank_status read_rows(exporting *job, const eb_row_request *request) {
    embank_status status = job->source->read(job->source->context, request);
    job->agreed_on_failure = status != EMBANK_OK && origin_of(job, request->table).divided;
    return status;
}

static embank_status agree(const exporting *job, embank_status status) {
    return job->agreed_on_failure ? status : eb_agree(job->source->ranks, status);
}

/* The ids of a divided table can be read only by all ranks together, and the others do not know of the bad row. */
static embank_status refuse_row(exporting *job, int64_t table, int64_t row, eb_row_verdict verdict) {
    const eb_saved_table *saved = &job->draft.manifest.tables[table];
    const bool names_id = saved->keyed && !origin_of(job, table).divided;
    int64_t number = row;
    if (names_id)
        EB_TRY(read_rows(job, &(eb_row_request){table, row, 1, true, &number}));
    return EB_REFUSE("table \"%.200s\", %s %" PRId64 ": it is %s%s, so nothing was exported", saved->name,
                     names_id ? "the row of id" : "row", number,
                     verdict == EB_ROW_NOT_FINITE ? "not finite" : "too large for ",
                     verdict == EB_ROW_NOT_FINITE ? "" : eb_encoding_names[saved->encoding]);
}

/* Bytes that wait in `earlier`. There are none without a writer. */
typedef struct backlog {
    eb_writer *writer;
    int64_t bytes;
} backlog;

static embank_status write_backlog(const exporting *job, const backlog *waiting) {
    return waiting->writer ? eb_write(waiting->writer, job->earlier, (size_t)waiting->bytes) : EMBANK_OK;
}

/* Encodes the picked rows of the chunk, and notes their hashes. The calling thread first writes the backlog, and then
 * helps with the rows that are left. */
static embank_status encode_picks(exporting *job, int64_t table, int64_t first_row, int64_t count,
                                  const backlog *waiting) {
    const embank_table_config *config = &job->source->config->tables[table];
    const eb_encoder encoder = {(eb_dtype)config->dtype, (eb_encoding)job->draft.manifest.tables[table].encoding,
                                config->dim, config->max_norm, config->norm_type};
    const int64_t raw_bytes = raw_row_bytes(job, table), encoded_bytes = encoded_row_bytes(job, table);
    uint64_t *hashes = job->ledgers ? job->ledgers[table].hashes + first_row : NULL;
    int64_t first_bad = INT64_MAX; /* a row times 4, plus its verdict */
    embank_status written = EMBANK_OK;
#pragma omp parallel num_threads(job->threads) if (count > ROWS_PER_THREAD)
    {
        if (omp_get_thread_num() == 0)
            written = write_backlog(job, waiting);
        float *scratch = job->scratch + omp_get_thread_num() * job->scratch_stride;
#pragma omp for schedule(dynamic, ROWS_PER_THREAD) reduction(min : first_bad) nowait
        for (int64_t i = 0; i < count; i++) {
            int64_t row = job->picks[i];
            char *encoded = job->encoded + i * encoded_bytes;
            eb_row_verdict verdict = eb_encode_row(&encoder, (char *)job->raw.data + row * raw_bytes, scratch, encoded);
            if (verdict != EB_ROW_ENCODED)
                first_bad = eb_least(first_bad, row * 4 + verdict);
            else if (hashes)
                hashes[row] = XXH3_64bits(encoded, (size_t)encoded_bytes);
        }
    }
    EB_TRY(written);
    return first_bad == INT64_MAX ? EMBANK_OK
                                  : refuse_row(job, table, first_row + first_bad / 4, (eb_row_verdict)(first_bad % 4));
}

/* An ordinary table's ids are its row numbers. */
static void pick_ids(exporting *job, int64_t table, int64_t first_row, int64_t count) {
    const int64_t *ids = job->raw.data;
    int64_t *picked = (int64_t *)job->encoded, *noted = job->ledgers ? job->ledgers[table].ids : NULL;
    for (int64_t i = 0; i < count; i++) {
        int64_t row = job->picks[i];
        picked[i] = held(job, table)->keyed ? ids[row] : first_row + row;
        if (noted)
            noted[first_row + row] = ids[row];
    }
}

/* Goes through a table's rows or its ids. Without a `writer` it takes all, for the ledger alone. */
static embank_status pass_over(exporting *job, int64_t table, content holds, eb_writer *writer) {
    const eb_saved_table *whole = held(job, table);
    const bool *wanted = writer && job->changes ? job->changes[table].changed : NULL;
    const bool is_stored = holds == WEIGHTS || whole->keyed, mine = writes(job, table);
    const int64_t at_once = job->chunk_bytes / most_row_bytes(job, table);
    backlog waiting = {mine ? writer : NULL, 0};
    for (int64_t first = 0; first < whole->rows; first += at_once) {
        int64_t rows = eb_least(at_once, whole->rows - first), count = 0;
        for (int64_t row = 0; mine && row < rows; row++)
            if (!wanted || wanted[first + row])
                job->picks[count++] = row;
        if (is_stored && (count > 0 || origin_of(job, table).divided))
            EB_TRY(read_rows(job, &(eb_row_request){table, first, rows, holds == IDS, job->raw.data}));
        if (holds == WEIGHTS && mine) {
            EB_TRY(encode_picks(job, table, first, count, &waiting));
        } else {
            EB_TRY(write_backlog(job, &waiting));
            pick_ids(job, table, first, count);
        }
        char *spent = job->earlier;
        job->earlier = job->encoded;
        job->encoded = spent;
        waiting.bytes = count * (holds == WEIGHTS ? encoded_row_bytes(job, table) : (int64_t)sizeof(int64_t));
        if (holds == WEIGHTS)
            eb_advance(&job->meter, rows * raw_row_bytes(job, table));
    }
    return write_backlog(job, &waiting);
}

static bool takes_part(const exporting *job, int64_t table) {
    return writes(job, table) || origin_of(job, table).divided;
}

static embank_status find_changes_of(exporting *job, int64_t table) {
    EB_TRY(pass_over(job, table, WEIGHTS, NULL));
    if (held(job, table)->keyed)
        EB_TRY(pass_over(job, table, IDS, NULL));
    if (!writes(job, table))
        return EMBANK_OK;
    eb_changes *changes = &job->changes[table];
    EB_TRY(eb_compare_ledgers(&job->history->ledgers[table], &job->ledgers[table], changes));
    job->sizes[table] = (delta_size){changes->changed_count, changes->removed_count};
    return EMBANK_OK;
}

/* The whole tables come first, so that the ranks work on theirs at the same time. */
static embank_status find_changes(exporting *job) {
    for (int divided = 0; divided < 2; divided++)
        for (int64_t t = 0; t < job->draft.manifest.table_count; t++)
            if (takes_part(job, t) && origin_of(job, t).divided == divided)
                EB_TRY(find_changes_of(job, t));
    return EMBANK_OK;
}

static embank_status share_sizes(exporting *job) {
    eb_manifest *manifest = &job->draft.manifest;
    EB_TRY(
        eb_gather(job->source->ranks, job->sizes, (size_t)manifest->table_count * sizeof *job->sizes, job->all_sizes));
    for (int64_t t = 0; t < manifest->table_count; t++) {
        delta_size size = job->all_sizes[origin_of(job, t).writer * manifest->table_count + t];
        manifest->tables[t].rows = size.changed;
        manifest->tables[t].removed = size.removed;
    }
    return EMBANK_OK;
}

/* A tensor's size is a multiple of its alignment, so in falling order of that every tensor is aligned. */
static int compare_plans(const void *left, const void *right) {
    const planned_tensor *a = left, *b = right;
    int64_t difference = a->alignment != b->alignment ? b->alignment - a->alignment
                         : a->divided != b->divided   ? a->divided - b->divided
                         : a->table != b->table       ? a->table - b->table
                                                      : (int)a->holds - (int)b->holds;
    return (difference > 0) - (difference < 0);
}

static size_t plan_file(const exporting *job, int64_t file, planned_tensor *plans) {
    size_t count = 0;
    for (int64_t t = file * EB_TABLES_PER_FILE; t < eb_end_of_file(&job->draft, file); t++) {
        content last = job->changes ? REMOVED_IDS : held(job, t)->keyed ? IDS : WEIGHTS;
        for (content holds = WEIGHTS; holds <= last && takes_part(job, t); holds++) {
            int64_t bits =
                (holds == WEIGHTS ? encoded_row_bytes(job, t) : (int64_t)sizeof(int64_t)) | EB_DATA_ALIGNMENT;
            plans[count++] = (planned_tensor){t, holds, bits & -bits, origin_of(job, t).divided};
        }
    }
    qsort(plans, count, sizeof *plans, compare_plans);
    return count;
}

static embank_status describe(exporting *job, const planned_tensor *plan, eb_tensor *tensor) {
    const eb_saved_table *table = &job->draft.manifest.tables[plan->table];
    const eb_saved_part *parts[] = {[WEIGHTS] = table->parts, [IDS] = &eb_ids_part, [REMOVED_IDS] = &eb_removed_part};
    eb_piece range = {.rows = plan->holds == REMOVED_IDS ? table->removed : table->rows, .columns = table->dim};
    return eb_describe_part(&job->memory, table, parts[plan->holds], &range, tensor);
}

static embank_status write_tensors(exporting *job, const planned_tensor *plans, size_t count, eb_writer *writer) {
    for (const planned_tensor *plan = plans; plan < plans + count; plan++) {
        if (plan->holds != REMOVED_IDS) {
            EB_TRY(pass_over(job, plan->table, plan->holds, writer));
        } else if (writes(job, plan->table)) {
            const eb_changes *changes = &job->changes[plan->table];
            EB_TRY(eb_write(writer, changes->removed, (size_t)changes->removed_count * sizeof(int64_t)));
        }
    }
    return EMBANK_OK;
}

static embank_status write_file(exporting *job, int64_t file) {
    size_t most = 3 * (size_t)(eb_end_of_file(&job->draft, file) - file * EB_TABLES_PER_FILE), written = 0;
    planned_tensor *plans = eb_reader_alloc(&job->memory, most, sizeof *plans);
    eb_tensor *tensors = eb_reader_alloc(&job->memory, most, sizeof *tensors);
    EB_NEED(plans && tensors);
    size_t count = plan_file(job, file, plans);
    for (size_t i = 0; i < count; i++)
        if (writes(job, plans[i].table))
            EB_TRY(describe(job, &plans[i], &tensors[written++]));
    if (written == 0)
        return write_tensors(job, plans, count, NULL);
    eb_writer writer;
    EB_TRY(eb_draft_open_file(&job->draft, file, tensors, written, &writer));
    return eb_draft_close_file(&job->draft, file, &writer, write_tensors(job, plans, count, &writer));
}

static embank_status write_files(exporting *job) {
    for (int64_t file = 0; file < job->draft.file_count; file++)
        EB_TRY(write_file(job, file));
    return eb_draft_write_extras(&job->draft, &job->meter);
}

static embank_status allocate_buffers(exporting *job) {
    int asked = job->source->config->threads;
    job->threads = (int)eb_least(asked > 0 ? asked : omp_get_max_threads(), MOST_THREADS);
    for (int64_t t = 0; t < job->draft.manifest.table_count; t++) {
        int64_t whole = eb_most(held(job, t)->rows, 1) * most_row_bytes(job, t);
        job->chunk_bytes = eb_most(job->chunk_bytes, eb_least(whole, EB_EXPORT_CHUNK_BYTES));
        job->scratch_stride = eb_most(job->scratch_stride, held(job, t)->dim + SCRATCH_GAP);
    }
    EB_TRY(eb_allocate(job->source->device, EB_HOST_MEMORY, (size_t)job->chunk_bytes, "an export's buffer", &job->raw));
    job->earlier = eb_reader_alloc(&job->memory, (size_t)job->chunk_bytes, 1);
    job->encoded = eb_reader_alloc(&job->memory, (size_t)job->chunk_bytes, 1);
    job->picks = eb_reader_alloc(&job->memory, (size_t)job->chunk_bytes, 1);
    job->scratch = eb_reader_alloc(&job->memory, (size_t)(job->threads * job->scratch_stride), sizeof *job->scratch);
    return job->earlier && job->encoded && job->picks && job->scratch ? EMBANK_OK : EMBANK_OUT_OF_MEMORY;
}

static embank_status allocate_ledgers(exporting *job) {
    size_t count = (size_t)job->draft.manifest.table_count;
    EB_NEED(job->ledgers = eb_calloc(count, sizeof *job->ledgers, "tracking changes"));
    for (int64_t t = 0; t < (int64_t)count; t++) {
        job->ledgers[t].encoding = job->draft.manifest.tables[t].encoding;
        if (writes(job, t))
            EB_TRY(eb_ledger_allocate(&job->ledgers[t], held(job, t)->rows, held(job, t)->keyed));
    }
    if (!job->options.changes)
        return EMBANK_OK;
    job->changes = eb_reader_alloc(&job->memory, count, sizeof *job->changes);
    job->sizes = eb_reader_alloc(&job->memory, count, sizeof *job->sizes);
    job->all_sizes =
        eb_reader_alloc(&job->memory, count * (size_t)job->source->ranks->comm.world_size, sizeof *job->sizes);
    return job->changes && job->sizes && job->all_sizes ? EMBANK_OK : EMBANK_OUT_OF_MEMORY;
}

static embank_status prepare(exporting *job, const embank_export_options *options) {
    EB_TRY(eb_read_export_options(options, job->source->contents, job->history, &job->memory, &job->options,
                                  &job->draft.manifest, &job->draft.proposal));
    job->meter = (eb_meter){job->options.progress, job->options.context,
                            .total = job->source->bytes_to_open + eb_draft_extra_bytes(&job->draft)};
    for (int64_t t = 0; t < job->draft.manifest.table_count; t++)
        if (takes_part(job, t))
            job->meter.total += (1 + job->options.changes) * held(job, t)->rows * raw_row_bytes(job, t);
    EB_TRY(allocate_buffers(job));
    return job->history ? allocate_ledgers(job) : EMBANK_OK;
}

/* Ranks that differed in these would not read the divided tables in step. */
static embank_status compare_options(const exporting *job) {
    uint64_t hash = job->draft.manifest.parent;
    for (int64_t t = 0; t < job->draft.manifest.table_count; t++)
        hash = eb_mix64(hash + 1 + (uint64_t)job->draft.manifest.tables[t].encoding);
    int32_t odd_one = 0;
    EB_TRY(eb_find_dissenter(job->source->ranks, hash, &odd_one));
    return odd_one ? EB_REFUSE("rank %" PRId32 " asks for another kind of export than rank 0", odd_one) : EMBANK_OK;
}

static bool find_piece(const void *context, int64_t table, int32_t rank, eb_piece *piece) {
    const exporting *job = context;
    *piece = (eb_piece){.rows = job->draft.manifest.tables[table].rows, .columns = held(job, table)->dim};
    return origin_of(job, table).writer == rank;
}

static void remember(exporting *job) {
    eb_history *history = job->history;
    eb_ledgers_free(history->ledgers, history->ledger_count);
    history->ledgers = job->ledgers;
    history->ledger_count = job->draft.manifest.table_count;
    history->exported = job->draft.manifest.generation;
    history->exported_seed = job->draft.manifest.seed;
    job->ledgers = NULL;
}

static embank_status run(exporting *job, const char *path, embank_status prepared) {
    const eb_row_source *source = job->source;
    EB_TRY(eb_draft_begin(&job->draft, path, prepared));
    EB_TRY(compare_options(job));
    eb_advance(&job->meter, 0);
    if (source->open)
        EB_TRY(agree(job, source->open(source->context, &job->meter)));
    if (job->changes) {
        EB_TRY(agree(job, find_changes(job)));
        EB_TRY(share_sizes(job));
    }
    EB_TRY(agree(job, write_files(job)));
    EB_TRY(eb_draft_commit(&job->draft, source->config, find_piece, job));
    if (job->history)
        remember(job);
    return EMBANK_OK;
}

embank_status eb_write_export(const eb_row_source *source, const char *path, const embank_export_options *options,
                              eb_history *history, embank_status status) {
    exporting job = {.source = source, .history = history, .draft = EB_DRAFT_OF(source->ranks, &job.memory)};
    status = run(&job, path, status == EMBANK_OK ? prepare(&job, options) : status);
    eb_draft_end(&job.draft);
    for (int64_t t = 0; job.changes && t < job.draft.manifest.table_count; t++)
        eb_changes_free(&job.changes[t]);
    eb_ledgers_free(job.ledgers, job.draft.manifest.table_count);
    eb_release(source->device, &job.raw);
    eb_reader_free(&job.memory);
    return status;
}
