/* Blocks of a device's memory, and arenas: several arrays laid out in one block. */
#ifndef EMBANK_ENGINE_DEVICE_MEMORY_H
#define EMBANK_ENGINE_DEVICE_MEMORY_H

#include "engine/device/device.h"

#define EB_MEMORY_KINDS 3 /* the values of eb_memory */

typedef struct eb_block {
    void *data;
    size_t bytes;
    eb_memory memory;
} eb_block;

/* Refuses a request beyond the free memory of that kind. `what` ends "needed for". */
embank_status eb_check_room(const eb_device *device, eb_memory memory, size_t bytes, const char *what);
/* For memory that grows in steps too small for eb_check_room to ask about. `allowance` starts at 0, and is what remains
 * of the room that was last found. */
embank_status eb_take_room(const eb_device *device, eb_memory memory, size_t bytes, const char *what,
                           size_t *allowance);
/* Zeroed and aligned to 256 bytes. Nothing is allocated for 0 bytes. */
embank_status eb_allocate(const eb_device *device, eb_memory memory, size_t bytes, const char *what, eb_block *block);
void eb_release(const eb_device *device, eb_block *block);
/* Appends `bytes` to an arena of `total` bytes, on a 256-byte boundary, and returns their offset. The total saturates.
 */
size_t eb_append(size_t *total, size_t bytes);

static inline size_t eb_round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

#endif
