/* An export whose rows come from an engine, on one rank or many. */
#include "base/arguments.h"
#include "engine/checkpoint/export_options.h"
#include "engine/checkpoint/exporter.h"
#include "engine/checkpoint/inventory.h"
#include "engine/checkpoint/streamer.h"

typedef struct reading {
    eb_inventory inventory;
    eb_reader memory;
    eb_table_origin *origins;
    eb_block outgoing, incoming; /* engine memory, for the chunks of divided tables */
    int64_t *send_bytes, *receive_bytes;
} reading;

/* A request's rows in terms of one part of the table. */
typedef struct chunk {
    const eb_saved_part *part;
    eb_piece range;
    int64_t element;
} chunk;

static chunk chunk_of(const reading *from, const eb_row_request *request) {
    const eb_saved_table *table = &from->inventory.manifest.tables[request->table];
    const eb_saved_part *part = request->ids ? eb_find_part(table, eb_ids_part.name) : &table->parts[0];
    return (chunk){part, {request->first_row, request->rows, 0, part->columns}, eb_element_bytes(part->dtype)};
}

/* What a rank holds of a chunk, and where its own piece starts. */
static eb_piece share_of(const reading *from, const eb_row_request *request, int32_t rank, int64_t *first_held) {
    eb_piece piece;
    if (!eb_stored_piece(&from->inventory, request->table, rank, &piece))
        return (eb_piece){0};
    piece.columns = request->ids ? 1 : piece.columns;
    *first_held = piece.first_row;
    chunk wanted = chunk_of(from, request);
    return eb_overlap(&piece, &wanted.range);
}

/* Copies this rank's share of a chunk to `to`, with no gaps. */
static embank_status copy_own(const reading *from, const eb_row_request *request, void *to, int64_t *bytes) {
    const eb_engine_state *engine = from->inventory.engine;
    int64_t first_held = 0;
    chunk wanted = chunk_of(from, request);
    eb_piece own = share_of(from, request, engine->ranks->comm.rank, &first_held);
    int64_t row_bytes = own.columns * wanted.element;
    *bytes = own.rows * row_bytes;
    if (*bytes == 0)
        return EMBANK_OK;
    embank_view view;
    EB_TRY(eb_stored_view(&from->inventory, request->table, wanted.part, &view));
    int64_t pitch = view.stride * wanted.element;
    return eb_copy_rows(engine->device, to, row_bytes, (char *)view.data + (own.first_row - first_held) * pitch, pitch,
                        row_bytes, own.rows);
}

static embank_status unpack(const reading *from, const eb_row_request *request) {
    const eb_engine_state *engine = from->inventory.engine;
    chunk wanted = chunk_of(from, request);
    const char *next = from->incoming.data;
    int64_t pitch = wanted.range.columns * wanted.element, first_held = 0;
    for (int32_t rank = 0; rank < engine->ranks->comm.world_size; next += from->receive_bytes[rank++]) {
        if (from->receive_bytes[rank] == 0)
            continue;
        eb_piece share = share_of(from, request, rank, &first_held);
        char *to =
            (char *)request->to + (share.first_row - request->first_row) * pitch + share.first_column * wanted.element;
        int64_t row_bytes = share.columns * wanted.element;
        EB_TRY(eb_copy_rows(engine->device, to, pitch, next, row_bytes, row_bytes, share.rows));
    }
    return EMBANK_OK;
}

static embank_status send_to_writer(reading *from, const eb_row_request *request) {
    const eb_engine_state *engine = from->inventory.engine;
    const int32_t writer = from->origins[request->table].writer;
    int64_t first_held = 0;
    for (int32_t rank = 0; rank < engine->ranks->comm.world_size; rank++) {
        eb_piece share =
            engine->ranks->comm.rank == writer ? share_of(from, request, rank, &first_held) : (eb_piece){0};
        from->receive_bytes[rank] = share.rows * share.columns * chunk_of(from, request).element;
        from->send_bytes[rank] = 0;
    }
    EB_TRY(eb_agree(engine->ranks, copy_own(from, request, from->outgoing.data, &from->send_bytes[writer])));
    const embank_comm *comm = &engine->ranks->comm;
    void *stream = engine->device->own_stream;
    EB_TRY(comm->all_to_all(comm->context, from->outgoing.data, from->send_bytes, from->incoming.data,
                            from->receive_bytes, stream));
    EB_TRY(comm->wait(comm->context, stream));
    return eb_agree(engine->ranks, unpack(from, request));
}

