/* Which kernels a GPU can run, and how many blocks of one at a time. */
#pragma once

#include "table.h"

bool target_runs_on(const KernelTarget *target, int sm);

static inline bool row_fits(const KernelRow *row, const cubinet_device *device) {
  return row->shared_bytes <= device->shared_bytes_per_block;
}

/* Both of the above, with the reason if one fails. */
cubinet_status check_row_runs_on(const KernelRow *row, const cubinet_device *device);

/* The refusal for a GPU that no target of this build runs on. It says how to get one that does. */
cubinet_status refuse_gpu(int sm);

/* At least 1 for a row that fits. */
int resident_blocks(const KernelRow *row, const cubinet_device *device);
