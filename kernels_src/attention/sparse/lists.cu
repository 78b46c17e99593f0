// Makes the page table of one list (params.h). It drops the entries that name no key or one that
// the query does not see, and keeps the others in their order. A length beyond the table's room
// makes the result NaN.
//
// A block has a query and a list. In each round a thread has a run of adjacent keys, and shared
// memory the counts of the warps, between two barriers. The loads of a run go out together, and its
// items before the request's length is known.
#include "attention/sparse/params.h"
#include "common/kernel.cuh"
#include "common/kv/owner.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/streaming.cuh"

constexpr int kWarps = 16, kThreads = kWarps * kWarpLanes, kRun = 4;

KERNEL_TRAITS(.op = "attention", .role = "lists", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ListParams), .threads = kThreads,
              .shared_bytes = kWarps * sizeof(int), .blocks_per_sm = 3,
              .is_dependent_launch = ptx::kHasDependentLaunch)

class List {
public:
  bool is_lost = false;

  DEVICE List(const ListParams &params, int query)
      : params_(params),
        items_(reinterpret_cast<const u32 *>(row_address(params.lists, query, int(blockIdx.y)))) {
    const AttentionParams &call = params.call;
    if (threadIdx.x < u32(params.list_count + 31) / 32)
      ptx::prefetch_line(items_ + u32(32 * threadIdx.x));
    u32 items = params.list_count;
    ptx::load_ahead(items, reinterpret_cast<const u32 *>(params.list_lens) + query,
                    params.list_lens != nullptr);
    const int owner = params.has_requests ? owner_of_query(call, query) : 0;
    if (owner < 0)
      return;
    if (params.is_plain && call.k.page_table != nullptr &&
        i64(32 * threadIdx.x) * call.page_size.value < call.kv_room)
      ptx::prefetch_line(call.k.page_table + owner * call.page_table_stride +
                         u32(32 * threadIdx.x));
    if (params.has_requests) {
      const Request request = read_request(call, owner);
      const int own = query - request.first_query;
      is_lost = request.lost_keys != 0 || request.queries == 0;
      visible_ = is_lost ? Span{} : visible_keys(&call, &request, own, own);
      first_entry_ = request.first_entry;
      second_row_ = owner * params.second_table_stride;
    }
    if (params.dense_room != 0) {
      is_lost |= visible_.end - visible_.begin > params.dense_room;
      dense_ = min(visible_.end - visible_.begin, params.dense_room);
    }
    size_ = dense_ + clamped(int(items), 0, params.list_count) * int(params.block.value);
  }

  // With the keys that are seen anyway, which come first.
  DEVICE int size() const { return size_; }
  DEVICE bool is_dense(int number) const { return number < dense_; }

  // A page of ~0 drops the key. One that a table names outside its pool spoils the list.
  DEVICE void locate(TokenPlace (&places)[kRun], int first) {
    u32 items[kRun];
    bool exists[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      ptx::load_ahead(items[i] = ~0U, items_ + divide(first + i - dense_, params_.block),
                      !is_dense(first + i) && first + i < size_);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      is_lost |= int(items[i]) == CUBINET_SELECTED_LOST;
      exists[i] = look_up(places[i], key_of(int(items[i]), first + i), is_dense(first + i));
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const u32 pages = is_dense(first + i) ? params_.call.page_count : params_.page_count;
      is_lost |= exists[i] && places[i].page >= pages;
      places[i].page = exists[i] && places[i].page < pages ? places[i].page : ~0U;
    }
  }

private:
  // The key's position or slot, or -1.
  DEVICE int key_of(int item, int number) const {
    const u32 listed = number - dense_, block = params_.block.value;
    const i64 key = i64(item) * block + (listed - divide(listed, params_.block) * block);
    return is_dense(number)                 ? visible_.begin + number
           : item >= 0 && key <= 0x7fffffff ? int(key)
                                            : -1;
  }

