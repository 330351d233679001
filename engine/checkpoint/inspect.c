/* What can be read from a checkpoint with no engine. */
#include "base/arguments.h"
#include "engine/checkpoint/options.h"
#include "engine/checkpoint/verify.h"
#include "engine/tables/validate.h"

static embank_status read_manifest(const char *folder, embank_checkpoint_info *info, embank_document **document) {
    eb_folder opened;
    eb_reader memory = {0};
    eb_manifest manifest = {0};
    embank_status status = eb_folder_open_to_read(folder, &opened);
    if (status == EMBANK_OK)
        status = eb_manifest_read(&opened, &memory, &manifest, document);
    *info = (embank_checkpoint_info){sizeof *info, manifest.generation, manifest.parent, manifest.world_size,
                                     manifest.contents};
    eb_reader_free(&memory);
    eb_folder_close(&opened);
    return status;
}

embank_status embank_checkpoint_describe(const char *folder, embank_checkpoint_info *info) {
    embank_checkpoint_info found;
    EB_TRY(read_manifest(folder, &found, NULL));
    return eb_write_struct(info, &found, "info");
}

embank_status embank_checkpoint_config(const char *folder, embank_document **document) {
    EB_REQUIRE(document);
    *document = NULL;
    embank_checkpoint_info unused;
    return read_manifest(folder, &unused, document);
}

/* A checkpoint's file of extras, open and verified. */
typedef struct extras {
    eb_folder folder;
    eb_reader memory;
    eb_file file;
    eb_tensor_index index; /* empty if there is no such file */
} extras;

static embank_status open_extras(const char *folder, extras *opened) {
    *opened = (extras){.file = {.descriptor = -1}};
    EB_TRY(eb_folder_open_to_read(folder, &opened->folder));
    eb_manifest manifest;
    EB_TRY(eb_manifest_read(&opened->folder, &opened->memory, &manifest, NULL));
    const eb_saved_file *saved = eb_file_of_extras(&manifest);
    if (!saved)
        return EMBANK_OK;
    EB_TRY(eb_open_saved(&opened->folder, saved, &opened->file));
    EB_TRY(eb_verify_checksum(&opened->file, saved, 1, &(eb_meter){0}));
    return eb_read_tensor_index(&opened->file, &opened->memory, &opened->index);
}

static embank_status close_extras(extras *opened, embank_status status) {
    eb_file_close(&opened->file);
    eb_reader_free(&opened->memory);
    eb_folder_close(&opened->folder);
    return status;
}

embank_status embank_checkpoint_extra(const char *folder, const char *name, void *data, int64_t capacity,
                                      int64_t *bytes) {
    EB_REQUIRE(bytes);
    *bytes = -1;
    EB_TRY(eb_validate_name(name));
    EB_TRY(eb_check_range(capacity, 0, data ? INT64_MAX : 0, data ? "capacity" : "with no data, capacity"));
    extras opened;
    embank_status status = open_extras(folder, &opened);
    const eb_tensor *found = status == EMBANK_OK ? eb_find_extra(&opened.index, name) : NULL;
    if (found && found->bytes > 0 && found->bytes <= capacity)
        status = eb_file_read(&opened.file, found->offset, data, (size_t)found->bytes, 1);
    if (found && status == EMBANK_OK)
        *bytes = found->bytes;
    return close_extras(&opened, status);
}

embank_status embank_checkpoint_extra_sizes(const char *folder, const char *const *names, int64_t count,
                                            int64_t *bytes) {
    EB_TRY(eb_check_range(count, 0, EMBANK_MAX_EXTRAS, "the count of extras"));
    if (count == 0)
        return EMBANK_OK;
    EB_REQUIRE(names);
    EB_REQUIRE(bytes);
    for (int64_t i = 0; i < count; i++)
        EB_TRY(eb_validate_name(names[i]));
    extras opened;
    embank_status status = open_extras(folder, &opened);
    for (int64_t i = 0; status == EMBANK_OK && i < count; i++) {
        const eb_tensor *found = eb_find_extra(&opened.index, names[i]);
        bytes[i] = found ? found->bytes : -1;
    }
    return close_extras(&opened, status);
}
