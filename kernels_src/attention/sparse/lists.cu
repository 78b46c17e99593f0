// Makes the page table of one list (params.h). It drops the entries that name no key or one that
// the query does not see, and keeps the others in their order. A length beyond the table's room
// makes the result NaN.
//
// A block has a query and a list. In each round a thread has a run of adjacent keys, and shared
// memory the counts of the warps, between two barriers.
#include "attention/sparse/params.h"
#include "common/kernel.cuh"
#include "common/kv/owner.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpLanes, kRun = 8;

KERNEL_TRAITS(.op = "attention", .role = "lists", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ListParams), .threads = kThreads,
              .shared_bytes = kWarps * sizeof(int), .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)

class List {
public:
  bool is_lost = false;

  DEVICE List(const ListParams &params, int query) : params_(params) {
    const AttentionParams &call = params.call;
    const int owner = params.has_requests ? owner_of_query(call, query) : 0;
    if (owner < 0)
      return;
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
    items_ = reinterpret_cast<const int *>(row_address(params.lists, query, int(blockIdx.y)));
    const int items = params.list_lens != nullptr
                          ? clamped(ptx::load_fresh(params.list_lens + query), 0, params.list_count)
                          : params.list_count;
    size_ = dense_ + items * int(params.block.value);
  }

  // With the keys that are seen anyway, which come first.
  DEVICE int size() const { return size_; }
  DEVICE bool is_dense(int number) const { return number < dense_; }

  // The key's position or slot, or -1.
  DEVICE int key(int number) {
    if (number >= size_)
      return -1;
    if (is_dense(number))
      return visible_.begin + number;
    const u32 index = divide(number - dense_, params_.block), block = params_.block.value;
    const int item = ptx::load_fresh(items_ + index);
    is_lost |= item == CUBINET_SELECTED_LOST;
    const i64 key = i64(item) * block + (number - dense_ - index * block);
    return item >= 0 && key <= 0x7fffffff ? int(key) : -1;
  }

  // A page of ~0 drops the key. One that a table names outside its pool spoils the list.
  DEVICE TokenPlace locate(int key, bool in_own_cache) {
    const AttentionParams &call = params_.call;
    const u32 entry = divide(key, params_.page_size);
    TokenPlace place = {entry, key - entry * params_.page_size.value};
    bool exists = key >= 0;
    if (!in_own_cache && params_.has_slots)
      return exists && entry < params_.page_count ? place : TokenPlace{~0U};
    if (in_own_cache || !params_.has_second_cache) {
      exists = key >= visible_.begin && key < visible_.end;
      place = look_up_token(call, call.k.page_table, first_entry_, key, exists);
    } else {
      exists &= entry < params_.second_table_stride;
      place.page = exists ? ptx::load_fresh(params_.second_table + second_row_ + entry) : ~0U;
    }
    const bool is_inside = place.page < (in_own_cache ? call.page_count : params_.page_count);
    is_lost |= exists && !is_inside;
    return is_inside ? place : TokenPlace{~0U};
  }

private:
  const ListParams &params_;
  Span visible_ = {};
  i64 first_entry_ = 0, second_row_ = 0;
  const int *items_ = nullptr;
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

KERNEL_ENTRY(ListParams, 64) {
  await_previous_kernel();
  int *const counts = reinterpret_cast<int *>(ptx::shared_memory());
  const int query = int(blockIdx.x), warp = find_warp_index();
  const i64 own = i64(query) * gridDim.y + blockIdx.y;
  List list(params, query);
  if (params.queries != nullptr)
    copy_queries(params, query, own);
  int length = 0;
  for (int first = 0; first < list.size(); first += kRun * kThreads) {
    const int number = first + kRun * int(threadIdx.x);
    int keys[kRun], found = 0;
    TokenPlace places[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      keys[i] = list.key(number + i);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      places[i] = list.locate(keys[i], list.is_dense(number + i));
      found += places[i].page != ~0U;
    }
    const int reached = running_sum(found);
    ptx::sync_block();
    if (lane_index() == kWarpLanes - 1)
      counts[warp] = reached;
    ptx::sync_block();
    i64 at = own * params.room + length + reached - found;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      at += other < warp ? counts[other] : 0;
      length += counts[other];
    }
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
