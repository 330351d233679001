/* The keyed tables' table of functions. */
#include "kernels/cuda/keys/keys.cuh"
#include "kernels/cuda/launch.cuh"

namespace eb::keys {
namespace {

eb_error await(const eb_event *event) {
    return as_error(cudaEventSynchronize(static_cast<cudaEvent_t>(event->handle)));
}

} // namespace

const eb_key_kernels *kernels() {
    static const eb_key_kernels table = {grow, release, edit, await, find, settle, review};
    return &table;
}

} // namespace eb::keys
