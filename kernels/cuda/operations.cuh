/* The CUDA back end's kernels, as backend.h describes them. */
#pragma once

#include "kernels/backend.h"

#include <type_traits>

namespace eb {

#define EB_OPERATION(name) std::remove_pointer_t<decltype(eb_backend::name)> name

EB_OPERATION(capture_of);
EB_OPERATION(event_record);
EB_OPERATION(store);
EB_OPERATION(initialize);
EB_OPERATION(lookup_bytes);
EB_OPERATION(offsets_from_lengths);
EB_OPERATION(offsets_from_starts);
EB_OPERATION(forward);
EB_OPERATION(group);
EB_OPERATION(group_and_forward);
EB_OPERATION(weight_gradient);
EB_OPERATION(update_approximately);
EB_OPERATION(stage_gradient);
EB_OPERATION(update);
EB_OPERATION(write_gradient);
EB_OPERATION(accumulate);
EB_OPERATION(pending_bytes);
EB_OPERATION(pending_move);
EB_OPERATION(pending_norm);
EB_OPERATION(step);
EB_OPERATION(discard);

/* Each fills in its field of the device. */
eb_error find_pool_blocks(eb_device &device);
eb_error find_sum_blocks(eb_device &device);

eb_error set_up_sort(eb_device &device);

} // namespace eb