  // Starts the read of the page id, and returns whether the key counts.
  DEVICE bool look_up(TokenPlace &place, int key, bool in_own_cache) const {
    const AttentionParams &call = params_.call;
    const bool is_slot = !in_own_cache && params_.has_slots;
    const bool is_second = !in_own_cache && params_.has_second_cache;
    const Divisor size = in_own_cache ? call.page_size : params_.page_size;
    const u32 entry = divide(key, size);
    const bool exists = is_slot     ? key >= 0 && entry < params_.page_count
                        : is_second ? key >= 0 && entry < params_.second_table_stride
                                    : key >= visible_.begin && key < visible_.end;
    const int *table = is_second ? params_.second_table : call.k.page_table;
    const i64 index = entry + (is_slot ? 0 : is_second ? second_row_ : first_entry_);
    place = {u32(index), key - entry * size.value};
    ptx::load_ahead(place.page, reinterpret_cast<const u32 *>(table) + index,
                    exists && !is_slot && table != nullptr);
    return exists;
  }

  const ListParams &params_;
  const u32 *items_;
  Span visible_ = {};
  i64 first_entry_ = 0, second_row_ = 0;
  int dense_ = 0, size_ = 0;
};

DEVICE u32 entry_of(const ListParams &params, const CacheParams &cache, TokenPlace place,
                    bool is_dense) {
  if (!params.gives_slots)
    return u32(place.offset(cache, int(blockIdx.y)) / ENTRY_BYTES);
  return is_dense || !params.has_second_cache
             ? place.page * params.first_page_size + place.token
             : (place.page * params.page_size.value + place.token) | IN_SECOND_CACHE;
}

// The kernels want the requests' queries evenly spaced.
DEVICE void copy_queries(const ListParams &params, int query, i64 list) {
  const AttentionParams &call = params.call;
  const int group = int(call.queries.q_per_kv.value), chunks = call.head_dim / 8;
  for (int i = int(threadIdx.x); i < group * chunks; i += kThreads)
    reinterpret_cast<uint4 *>(params.queries)[list * group * chunks + i] =
        reinterpret_cast<const uint4 *>(
            row_address(call.q, query, int(blockIdx.y) * group + i / chunks))[i % chunks];
}

DEVICE void make_table(const ListParams &params) {
  int *const counts = reinterpret_cast<int *>(ptx::shared_memory());
  const int query = int(blockIdx.x), warp = find_warp_index();
  const i64 own = i64(query) * gridDim.y + blockIdx.y;
  List list(params, query);
  if (params.queries != nullptr)
    copy_queries(params, query, own);
  int length = 0;
  for (int first = 0; first < list.size(); first += kRun * kThreads) {
    const int number = first + kRun * int(threadIdx.x);
    TokenPlace places[kRun];
    list.locate(places, number);
    int found = 0;
#pragma unroll
    for (const TokenPlace &place : places)
      found += place.page != ~0U;
    const int reached = running_sum(found);
    ptx::sync_block();
    if (lane_index() == kWarpLanes - 1)
      counts[warp] = reached;
    ptx::sync_block();
    const int of_warps = running_sum(lane_index() < kWarps ? counts[lane_index()] : 0);
    i64 at =
        own * params.room + length + from_lane(of_warps, warp) - counts[warp] + reached - found;
    length += from_lane(of_warps, kWarps - 1);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (places[i].page == ~0U)
        continue;
      params.k_tables[at] = entry_of(params, params.call.k, places[i], list.is_dense(number + i));
      if (params.v_tables != nullptr)
        params.v_tables[at] = entry_of(params, params.call.v, places[i], false);
      ++at;
    }
  }
  // A request that is too long still has its table read.
  const bool is_lost = ptx::sync_block_or(list.is_lost);
  for (int i = length + int(threadIdx.x); i < params.room && is_lost; i += kThreads) {
    params.k_tables[own * params.room + i] = 0;
    if (params.v_tables != nullptr)
      params.v_tables[own * params.room + i] = 0;
  }
  if (threadIdx.x == 0)
    params.lengths[own] = is_lost ? params.room + 1 : length;
}

// A short call is bound by its instructions, so the usual one has a copy without the options.
DEVICE ListParams knowing_plain(const ListParams &params) {
  ListParams known = params;
  known.call.has_options = ANY_OPTIONS;
  known.call.ranges = {.causal = params.call.ranges.causal};
  known.call.queries.tree_mask = nullptr;
  known.has_requests = known.is_plain = 1;
  known.has_slots = known.has_second_cache = known.dense_room = 0;
  known.page_size = params.call.page_size;
  known.page_count = params.call.page_count;
  known.v_tables = nullptr;
  return known;
}

KERNEL_ENTRY(ListParams, 40) {
  await_previous_kernel();
  if (params.is_plain)
    make_table(knowing_plain(params));
  else
    make_table(params);
}
