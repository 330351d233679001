#include "engine/checkpoint/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Keeps the disk busy from the start, so that the final sync has little left to do. */
enum { WRITEBACK_BYTES = 8 << 20 };
/* Less would not pay for starting a thread. */
enum { HASHED_BYTES_PER_THREAD = 16 << 20 };
/* More would only wait for their turn to hash. */
enum { MOST_HASHING_THREADS = 6 };

embank_status eb_io_failure(const char *action, const char *path) {
    int cause = errno;
    eb_set_error("cannot %s %s: %s", action, path, strerror(cause));
    errno = cause;
    return EMBANK_IO_ERROR;
}

static embank_status open_file(const eb_folder *folder, const char *name, int flags, mode_t mode, eb_file *file) {
    if (snprintf(file->path, sizeof file->path, "%s%s%s", folder ? folder->path.text : "", folder ? "/" : "", name) < 0)
        file->path[0] = '\0';
    file->bytes = 0;
    file->descriptor = openat(folder ? folder->descriptor : AT_FDCWD, name, flags | O_CLOEXEC, mode);
    return file->descriptor >= 0 ? EMBANK_OK : eb_io_failure(flags & O_CREAT ? "create" : "open", file->path);
}

embank_status eb_file_open(const eb_folder *folder, const char *name, eb_file *file) {
    EB_TRY(open_file(folder, name, O_RDONLY | O_NONBLOCK, 0, file)); /* or a pipe would block */
    struct stat about;
    errno = 0;
    embank_status status = fstat(file->descriptor, &about) != 0 ? eb_io_failure("read", file->path)
                           : !S_ISREG(about.st_mode) ? EB_FAIL(EMBANK_IO_ERROR, "%s is not a regular file", file->path)
                                                     : EMBANK_OK;
    if (status == EMBANK_OK)
        file->bytes = about.st_size;
    else
        eb_file_close(file);
    return status;
}

/* Returns 0, or errno. A file that ends too soon is ENODATA. */
static int read_fully(int descriptor, int64_t offset, char *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(descriptor, data + done, bytes - done, offset + (int64_t)done);
        if (count > 0)
            done += (size_t)count;
        else if (count == 0 || errno != EINTR)
            return count == 0 ? ENODATA : errno;
    }
    return 0;
}

static int read_in_parts(int descriptor, int64_t offset, char *data, size_t bytes, size_t parts) {
    int cause = 0;
#pragma omp parallel for num_threads(parts) reduction(max : cause)
    for (size_t part = 0; part < parts; part++) {
        size_t start = bytes * part / parts, end = bytes * (part + 1) / parts;
        int own = read_fully(descriptor, offset + (int64_t)start, data + start, end - start);
        cause = own > cause ? own : cause;
    }
    return cause;
}

static embank_status status_of_read(const eb_file *file, int cause, int64_t end) {
    if (cause == ENODATA)
        return EB_FAIL(EMBANK_DAMAGED, "%s ends before byte %" PRId64, file->path, end);
    errno = cause;
    return cause ? eb_io_failure("read", file->path) : EMBANK_OK;
}

embank_status eb_file_read(const eb_file *file, int64_t offset, void *data, size_t bytes, int threads) {
    int cause = threads > 1 && bytes >= (size_t)threads * EB_SLICE_BYTES
                    ? read_in_parts(file->descriptor, offset, data, bytes, (size_t)threads)
                    : read_fully(file->descriptor, offset, data, bytes);
    return status_of_read(file, cause, offset + (int64_t)bytes);
}

/* Reading takes several times as long as hashing. So threads read slices side by side, and hash them in turn. */
typedef struct hashing {
    XXH3_state_t hash;
    const eb_file *file;
    eb_meter *meter;
    pthread_mutex_t lock;
    pthread_cond_t advanced;
    int64_t claimed, hashed; /* in bytes */
    int cause;
} hashing;

typedef struct slice_reader {
    hashing *job;
    char *slice;
    pthread_t thread;
} slice_reader;

static void *hash_slices(void *argument) {
    const slice_reader *self = argument;
    hashing *job = self->job;
    pthread_mutex_lock(&job->lock);
    while (job->cause == 0 && job->claimed < job->file->bytes) {
        const int64_t offset = job->claimed, bytes = eb_least(job->file->bytes - offset, EB_SLICE_BYTES);
        job->claimed += bytes;
        pthread_mutex_unlock(&job->lock);
        const int cause = read_fully(job->file->descriptor, offset, self->slice, (size_t)bytes);
        pthread_mutex_lock(&job->lock);
        while (job->hashed != offset)
            pthread_cond_wait(&job->advanced, &job->lock);
        job->cause = job->cause ? job->cause : cause;
        if (job->cause == 0) {
            pthread_mutex_unlock(&job->lock); /* it stays this thread's turn */
            eb_hash_add(&job->hash, self->slice, (size_t)bytes);
            eb_advance(job->meter, bytes);
            pthread_mutex_lock(&job->lock);
        }
        job->hashed += bytes;
        pthread_cond_broadcast(&job->advanced);
    }
    pthread_mutex_unlock(&job->lock);
    return NULL;
}

