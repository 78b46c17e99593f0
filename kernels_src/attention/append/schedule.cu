// Plans an append call on the device, from the lengths as they are at run time. It lists the
// requests that have work, those with the longest items first, and cuts tiles into splits where
// there are too few of them for the blocks. See items.cuh.
//
// It is one block. Each warp first rates one fineness of cutting, and then lists one class of
// requests. Two barriers publish the ratings and the sizes of the classes; neither is written
// twice. The append kernel may start early (PDL), but waits for this grid before it reads the
// schedule.
#include "attention/append/items.cuh"
#include "common/kernel.cuh"

namespace {

constexpr int kWarps = 8;

// In steps: to start and end an item; to store and read back a full tile's split.
constexpr float kItemCost = 1, kSplitCost = 1.5f;

// What one request asks for. It has no tiles if it belongs to the decode kernel.
struct Work {
  int tiles;
  float longest; // steps of a tile
  float mean;
  float fill; // of a tile with rows
};

struct Rating {
  float time;
  float density; // splits for each step of a tile
  float longest; // item
};

struct Counts {
  int items;
  int slots;
  int entries;
};

struct SharedStorage {
  Rating ratings[kWarps];
  Counts classes[kWarps];
};

DEVICE Work measure(const AttentionParams &params, int index) {
  if (index >= params.batch)
    return {};
  const Request request = read_request(params, index);
  if (request.queries <= params.queries.decode_limit)
    return {};
  const int tiles = tiles_per_head(params, request);
  const Item first = describe_tile(params, request, 0);
  const int last = describe_tile(params, request, tiles - 1).steps;
  return {tiles * params.append.kv_heads, float(max(max(first.steps, last), 1)),
          0.5f * float(max(first.steps + last, 1)),
          float(first.rows) * ptx::reciprocal(float(1 << params.append.tile_shift))};
}

// Hands `use` each request's index and work, 32 at a time. `own` is that of the lane's first.
template <class Use>
DEVICE void for_each_request(const AttentionParams &params, const Work &own, Use use) {
#pragma unroll 1
  for (int base = 0; base < params.batch; base += kWarpLanes)
    use(base + lane_index(), base == 0 ? own : measure(params, base + lane_index()));
}

DEVICE int splits_of(const Work &work, float density) {
  return max(int(work.longest * density), 1);
}

DEVICE float item_cost(const Work &work, float steps, int splits) {
  return steps * ptx::reciprocal(float(splits)) + kItemCost +
         (splits > 1 ? kSplitCost * work.fill : 0);
}

DEVICE float total(float value) {
  return sum_over_lanes(value, 1, kWarpLanes);
}

// Warp w aims at 0, 1/4, 1/2, 1, 1.5 and so on to 3 splits for each block. Items of equal length
// run in whole waves, and no call ends before its longest item.
DEVICE Rating rate(const AttentionParams &params, const Work &own, int warp) {
  float steps = 0;
  for_each_request(params, own, [&](int, const Work &work) {
    steps = fmaf(float(work.tiles), work.mean, steps);
  });
  const float blocks = float(params.append.blocks);
  const float aim = warp < 2 ? 0.25f * float(warp) : 0.5f * float(warp - 1);
  const float density = fminf(1.0001f * aim * blocks * ptx::reciprocal(fmaxf(total(steps), 1)), 1);

  float items = 0, slots = 0, cost = 0, longest = 0;
  for_each_request(params, own, [&](int, const Work &work) {
    const int splits = splits_of(work, density);
    const float count = float(work.tiles) * float(splits);
    items += count;
    slots += splits > 1 ? count : 0;
    cost = fmaf(count, item_cost(work, work.mean, splits), cost);
    longest = fmaxf(longest, item_cost(work, work.longest, splits));
  });
  items = fmaxf(total(items), 1);
  longest = max_over_lanes(longest, 1, kWarpLanes);
  const float waves = ceilf((items - 0.5f) * ptx::reciprocal(blocks));
  const float time = fmaxf(longest, waves * total(cost) * ptx::reciprocal(items));
  return {total(slots) <= float(params.append.slots) ? time : -minus_infinity(), density, longest};
}

// Class c has the requests whose items are about 2^-c of the longest. Adds them to `counts`, and
// writes their entries if `entries` is not null.
DEVICE void list_class(const AttentionParams &params, const Work &own, const Rating &cut, int warp,
                       Counts &counts, ScheduleEntry *entries) {
  for_each_request(params, own, [&](int index, const Work &work) {
    const int splits = splits_of(work, cut.density);
    const float share = item_cost(work, work.longest, splits) * ptx::reciprocal(cut.longest);
    const bool listed = work.tiles > 0 && min(int(-ptx::log2(share)), kWarps - 1) == warp;
    const u32 lanes = ptx::ballot(listed);
    if (lanes == 0)
      return;
    const int items = listed ? work.tiles * splits : 0, slots = splits > 1 ? items : 0;
    const int items_through = running_sum(items), slots_through = running_sum(slots);
    if (listed && entries != nullptr)
      entries[counts.entries + rank_among(lanes)] = {counts.items + items_through - items,
                                                     counts.slots + slots_through - slots, index,
                                                     splits};
    counts.items += from_lane(items_through, kWarpLanes - 1);
    counts.slots += from_lane(slots_through, kWarpLanes - 1);
    counts.entries += __popc(lanes);
  });
}

} // namespace

KERNEL_TRAITS(.op = "attention", .role = "schedule", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(AttentionParams), .threads = kWarpLanes * kWarps,
              .shared_bytes = sizeof(SharedStorage), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)

KERNEL_ENTRY(AttentionParams, 64) {
  await_previous_kernel();
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index();
  const Work own = measure(params, lane_index());
  const Rating rating = rate(params, own, warp);
  if (lane_index() == 0)
    shared.ratings[warp] = rating;
  ptx::sync_block();

  // A finer cut must win clearly, since the model leaves out the start of the combining kernel.
  Rating cut = shared.ratings[0];
#pragma unroll 1
  for (int i = 1; i < kWarps; ++i)
    cut = shared.ratings[i].time < 0.97f * cut.time ? shared.ratings[i] : cut;

  Counts counts = {};
  auto *entries = reinterpret_cast<ScheduleEntry *>(params.append.schedule + 1);
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
    list_class(params, own, cut, warp, counts, pass == 0 ? nullptr : entries);
    if (pass == 1)
      break;
    if (lane_index() == 0)
      shared.classes[warp] = counts;
    ptx::sync_block();
    counts = {};
#pragma unroll 1
    for (const Counts *before = shared.classes; before < shared.classes + warp; ++before)
      counts = {counts.items + before->items, counts.slots + before->slots,
                counts.entries + before->entries};
  }
  if (threadIdx.x == kWarps * kWarpLanes - 1)
    *params.append.schedule = {params.append.blocks, counts.items, counts.slots, counts.entries};
}
