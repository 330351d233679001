/* One regular file, read or written whole, with errors that name it. */
#ifndef EMBANK_ENGINE_CHECKPOINT_FILE_H
#define EMBANK_ENGINE_CHECKPOINT_FILE_H

#include "engine/checkpoint/folder.h"
#include "engine/checkpoint/hash.h"
#include "engine/checkpoint/meter.h"

#include <sys/types.h>

/* This much stays in the processor's cache between being checked, hashed, and read or written. */
#define EB_SLICE_BYTES (1 << 19)

static inline int64_t eb_least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t eb_most(int64_t a, int64_t b) {
    return a > b ? a : b;
}

typedef struct eb_file {
    char path[FILENAME_MAX]; /* for messages */
    int descriptor;
    int64_t bytes; /* its size, or what has been written */
} eb_file;

/* Fails with errno's text. `action` ends "cannot". */
embank_status eb_io_failure(const char *action, const char *path);

/* Opens `name` in `folder`, or with no folder any path. errno tells why it failed. */
embank_status eb_file_open(const eb_folder *folder, const char *name, eb_file *file);
/* A large read is shared among at most `threads`. */
embank_status eb_file_read(const eb_file *file, int64_t offset, void *data, size_t bytes, int threads);
/* Reads all of it, on at most `threads`. Any of them may call the meter's `progress`. */
embank_status eb_file_hash(const eb_file *file, int threads, eb_meter *meter, uint64_t *checksum);
void eb_file_close(eb_file *file);

typedef struct eb_writer {
    XXH3_state_t hash; /* of all that has been written */
    eb_file file;
    int64_t started; /* the bytes that the disk has been told to take */
} eb_writer;

/* Who may use a new file. Unless it is given, the process's umask decides. */
typedef struct eb_access {
    bool given;
    mode_t mode;
    uid_t user;
    gid_t group;
} eb_access;

/* Refuses a name that exists. */
embank_status eb_writer_open(const eb_folder *folder, const char *name, const eb_access *access, eb_writer *writer);
/* Nothing may change `data` meanwhile, or the hash would not be of the bytes written. */
embank_status eb_write(eb_writer *writer, const void *data, size_t bytes);
/* Closes the file and, if `status` is a success, makes it durable first. Returns the first failure. */
embank_status eb_writer_close(eb_writer *writer, embank_status status);

#endif