/* A server calls this for each delta. OpenMP would end the process if the system refused it a thread, so these are
 * plain threads, and those that start do all the work. */
embank_status eb_file_hash(const eb_file *file, int threads, eb_meter *meter, uint64_t *checksum) {
    threads = (int)eb_most(eb_least(eb_least(threads, MOST_HASHING_THREADS), file->bytes / HASHED_BYTES_PER_THREAD), 1);
    char *slices = eb_calloc((size_t)threads, (size_t)eb_least(file->bytes, EB_SLICE_BYTES), "checking a file");
    if (!slices)
        return EMBANK_OUT_OF_MEMORY;
    hashing job = {
        .file = file, .meter = meter, .lock = PTHREAD_MUTEX_INITIALIZER, .advanced = PTHREAD_COND_INITIALIZER};
    eb_hash_start(&job.hash);
    slice_reader readers[MOST_HASHING_THREADS] = {{.job = &job, .slice = slices}};
    int running = 1;
    for (; running < threads; running++) {
        readers[running] = (slice_reader){.job = &job, .slice = slices + (size_t)running * EB_SLICE_BYTES};
        if (pthread_create(&readers[running].thread, NULL, hash_slices, &readers[running]) != 0)
            break;
    }
    hash_slices(&readers[0]);
    while (--running > 0)
        pthread_join(readers[running].thread, NULL);
    pthread_cond_destroy(&job.advanced);
    pthread_mutex_destroy(&job.lock);
    free(slices);
    *checksum = XXH3_64bits_digest(&job.hash);
    return status_of_read(file, job.cause, file->bytes);
}

void eb_file_close(eb_file *file) {
    if (file->descriptor >= 0)
        (void)close(file->descriptor);
    file->descriptor = -1;
}

/* If the file cannot have the old group, its own group gets only what everyone had. Some file systems have no owners or
 * modes to set, so a failure is no error: the file is then as private as it was made. */
static void grant(int descriptor, const eb_access *access) {
    bool has_group = fchown(descriptor, access->user, access->group) == 0 || fchown(descriptor, -1, access->group) == 0;
    mode_t as_others = (access->mode & ~(mode_t)S_IRWXG) | (access->mode & S_IRWXO) << 3;
    (void)fchmod(descriptor, has_group ? access->mode : as_others);
}

embank_status eb_writer_open(const eb_folder *folder, const char *name, const eb_access *access, eb_writer *writer) {
    writer->started = 0;
    eb_hash_start(&writer->hash);
    EB_TRY(open_file(folder, name, O_WRONLY | O_CREAT | O_EXCL, access->given ? 0600 : 0666, &writer->file));
    if (access->given)
        grant(writer->file.descriptor, access);
    return EMBANK_OK;
}

static embank_status write_fully(eb_file *file, const char *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = write(file->descriptor, data + done, bytes - done);
        if (count < 0 && errno != EINTR)
            return eb_io_failure("write", file->path);
        done += count > 0 ? (size_t)count : 0;
    }
    file->bytes += (int64_t)bytes;
    return EMBANK_OK;
}

embank_status eb_write(eb_writer *writer, const void *data, size_t bytes) {
    eb_file *file = &writer->file;
    for (size_t done = 0; done < bytes; done += EB_SLICE_BYTES) {
        size_t count = bytes - done < EB_SLICE_BYTES ? bytes - done : EB_SLICE_BYTES;
        eb_hash_add(&writer->hash, (const char *)data + done, count);
        EB_TRY(write_fully(file, (const char *)data + done, count));
        if (file->bytes - writer->started >= WRITEBACK_BYTES) {
            (void)sync_file_range(file->descriptor, writer->started, WRITEBACK_BYTES, SYNC_FILE_RANGE_WRITE);
            writer->started += WRITEBACK_BYTES;
        }
    }
    return EMBANK_OK;
}

embank_status eb_writer_close(eb_writer *writer, embank_status status) {
    if (status == EMBANK_OK && fsync(writer->file.descriptor) != 0)
        status = eb_io_failure("write", writer->file.path);
    if (close(writer->file.descriptor) != 0 && status == EMBANK_OK)
        status = eb_io_failure("write", writer->file.path);
    return status;
}
