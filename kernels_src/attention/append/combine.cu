// Finishes the tiles that an append kernel left in pieces. There is a block for each slot of the
// workspace, and those of a tile's pieces divide its rows among them.
//
// Every thread first waits for the append kernel, which has waited for the scheduling kernel. There
// is no shared memory and no barrier.
#include "attention/append/items.cuh"
#include "attention/splits.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kWarps = 8;

} // namespace

KERNEL_TRAITS("attention", "append_combine",
              KERNEL_PORTABLE | (ptx::kHasDependentLaunch ? KERNEL_DEPENDENT_LAUNCH : 0),
              kWarps *kWarpLanes, 0, 3, sizeof(AttentionParams), {})

KERNEL_ENTRY(AttentionParams, 80) {
  ptx::await_previous_kernel();
  ScheduleReader schedule(params);
  const Schedule totals = schedule.totals();
  if (int(blockIdx.x) >= totals.slots)
    return;
  const Item item = schedule.item_in_slot(totals, int(blockIdx.x));
  const int first = item.first_partial - (item.piece << params.append.tile_shift);
  combine_rows(params, {item.pieces, first, first, 1 << params.append.tile_shift}, item.rows,
               find_warp_index() * item.pieces + item.piece, kWarps * item.pieces,
               [&](int row) { return locate_result(params, item, row); });
}
