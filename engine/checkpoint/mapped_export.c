#include "engine/checkpoint/mapped_export.h"

#include "engine/checkpoint/verify.h"

#include <omp.h>
#include <sys/mman.h>

/* One file of the export, mapped. */
typedef struct mapped_file {
    eb_file file;
    eb_tensor_index index;
    const char *data;
} mapped_file;

static embank_status find_data(const mapped_file *source, eb_tensor *tensor, size_t alignment, const void **data) {
    EB_TRY(eb_locate_tensor(&source->file, &source->index, tensor));
    if ((size_t)tensor->offset % alignment != 0)
        return EB_FAIL(EMBANK_DAMAGED, "%s is damaged: tensor \"%.200s\" is not aligned", source->file.path,
                       tensor->name);
    *data = tensor->bytes > 0 ? source->data + tensor->offset : NULL;
    return EMBANK_OK;
}

static embank_status find_part(eb_reader *memory, const mapped_file *source, const eb_saved_table *table,
                               const eb_saved_part *part, int64_t rows, const void **data) {
    eb_tensor tensor;
    EB_TRY(eb_describe_part(memory, table, part, &(eb_piece){.rows = rows, .columns = table->dim}, &tensor));
    return find_data(source, &tensor, (size_t)eb_element_bytes(part->dtype), data);
}

static embank_status find_table(eb_reader *memory, const mapped_file *source, const eb_saved_table *saved,
                                bool is_delta, eb_exported_table *table) {
    const eb_saved_part *weights = &saved->parts[0];
    *table = (eb_exported_table){.rows = saved->rows,
                                 .dim = saved->dim,
                                 .row_bytes = weights->columns * eb_element_bytes(weights->dtype),
                                 .dtype = saved->encoding,
                                 .keyed = saved->keyed,
                                 .removed_count = saved->removed};
    EB_TRY(find_part(memory, source, saved, weights, saved->rows, &table->weights));
    const void *ids = NULL, *removed = NULL;
    if (saved->keyed || is_delta)
        EB_TRY(find_part(memory, source, saved, &eb_ids_part, saved->rows, &ids));
    if (is_delta)
        EB_TRY(find_part(memory, source, saved, &eb_removed_part, saved->removed, &removed));
    table->ids = ids;
    table->removed = removed;
    return EMBANK_OK;
}

static embank_status verify(const eb_file *file, const eb_saved_file *saved) {
    return eb_verify_checksum(file, saved, omp_get_max_threads(), &(eb_meter){0});
}

static embank_status map_file(eb_mapped_export *mapped, const eb_manifest *manifest, const eb_saved_file *saved,
                              mapped_file *source) {
    size_t bytes = (size_t)source->file.bytes;
    EB_TRY(eb_read_tensor_index(&source->file, &mapped->memory, &source->index));
    /* A server may make the rows writable, and must then be charged only for the pages that it writes. */
    void *data = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, source->file.descriptor, 0);
    if (data == MAP_FAILED)
        return eb_io_failure("map", source->file.path);
    mapped->mappings[mapped->mapping_count++] = (eb_mapping){data, bytes};
    source->data = data;
    /* The checksum is taken by reading: through the mapping, a disk's error would be a signal and end the process. */
    EB_TRY(verify(&source->file, saved));
    for (int64_t p = 0; p < saved->piece_count; p++) {
        int64_t t = saved->pieces[p].table_index;
        EB_TRY(find_table(&mapped->memory, source, &manifest->tables[t], manifest->contents == EMBANK_HOLDS_DELTA,
                          &mapped->tables[t]));
    }
    return EMBANK_OK;
}

/* The extras are verified too: a server must not take new rows whose dense model it then cannot read. */
static embank_status map_files(eb_mapped_export *mapped, const eb_folder *folder, const eb_manifest *manifest) {
    for (const eb_saved_file *saved = manifest->files; saved < manifest->files + manifest->file_count; saved++) {
        mapped_file source;
        EB_TRY(eb_open_saved(folder, saved, &source.file));
        embank_status status =
            saved->piece_count > 0 ? map_file(mapped, manifest, saved, &source) : verify(&source.file, saved);
        eb_file_close(&source.file);
        EB_TRY(status);
    }
    return EMBANK_OK;
}

/* A lookup trusts a delta's row numbers. */
static bool fits(const eb_exported_table *table, const embank_table_config *config, bool is_delta) {
    if (table->keyed || !is_delta)
        return true;
    for (int64_t i = 0; i < table->rows; i++)
        if (table->ids[i] < (i > 0 ? table->ids[i - 1] + 1 : 0) || table->ids[i] >= config->rows)
            return false;
    return table->removed_count == 0;
}

static embank_status open_in(const eb_folder *folder, eb_mapped_export *mapped) {
    eb_manifest manifest;
    EB_TRY(eb_manifest_read(folder, &mapped->memory, &manifest, &mapped->document));
    if (manifest.contents == EMBANK_HOLDS_CHECKPOINT)
        return EB_REFUSE("%s holds a training checkpoint; export_checkpoint makes an export of it", folder->path.text);
    EB_TRY(embank_document_config(mapped->document, &mapped->config));
    mapped->generation = manifest.generation;
    mapped->parent = manifest.parent;
    EB_NEED(mapped->tables = eb_reader_alloc(&mapped->memory, (size_t)manifest.table_count, sizeof *mapped->tables));
    EB_NEED(mapped->mappings = eb_reader_alloc(&mapped->memory, (size_t)manifest.file_count, sizeof *mapped->mappings));
    EB_TRY(map_files(mapped, folder, &manifest));
    for (int64_t t = 0; t < manifest.table_count; t++)
        if (!fits(&mapped->tables[t], &mapped->config->tables[t], manifest.contents == EMBANK_HOLDS_DELTA))
            return EB_FAIL(EMBANK_DAMAGED, "%s is damaged: the rows of table \"%s\" do not fit its configuration",
                           folder->path.text, manifest.tables[t].name);
    return EMBANK_OK;
}

embank_status eb_mapped_export_open(const char *folder, eb_mapped_export *mapped) {
    *mapped = (eb_mapped_export){0};
    eb_folder opened;
    embank_status status = eb_folder_open_to_read(folder, &opened);
    if (status == EMBANK_OK)
        status = open_in(&opened, mapped);
    eb_folder_close(&opened);
    return status;
}

void eb_mapped_export_close(eb_mapped_export *mapped) {
    for (int64_t i = 0; i < mapped->mapping_count; i++)
        (void)munmap(mapped->mappings[i].data, mapped->mappings[i].bytes);
    (void)embank_document_destroy(mapped->document);
    eb_reader_free(&mapped->memory);
    *mapped = (eb_mapped_export){0};
}
