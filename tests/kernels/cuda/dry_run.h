/* A dry run of the CUDA back end, for machines with no GPU. The library's own objects are linked to a runtime that
 * records what it is asked and runs no kernel. It shows what the host code does, and nothing about results. */
#ifndef EMBANK_TESTS_KERNELS_CUDA_DRY_RUN_H
#define EMBANK_TESTS_KERNELS_CUDA_DRY_RUN_H

#include <stdbool.h>
#include <stdint.h>

enum { DRY_DEVICES = 2, DRY_PROCESSORS = 132, DRY_TEXT = 8192 };

typedef struct dry_run {
    /* Set by the test. */
    int64_t failing_call; /* counted from 1, among the calls that can fail; 0 for none */
    int device;           /* the current one */
    bool capturing;
    bool has_no_device; /* the thread has chosen none, and `device` means nothing */
    bool integrated;    /* the GPU shares the host's memory */
    bool has_no_driver;
    int count_error; /* what counting the cards gives, as a cudaError_t */

    int64_t calls, allocations, waits;
    int64_t calls_on[DRY_DEVICES];
    bool chosen[DRY_DEVICES]; /* choosing a device creates its context */
    int64_t held;             /* blocks, events and streams; it outlasts dry_restart */
    char kernels[DRY_TEXT];   /* the mangled name of each launch, and a newline */
    int last_sum_blocks;      /* in the grid of the last sum_tile_kernel */
} dry_run;

extern dry_run dry;
/* The occupancy of every kernel, which a test may set before it makes an engine. */
extern int dry_blocks_per_processor, dry_capability;

/* Clears the record and `failing_call`. */
void dry_restart(void);
/* How many launches since then had a name that matches this shell pattern. */
int dry_launches(const char *pattern);

/* The profiler ranges since the last call, as "outer(inner())". The first call must come before any engine. */
const char *dry_ranges(void);

#endif
