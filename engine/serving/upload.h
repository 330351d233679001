/* Copies an export's mapped rows to a GPU. A GPU reads pinned memory several times as fast as a mapping, so the rows go
 * through a pinned buffer, which a few threads fill. */
#ifndef EMBANK_ENGINE_SERVING_UPLOAD_H
#define EMBANK_ENGINE_SERVING_UPLOAD_H

#include "engine/serving/table.h"

/* Fills the storage of every table, which must be open. */
embank_status eb_upload_tables(const eb_device *device, const eb_serving_table *tables, const eb_mapped_export *export);

#endif
