/* Which queries a request has, which keys they see, and where its page ids are. The kernels and the
 * validation call share this, so it is valid as C11 and under NVRTC. The includer defines
 * READ_ITEM, to read from one of the arrays in AttentionParams. */
#pragma once

#include "common/kv/params.h"

typedef struct Span {
  int begin;
  int end;
} Span;

typedef struct Request {
  long long first_entry; /* in the page table, of key 0 */
  Span keys;             /* those that any query sees; begin <= end */
  int length;
  int lost_keys; /* beyond `length`, which its table has no room for; the result is then NaN */
  int first_key;
  int first_query; /* its row of q */
  int queries;
  int position;  /* of the first query */
  int first_row; /* of the lap, where there are laps */
} Request;

/* Gives the request the length that is stated, as far as there is room. */
SHARED_FUNCTION void fit_length(Request *request, int stated, int room) {
  request->length = clamped(stated, 0, room);
  request->lost_keys = stated > room ? stated - room : 0;
}

/* Sets first_entry and the length. Only entries inside the table give room. */
SHARED_FUNCTION void locate_entries(const AttentionParams *params, int index, int stored_length,
                                    Request *request) {
  const RangeParams *ranges = &params->ranges;
  if (ranges->table_rows) {
    const int row = READ_ITEM(ranges->table_rows, index);
    const int exists = row >= 0 && row < ranges->table_size;
    request->first_entry = exists ? row * params->page_table_stride : 0;
    fit_length(request, stored_length, exists ? params->kv_room : 0);
  } else if (ranges->table_offsets) {
    const int first = READ_ITEM(ranges->table_offsets, index);
    const int end = READ_ITEM(ranges->table_offsets, index + 1);
    const int exists = first >= 0 && first <= ranges->table_size;
    const long long room = exists ? (long long)(clamped(end, first, ranges->table_size) - first) *
                                        params->page_size.value
                                  : 0;
    request->first_entry = exists ? first : 0;
    if (ranges->lengths_from_offsets)
      stored_length = end <= first ? 0 : exists ? end - first : 1;
    fit_length(request, stored_length, room < params->kv_room ? (int)room : params->kv_room);
  }
}

SHARED_FUNCTION Span stated_queries(const AttentionParams *params, int index) {
  const Span rows = {READ_ITEM(params->queries.offsets, index),
                     READ_ITEM(params->queries.offsets, index + 1)};
  return rows;
}

SHARED_FUNCTION int breaks_bounds(const AttentionParams *params, Span rows) {
  return rows.begin < rows.end && (rows.begin < 0 || rows.end > params->queries.count ||
                                   rows.end - rows.begin > params->queries.max_len);
}

/* The request's rows of q. One that breaks the call's bounds has none here; see strays.cuh. */
SHARED_FUNCTION Span locate_queries(const AttentionParams *params, int index) {
  Span rows = {index, index + 1};
  if (params->has_options && params->queries.offsets) {
    rows = stated_queries(params, index);
    if (rows.end <= rows.begin || breaks_bounds(params, rows))
      rows.begin = rows.end = 0;
  } else if (params->has_options) {
    rows.begin *= params->queries.max_len;
    rows.end *= params->queries.max_len;
  }
  return rows;
}

/* The lowest position that the window and the chunk leave to a query at `position`. */
SHARED_FUNCTION int look_back(const AttentionParams *params, int position) {
  const RangeParams *ranges = &params->ranges;
  if (position <= 0)
    return 0;
  const int of_chunk = (int)(divide((unsigned)position, ranges->chunk) * ranges->chunk.value);
  return ranges->window ? clamped(position - ranges->window + 1, of_chunk, position) : of_chunk;
}

/* The request's keys from `first_key` on, up to the last that query `last` may see. */
SHARED_FUNCTION Span keys_from(const AttentionParams *params, const Request *request, int first_key,
                               int last) {
  Span keys = {0, request->length};
  if (params->ranges.causal)
    keys.end = clamped(request->position + last + 1, 0, keys.end);
  keys.begin = clamped(request->first_key, first_key, keys.end);
  return keys;
}

/* A range with all keys that the queries from `first` to `last` see. In a tree, any of them may
 * stand as far back as the root. */
SHARED_FUNCTION Span visible_keys(const AttentionParams *params, const Request *request, int first,
                                  int last) {
  const int position = request->position + (params->queries.tree_mask ? 0 : first);
  return keys_from(params, request, look_back(params, position), last);
}

/* `stored_length` is kv_lens[index]. */
SHARED_FUNCTION Request describe_request(const AttentionParams *params, int index,
                                         int stored_length) {
  Request request = {(unsigned)index * params->page_table_stride};
  fit_length(&request, stored_length, params->kv_room);
  request.keys.end = request.length;
  request.first_query = index;
  request.queries = 1;
  request.position = request.length - 1;
  if (!params->has_options)
    return request;

  const RangeParams *ranges = &params->ranges;
  const Span rows = locate_queries(params, index);
  request.first_query = rows.begin;
  request.queries = rows.end - rows.begin;
  locate_entries(params, index, stored_length, &request);
  request.position = request.length - request.queries;
  if (ranges->positions)
    request.position = clamped(READ_ITEM(ranges->positions, index), 1 - ATTENTION_MAX_INDEX,
                               ATTENTION_MAX_INDEX - request.queries);
  if (ranges->first_keys)
    request.first_key = READ_ITEM(ranges->first_keys, index);
  request.keys = visible_keys(params, &request, 0, request.queries - 1);
  return request;
}
