/* An export whose rows come from a checkpoint's files, a chunk at a time. */
#include "base/arguments.h"
#include "engine/checkpoint/exporter.h"
#include "engine/checkpoint/verify.h"

#include <sys/stat.h>

/* Where one piece's tensors lie. */
typedef struct located_piece {
    struct located_piece *next; /* of the same table */
    const eb_saved_file *file;
    eb_piece range;
    int64_t weights_offset, ids_offset;
} located_piece;

typedef struct reading {
    eb_reader memory;
    eb_folder folder;
    eb_manifest manifest;
    embank_document *document;
    located_piece **pieces; /* by table */
    char *buffer;           /* for a chunk of a piece that has only some of the columns */
} reading;

static embank_status locate_part(reading *from, const eb_file *file, const eb_tensor_index *index,
                                 const eb_saved_piece *piece, const eb_saved_part *part, int64_t *offset) {
    eb_tensor tensor;
    EB_TRY(eb_describe_part(&from->memory, &from->manifest.tables[piece->table_index], part, &piece->range, &tensor));
    EB_TRY(eb_locate_tensor(file, index, &tensor));
    *offset = tensor.offset;
    return EMBANK_OK;
}

static embank_status locate_pieces(reading *from, const eb_file *file, const eb_saved_file *saved) {
    eb_tensor_index index;
    EB_TRY(eb_read_tensor_index(file, &from->memory, &index));
    located_piece *located = eb_reader_alloc(&from->memory, (size_t)saved->piece_count, sizeof *located);
    EB_NEED(located);
    for (int64_t p = 0; p < saved->piece_count; p++) {
        const eb_saved_piece *piece = &saved->pieces[p];
        const eb_saved_table *table = &from->manifest.tables[piece->table_index];
        located[p] = (located_piece){.next = from->pieces[piece->table_index], .file = saved, .range = piece->range};
        from->pieces[piece->table_index] = &located[p];
        EB_TRY(locate_part(from, file, &index, piece, &table->parts[0], &located[p].weights_offset));
        if (table->keyed)
            EB_TRY(locate_part(from, file, &index, piece, &eb_ids_part, &located[p].ids_offset));
    }
    return EMBANK_OK;
}

static embank_status verify_files(void *context, eb_meter *meter) {
    reading *from = context;
    for (int64_t f = 0; f < from->manifest.file_count; f++) {
        const eb_saved_file *saved = &from->manifest.files[f];
        if (saved->piece_count == 0)
            continue;
        eb_file file;
        EB_TRY(eb_open_saved(&from->folder, saved, &file));
        embank_status status = eb_verify_checksum(&file, saved, 1, meter);
        if (status == EMBANK_OK)
            status = locate_pieces(from, &file, saved);
        eb_file_close(&file);
        EB_TRY(status);
    }
    return EMBANK_OK;
}

static embank_status read_piece(const reading *from, const located_piece *piece, const eb_row_request *request) {
    const eb_saved_table *table = &from->manifest.tables[request->table];
    int64_t width = request->ids ? 1 : table->dim, element = request->ids ? 8 : eb_dtype_size((eb_dtype)table->dtype);
    eb_piece stored = piece->range, wanted = {request->first_row, request->rows, 0, width};
    stored.columns = request->ids ? 1 : stored.columns;
    eb_piece shared = eb_overlap(&stored, &wanted);
    if (shared.rows == 0)
        return EMBANK_OK;
    int64_t row_bytes = shared.columns * element;
    int64_t offset =
        (request->ids ? piece->ids_offset : piece->weights_offset) + (shared.first_row - stored.first_row) * row_bytes;
    char *to = (char *)request->to + ((shared.first_row - wanted.first_row) * width + shared.first_column) * element;
    bool is_whole = shared.columns == width;
    eb_file file;
    EB_TRY(eb_open_saved(&from->folder, piece->file, &file));
    embank_status status =
        eb_file_read(&file, offset, is_whole ? to : from->buffer, (size_t)(shared.rows * row_bytes), 1);
    eb_file_close(&file);
    for (int64_t row = 0; row < shared.rows && !is_whole; row++)
        memcpy(to + row * width * element, from->buffer + row * row_bytes, (size_t)row_bytes);
    return status;
}

static embank_status read_rows(void *context, const eb_row_request *request) {
    const reading *from = context;
    for (const located_piece *piece = from->pieces[request->table]; piece; piece = piece->next)
        EB_TRY(read_piece(from, piece, request));
    return EMBANK_OK;
}

static bool is_at(int descriptor, const char *folder, const char *name) {
    char path[FILENAME_MAX + 16];
    (void)snprintf(path, sizeof path, "%s/%s", folder, name);
    struct stat ours, theirs;
    return fstat(descriptor, &ours) == 0 && stat(path, &theirs) == 0 && ours.st_dev == theirs.st_dev &&
           ours.st_ino == theirs.st_ino;
}

/* The export would wait for ever for the lock that this call holds. */
static embank_status check_apart(const eb_folder *source, const char *folder) {
    eb_path path;
    EB_TRY(eb_read_path(folder, &path));
    if (is_at(source->descriptor, path.text, ".") || is_at(source->lock_file, path.text, EB_LOCK_NAME))
        return EB_REFUSE("%s is the checkpoint's own folder, or shares its files; export to another", path.text);
    return EMBANK_OK;
}

static embank_status open_checkpoint(reading *from, const char *checkpoint, const char *folder, eb_row_source *source) {
    EB_TRY(eb_folder_open_to_read(checkpoint, &from->folder));
    EB_TRY(check_apart(&from->folder, folder));
    EB_TRY(eb_manifest_read(&from->folder, &from->memory, &from->manifest, &from->document));
    if (from->manifest.contents != EMBANK_HOLDS_CHECKPOINT)
        return EB_REFUSE("%s holds %s, not a training checkpoint", from->folder.path.text,
                         eb_describe_contents(from->manifest.contents));
    for (int64_t f = 0; f < from->manifest.file_count; f++)
        source->bytes_to_open += from->manifest.files[f].piece_count > 0 ? from->manifest.files[f].bytes : 0;
    EB_NEED(from->pieces = eb_reader_alloc(&from->memory, (size_t)from->manifest.table_count, sizeof(located_piece *)));
    EB_NEED(from->buffer = eb_reader_alloc(&from->memory, EB_EXPORT_CHUNK_BYTES, 1));
    return embank_document_config(from->document, &source->config);
}

embank_status embank_export_checkpoint(const char *checkpoint, const char *folder,
                                       const embank_export_options *options) {
    int64_t messages[EB_RELAY_BYTES / sizeof(int64_t)];
    const eb_ranks alone = {.comm = {.world_size = 1}, .host_relay = (char *)messages};
    reading from = {0};
    eb_row_source source = {.ranks = &alone,
                            .device = &(eb_device){.backend = eb_cpu_backend()},
                            .contents = &from.manifest,
                            .context = &from,
                            .open = verify_files,
                            .read = read_rows};
    embank_status status =
        eb_write_export(&source, folder, options, NULL, open_checkpoint(&from, checkpoint, folder, &source));
    (void)embank_document_destroy(from.document);
    eb_folder_close(&from.folder);
    eb_reader_free(&from.memory);
    return status;
}
