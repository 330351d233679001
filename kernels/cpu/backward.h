/* The backward pipeline: group the wanted spans by row, sum each row's gradient, and hand the sums to an ending. */
#ifndef EMBANK_KERNELS_CPU_BACKWARD_H
#define EMBANK_KERNELS_CPU_BACKWARD_H

#include "kernels/cpu/workspace.h"

/* The most rows that an ending is given at once. */
#define EB_ENDING_ROWS 256U

typedef struct eb_backward eb_backward;
struct eb_backward {
    eb_workspace work;
    const eb_matrix *gradient;
    /* Threads call this side by side, with different rows. After eb_count_rows, `rank` is the first row's place among
     * its table's distinct rows. */
    void (*ending)(const eb_backward *backward, uint32_t segment, const eb_row_gradients *sums, uint32_t rank);
    /* If not NULL, it is offered the runs before they are summed, and returns whether it has summed and ended them. */
    bool (*shortcut)(const eb_backward *backward, uint32_t segment, const eb_sources *sources, const eb_runs *runs,
                     const uint32_t *rows);
    bool updates; /* the ending visits the table's rows, in any order, and has no use for `rank` */
    const void *context;
    eb_matrix packed; /* a thread's own copy of the gradient of the table at hand, if it has one */
};

/* Wants the tables that are not frozen. */
void eb_want_trainable(const eb_workspace *work);
/* Both follow eb_group_by_row. This gives each span and window the number of distinct rows that start before it. */
void eb_count_rows(const eb_workspace *work);
void eb_sum_rows(const eb_backward *backward);
/* Follows eb_list_occurrences, and hands over each occurrence by itself. All of a row's go to one thread. */
void eb_pass_occurrences(const eb_backward *backward);

#endif
