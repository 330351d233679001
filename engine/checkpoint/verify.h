/* Opens the files that a manifest lists, and checks them against it. */
#ifndef EMBANK_ENGINE_CHECKPOINT_VERIFY_H
#define EMBANK_ENGINE_CHECKPOINT_VERIFY_H

#include "engine/checkpoint/manifest.h"
#include "engine/checkpoint/meter.h"

/* Checks that it is there, with the manifest's size. */
embank_status eb_open_saved(const eb_folder *folder, const eb_saved_file *saved, eb_file *file);
/* Reads all of it. A user's `progress` must run on the user's thread, so a meter that has one goes with one thread. */
embank_status eb_verify_checksum(const eb_file *file, const eb_saved_file *saved, int threads, eb_meter *meter);
/* Finds the tensor that `wanted` describes, and fills in its offset. */
embank_status eb_locate_tensor(const eb_file *file, const eb_tensor_index *index, eb_tensor *wanted);

#endif
