#include "engine/device/memory.h"

/* Asking how much is free costs more than a small allocation, which can simply fail. */
#define WORTH_ASKING_BYTES ((size_t)16 << 20)
/* Beyond any machine, and far enough from SIZE_MAX that sums cannot wrap. */
#define SATURATED_BYTES ((size_t)1 << 62)

static double mebibytes(size_t bytes) {
    return (double)bytes / (1 << 20);
}

static embank_status refuse(const eb_device *device, eb_memory memory, size_t bytes, size_t available,
                            const char *what) {
    static const char *const kinds[] = {"device", "managed", "host"};
    return EB_FAIL(EMBANK_OUT_OF_MEMORY,
                   "out of %s memory: %s%zu bytes (%.1f MiB) are needed for %s, and %.1f MiB are free",
                   kinds[eb_on_cpu(device) ? EB_HOST_MEMORY : memory], bytes >= SATURATED_BYTES ? "over " : "", bytes,
                   mebibytes(bytes), what, mebibytes(available));
}

static size_t free_bytes(const eb_device *device, eb_memory memory) {
    if (memory != EB_MANAGED_MEMORY)
        return device->backend->free_bytes(device, memory);
    return device->backend->free_bytes(device, EB_DEVICE_MEMORY) + device->backend->free_bytes(device, EB_HOST_MEMORY);
}

embank_status eb_check_room(const eb_device *device, eb_memory memory, size_t bytes, const char *what) {
    if (bytes < WORTH_ASKING_BYTES)
        return EMBANK_OK;
    size_t available = free_bytes(device, memory);
    return bytes <= available ? EMBANK_OK : refuse(device, memory, bytes, available, what);
}

embank_status eb_take_room(const eb_device *device, eb_memory memory, size_t bytes, const char *what,
                           size_t *allowance) {
    if (bytes > *allowance) {
        const size_t asked = bytes > WORTH_ASKING_BYTES ? bytes : WORTH_ASKING_BYTES;
        EB_TRY(eb_check_room(device, memory, asked, what));
        *allowance = asked;
    }
    *allowance -= bytes;
    return EMBANK_OK;
}

embank_status eb_allocate(const eb_device *device, eb_memory memory, size_t bytes, const char *what, eb_block *block) {
    *block = (eb_block){0};
    if (bytes == 0)
        return EMBANK_OK;
    EB_TRY(eb_check_room(device, memory, bytes, what));
    void *data = device->backend->allocate(device, memory, bytes);
    if (!data)
        return refuse(device, memory, bytes, free_bytes(device, memory), what);
    *block = (eb_block){.data = data, .bytes = bytes, .memory = memory};
    return EMBANK_OK;
}

void eb_release(const eb_device *device, eb_block *block) {
    if (block->data)
        device->backend->release(device, block->memory, block->data);
    *block = (eb_block){0};
}

size_t eb_append(size_t *total, size_t bytes) {
    size_t offset = eb_round_up(*total, 256);
    *total = bytes < SATURATED_BYTES - offset ? offset + bytes : SATURATED_BYTES;
    return offset;
}
