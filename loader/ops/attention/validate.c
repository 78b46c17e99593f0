#include <stdlib.h>

#include "ops/attention/attention.h"

#define READ_ITEM(array, index) ((array)[index])
#include "common/kv/request.h"

enum { ENTRIES_PER_COPY = 4096 };

static cubinet_status read_back(int *target, const int *source, size_t count) {
  return DRIVER_CALL(cuMemcpyDtoH_v2, target, (uintptr_t)source, count * sizeof(int));
}

/* Points each array that describes requests at a copy in `*memory`, which the caller frees. */
static cubinet_status bring_to_host(AttentionParams *params, int **memory) {
  RangeParams *ranges = &params->ranges;
  const size_t batch = (size_t)params->batch;
  const struct {
    const int **items;
    size_t count; /* of 32 bits */
  } arrays[] = {{&params->kv_lens, batch << ranges->wide_lengths},
                {&ranges->table_rows, batch << ranges->wide_rows},
                {&ranges->table_offsets, batch + 1},
                {&ranges->positions, batch},
                {&ranges->first_keys, batch},
                {&ranges->spans.offsets, batch + 1},
                {&ranges->spans.ends, 2 * (size_t)ranges->spans.count},
                {&params->queries.offsets, batch + 1}};
  enum { ARRAYS = sizeof arrays / sizeof *arrays };
  size_t total = 0;
  for (int i = 0; i < ARRAYS; ++i)
    total += arrays[i].count + 1;
  int *next = *memory = calloc(total, sizeof **memory);
  if (next == NULL)
    return FAIL(CUBINET_OUT_OF_MEMORY, "no host memory for the lengths of %zu requests", batch);
  for (int i = 0; i < ARRAYS; ++i) {
    if (*arrays[i].items != NULL && arrays[i].count != 0) {
      TRY(read_back(next, *arrays[i].items, arrays[i].count));
      *arrays[i].items = next;
    }
    next += arrays[i].count + arrays[i].count % 2; /* so that items of 64 bits are aligned */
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
  if (stored_length(params, index) > capacity)
    return FAIL(CUBINET_INVALID_ARGUMENT, "request %d: kv_lens is %d, but %s gives it %lld tokens",
                index, stored_length(params, index), name, (long long)capacity);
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
  const Request request = describe_request(params, index, stored_length(params, index));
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
    TRY(check_item(index, "kv_lens", stored_length(params, index), 0, params->kv_room));
  if (ranges->table_rows != NULL && stored_length(params, index) != 0)
    TRY(check_item(index, "page_table_rows",
                   read_integer(ranges->table_rows, index, ranges->wide_rows), 0,
                   ranges->table_size - 1));
  if (ranges->table_offsets != NULL)
    TRY(check_offsets(params, index, params->k.page_table ? "page_table_offsets" : "kv_offsets"));
  if (ranges->positions != NULL)
    TRY(check_item(index, "first_positions", ranges->positions[index], 1 - ATTENTION_MAX_INDEX,
                   ATTENTION_MAX_INDEX - (rows.end - rows.begin)));
  if (ranges->first_keys != NULL)
    TRY(check_item(index, "first_keys", ranges->first_keys[index], 0, INT32_MAX));
  if (ranges->spans.offsets != NULL) {
    const Span items = stated_spans(params, index);
    TRY(check_item(index, "its start in span_offsets", items.begin, 0, ranges->spans.count));
    TRY(check_item(index, "its end in span_offsets", items.end, items.begin, ranges->spans.count));
  }
  TRY(check_pages(params, index, "k.page_table", params->k.page_table));
  if (params->v.page_table != params->k.page_table)
    TRY(check_pages(params, index, "v.page_table", params->v.page_table));
  return CUBINET_OK;
}

cubinet_status validate_requests(const Plan *plan) {
  const AttentionCall *call = (const AttentionCall *)plan->storage;
  if (call->lists != NULL && !call->lists->params.has_requests)
    return CUBINET_OK;
  AttentionParams params = call->lists != NULL ? call->lists->params.call : call->params;
  int *memory = NULL;
  cubinet_status status = bring_to_host(&params, &memory);
  for (int index = 0; index < params.batch && status == CUBINET_OK; ++index)
    status = check_request(&params, index);
  free(memory);
  return status;
}
