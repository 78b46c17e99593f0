#include <stdlib.h>

#include "ops/attention/attention.h"

#define READ_ITEM(array, index) ((array)[index])
#include "common/kv/request.h"

enum { ENTRIES_PER_COPY = 4096 };

static cubinet_status read_back(int *target, const int *source, size_t count) {
  return DRIVER_CALL(cuMemcpyDtoH_v2, target, (uintptr_t)source, count * sizeof(int));
}

/* Points each of the per-request arrays at a copy in `memory`. */
static cubinet_status bring_to_host(AttentionParams *params, int *memory) {
  RangeParams *ranges = &params->ranges;
  const int **const arrays[] = {&params->kv_lens,   &ranges->table_rows, &ranges->table_offsets,
                                &ranges->positions, &ranges->first_keys, &params->queries.offsets};
  for (size_t i = 0; i < sizeof arrays / sizeof *arrays; ++i) {
    if (*arrays[i] == NULL)
      continue;
    const size_t count = (size_t)params->batch + (arrays[i] == &ranges->table_offsets ||
                                                  arrays[i] == &params->queries.offsets);
    TRY(read_back(memory, *arrays[i], count));
    *arrays[i] = memory;
    memory += count;
  }
  return CUBINET_OK;
}

static cubinet_status check_item(int request, const char *name, int64_t value, int64_t min,
                                 int64_t max) {
  if (value >= min && value <= max)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "request %d: %s is %lld; it must be from %lld to %lld",
              request, name, (long long)value, (long long)min, (long long)max);
}

static cubinet_status check_offsets(const AttentionParams *params, int index, const char *name) {
  const RangeParams *ranges = &params->ranges;
  const int first = ranges->table_offsets[index], end = ranges->table_offsets[index + 1];
  if (first < 0 || end < first || end > ranges->table_size)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "request %d: %s runs from %d to %d; it must not fall, nor leave 0 to %d", index,
                name, first, end, ranges->table_size);
  if (ranges->lengths_from_offsets)
    return check_item(index, "its length in kv_offsets", end - first, 0, params->kv_room);
  const int64_t capacity = (int64_t)(end - first) * params->page_size.value;
  if (params->kv_lens[index] > capacity)
    return FAIL(CUBINET_INVALID_ARGUMENT, "request %d: kv_lens is %d, but %s gives it %lld tokens",
                index, params->kv_lens[index], name, (long long)capacity);
  return CUBINET_OK;
}

static cubinet_status check_queries(const QueryParams *queries, int index) {
  const int first = queries->offsets[index], end = queries->offsets[index + 1];
  TRY(check_item(index, "its start in q_offsets", first, 0, queries->count));
  TRY(check_item(index, "its end in q_offsets", end, first, queries->count));
  return check_item(index, "its length in q_offsets", end - first, 0, queries->max_len);
}

/* Only the pages of visible keys: those left of a window may be gone. */
static cubinet_status check_pages(const AttentionParams *params, int index, const char *name,
                                  const int *table) {
  const Request request = describe_request(params, index, params->kv_lens[index]);
  if (table == NULL || request.queries == 0 || request.keys.begin == request.keys.end)
    return CUBINET_OK;
  const unsigned end = divide((unsigned)request.keys.end - 1, params->page_size) + 1;
  int ids[ENTRIES_PER_COPY];
  for (unsigned entry = divide((unsigned)request.keys.begin, params->page_size); entry < end;) {
    const unsigned count = end - entry < ENTRIES_PER_COPY ? end - entry : ENTRIES_PER_COPY;
    TRY(read_back(ids, table + request.first_entry + entry, count));
    for (unsigned i = 0; i < count; ++i, ++entry)
      if ((unsigned)ids[i] >= params->page_count)
        return FAIL(CUBINET_INVALID_ARGUMENT,
                    "request %d: entry %u of %s is page %d, but page_count is %u", index, entry,
                    name, ids[i], params->page_count);
  }
  return CUBINET_OK;
}

static cubinet_status check_request(const AttentionParams *params, int index) {
  const RangeParams *ranges = &params->ranges;
  const Span rows = locate_queries(params, index);
  if (params->queries.offsets != NULL)
    TRY(check_queries(&params->queries, index));
  if (!ranges->lengths_from_offsets)
    TRY(check_item(index, "kv_lens", params->kv_lens[index], 0, params->kv_room));
  if (ranges->table_rows != NULL && params->kv_lens[index] != 0)
    TRY(check_item(index, "page_table_rows", ranges->table_rows[index], 0, ranges->table_size - 1));
  if (ranges->table_offsets != NULL)
    TRY(check_offsets(params, index, params->k.page_table ? "page_table_offsets" : "kv_offsets"));
  if (ranges->positions != NULL)
    TRY(check_item(index, "first_positions", ranges->positions[index], 1 - ATTENTION_MAX_INDEX,
                   ATTENTION_MAX_INDEX - (rows.end - rows.begin)));
  if (ranges->first_keys != NULL)
    TRY(check_item(index, "first_keys", ranges->first_keys[index], 0, INT32_MAX));
  TRY(check_pages(params, index, "k.page_table", params->k.page_table));
  if (params->v.page_table != params->k.page_table)
    TRY(check_pages(params, index, "v.page_table", params->v.page_table));
  return CUBINET_OK;
}

cubinet_status validate_requests(const Plan *plan) {
  AttentionParams params = ((const AttentionCall *)plan->storage)->params;
  int *memory = calloc(6 * ((size_t)params.batch + 1), sizeof *memory);
  if (memory == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory for the lengths of %d requests",
                params.batch);
  cubinet_status status = bring_to_host(&params, memory);
  for (int index = 0; index < params.batch && status == CUBINET_OK; ++index)
    status = check_request(&params, index);
  free(memory);
  return status;
}
