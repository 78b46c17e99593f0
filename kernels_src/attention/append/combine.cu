// Finishes the tiles that an append kernel left in splits. There is a block for each slot of the
// workspace, and those of a tile's splits divide its rows among them.
//
// Every thread first waits for the append kernel, which has waited for the scheduling kernel. There
// is no shared memory and no barrier.
#include "attention/append/items.cuh"
#include "attention/splits.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kWarps = 8;

} // namespace

KERNEL_TRAITS(.op = "attention", .role = "append_combine", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kWarpLanes * kWarps,
              .blocks_per_sm = 3, .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(AttentionParams, 80) {
  ptx::griddep_launch_dependents();
  ptx::griddep_wait();
  ScheduleReader schedule(params);
  const Schedule totals = schedule.totals();
  if (int(blockIdx.x) >= totals.slots)
    return;
  const Item item = schedule.item_in_slot(totals, int(blockIdx.x));
  const int first = item.first_partial - (item.split << params.append.tile_shift);
  combine_rows(params, {item.splits, first, first, 1 << params.append.tile_shift}, item.rows,
               find_warp_index() * item.splits + item.split, kWarps * item.splits,
               [&](int row) { return locate_result(params, item, row); });
}
