#include "engine/checkpoint/verify.h"

#include <errno.h>

embank_status eb_open_saved(const eb_folder *folder, const eb_saved_file *saved, eb_file *file) {
    embank_status status = eb_file_open(folder, saved->name, file);
    if (status != EMBANK_OK)
        return errno == ENOENT ? EB_FAIL(EMBANK_DAMAGED, "%s is missing", file->path) : status;
    if (file->bytes == saved->bytes)
        return EMBANK_OK;
    eb_file_close(file);
    return EB_FAIL(EMBANK_DAMAGED, "%s is damaged: it has %" PRId64 " bytes, and was saved with %" PRId64, file->path,
                   file->bytes, saved->bytes);
}

embank_status eb_verify_checksum(const eb_file *file, const eb_saved_file *saved, int threads, eb_meter *meter) {
    uint64_t checksum = 0;
    EB_TRY(eb_file_hash(file, threads, meter, &checksum));
    if (checksum != saved->checksum)
        return EB_FAIL(EMBANK_DAMAGED, "%s is damaged: its bytes do not match their checksum", file->path);
    return EMBANK_OK;
}

embank_status eb_locate_tensor(const eb_file *file, const eb_tensor_index *index, eb_tensor *wanted) {
    const eb_tensor *found = eb_find_tensor(index, wanted->name);
    if (!found || strcmp(found->dtype, wanted->dtype) != 0 || found->rank != wanted->rank ||
        found->shape[0] != wanted->shape[0] || found->shape[1] != wanted->shape[1] || found->bytes != wanted->bytes)
        return EB_FAIL(EMBANK_DAMAGED, "%s is damaged: it does not hold tensor \"%s\" as the manifest describes it",
                       file->path, wanted->name);
    wanted->offset = found->offset;
    return EMBANK_OK;
}