static embank_status read_rows(void *context, const eb_row_request *request) {
    reading *from = context;
    int64_t bytes = 0;
    return from->origins[request->table].divided ? send_to_writer(from, request)
                                                 : copy_own(from, request, request->to, &bytes);
}

/* The ranks take turns to write the divided tables, which spreads the ledgers of their rows. */
static embank_status choose_writers(reading *from) {
    const eb_engine_state *engine = from->inventory.engine;
    const int32_t ranks = engine->ranks->comm.world_size;
    int64_t divided = 0, most_bytes = 0;
    for (int64_t t = 0; t < from->inventory.manifest.table_count; t++) {
        eb_table_origin *origin = &from->origins[t];
        eb_piece piece;
        for (int32_t rank = 0, holders = 0; rank < ranks; rank++)
            if (eb_stored_piece(&from->inventory, t, rank, &piece))
                *origin = (eb_table_origin){rank, ++holders > 1};
        if (!origin->divided)
            continue;
        origin->writer = (int32_t)(divided++ % ranks);
        const eb_saved_table *table = &from->inventory.manifest.tables[t];
        most_bytes = eb_most(most_bytes, eb_least(table->rows * eb_most(table->dim, 1) * 8, EB_EXPORT_CHUNK_BYTES));
    }
    EB_TRY(eb_allocate(engine->device, EB_DEVICE_MEMORY, (size_t)most_bytes, "an export's buffer", &from->outgoing));
    return eb_allocate(engine->device, EB_DEVICE_MEMORY, (size_t)most_bytes, "an export's buffer", &from->incoming);
}

static embank_status prepare(reading *from) {
    const eb_engine_state *engine = from->inventory.engine;
    size_t ranks = (size_t)engine->ranks->comm.world_size;
    EB_NEED(from->origins = eb_reader_alloc(&from->memory, engine->tables->model.table_count, sizeof *from->origins));
    EB_NEED(from->send_bytes = eb_reader_alloc(&from->memory, ranks, sizeof(int64_t)));
    EB_NEED(from->receive_bytes = eb_reader_alloc(&from->memory, ranks, sizeof(int64_t)));
    EB_TRY(choose_writers(from));
    return eb_settle_tables(engine);
}

static eb_history *tracked_history(const eb_engine_state *engine) {
    return engine->settings->config.track_changes ? engine->history : NULL;
}

embank_status eb_export(const eb_engine_state *engine, const char *folder, const embank_export_options *options) {
    reading from = {.inventory = {.engine = engine}};
    embank_status status = eb_take_inventory(&from.inventory, &from.memory);
    if (status == EMBANK_OK)
        status = prepare(&from);
    eb_row_source source = {.ranks = engine->ranks,
                            .device = engine->device,
                            .config = &engine->settings->config,
                            .contents = &from.inventory.manifest,
                            .origins = from.origins,
                            .context = &from,
                            .read = read_rows};
    status = eb_write_export(&source, folder, options, tracked_history(engine), status);
    eb_release(engine->device, &from.outgoing);
    eb_release(engine->device, &from.incoming);
    eb_reader_free(&from.memory);
    return status;
}

static embank_status check_export(const eb_engine_state *engine, const char *path, const embank_export_options *given,
                                  eb_reader *memory) {
    eb_manifest contents, manifest;
    embank_export_options options;
    eb_proposal proposal;
    eb_standing standing;
    EB_TRY(eb_list_tables(engine, memory, &contents));
    EB_TRY(eb_read_export_options(given, &contents, tracked_history(engine), memory, &options, &manifest, &proposal));
    return eb_try_replacement(path, &proposal, memory, &standing);
}

embank_status eb_check_export(const eb_engine_state *engine, const char *folder, const embank_export_options *options) {
    eb_reader memory = {0};
    embank_status status = check_export(engine, folder, options, &memory);
    eb_reader_free(&memory);
    return status;
}
