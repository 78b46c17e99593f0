#include "compatibility.h"

#include <string.h>

#include "device.h"
#include "status.h"

enum { OLDEST_SM = 80, SHARED_BYTES_RESERVED_PER_BLOCK = 1024 };

/* A cubin runs on the later minor versions of its major one, unless it is for one architecture.
 * Embedded GPUs are left out of that rule: reports on whether 8.7 runs sm_80 code conflict. */
bool target_runs_on(const KernelTarget *target, int sm) {
  if (sm == target->sm)
    return true;
  if (sm < target->sm || target->suffix == 'a')
    return false;
  const bool embedded = sm == 87 || sm == 88 || sm == 101 || target->sm == 87 || target->sm == 88;
  return target->is_ptx || (sm / 10 == target->sm / 10 && !embedded);
}

cubinet_status check_row_runs_on(const KernelRow *row, const cubinet_device *device) {
  if (!target_runs_on(&row->group->target, device->sm))
    return FAIL(CUBINET_UNSUPPORTED_DEVICE, "%s is built for sm_%s, which an sm_%d GPU cannot run",
                row->name, row->group->target.name, device->sm);
  if (!row_fits(row, device))
    return FAIL(CUBINET_UNSUPPORTED_DEVICE,
                "%s needs %d bytes of shared memory, and this GPU gives a block %d", row->name,
                row->shared_bytes, device->shared_bytes_per_block);
  return CUBINET_OK;
}

cubinet_status cubinet_kernel_runs_on(int32_t index, const cubinet_device *theirs) {
  const KernelRow *row = NULL;
  cubinet_device device;
  TRY(row_at(index, &row));
  TRY(read_device(theirs, &device));
  return check_row_runs_on(row, &device);
}

cubinet_status refuse_gpu(int sm) {
  if (sm < OLDEST_SM)
    return FAIL(CUBINET_UNSUPPORTED_DEVICE,
                "no kernel runs on sm_%d: cubinet needs a GPU of sm_%d (Ampere) or later", sm,
                OLDEST_SM);
  Phrase built = {0};
  const char *previous = "";
  for (int i = kernel_table.group_count - 1; i >= 0; --i) {
    const char *name = kernel_table.groups[i].target.name;
    if (strcmp(name, previous) != 0)
      phrase_add(&built, "%ssm_%s", *previous != '\0' ? ", " : "", name);
    previous = name;
  }
  return FAIL(CUBINET_UNSUPPORTED_DEVICE,
              "no kernel of this build runs on sm_%d: it holds %s. Rebuild with -DCUBINET_SMS=%d",
              sm, built.text, sm);
}

int resident_blocks(const KernelRow *row, const cubinet_device *device) {
  const int footprint = row->shared_bytes + SHARED_BYTES_RESERVED_PER_BLOCK;
  int blocks = row->blocks_per_sm;
  while (blocks > 1 && blocks * footprint > device->shared_bytes_per_sm)
    --blocks;
  return blocks;
}
