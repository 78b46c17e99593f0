/* Which queries a request has, which keys they see, and where its page ids are. The kernels and the
 * validation call share this, so it is valid as C11 and under NVRTC. The includer defines
 * READ_ITEM, to read from one of the arrays in AttentionParams. */
#ifndef CUBINET_ATTENTION_REQUEST_H
#define CUBINET_ATTENTION_REQUEST_H

#include "attention/params.h"

typedef struct Span {
  int begin;
  int end;
} Span;

typedef struct Request {
  long long first_entry; /* in the page table, of key 0 */
  Span keys;             /* those that any query sees; begin <= end */
  int length;
  int first_key;
  int first_query; /* its row of q */
  int queries;
  int position;  /* of the first query */
  int first_row; /* of the lap, where there are laps */
} Request;

/* Sets first_entry, and returns `length` less any keys that have no entry inside the table. */
SHARED_FUNCTION int locate_entries(const AttentionParams *params, int index, int length,
                                   Request *request) {
  const RangeParams *ranges = &params->ranges;
  if (ranges->table_rows) {
    const int row = READ_ITEM(ranges->table_rows, index);
    const int exists = row >= 0 && row < ranges->table_size;
    request->first_entry = exists ? row * params->page_table_stride : 0;
    return exists ? length : 0;
  }
  if (ranges->table_offsets) {
    const int first = clamped(READ_ITEM(ranges->table_offsets, index), 0, ranges->table_size);
    const int end = clamped(READ_ITEM(ranges->table_offsets, index + 1), first, ranges->table_size);
    const long long capacity = (long long)(end - first) * params->page_size.value;
    request->first_entry = first;
    length = ranges->lengths_from_offsets ? params->max_kv_len : length;
    return capacity < length ? (int)capacity : length;
  }
  return length;
}

/* The request's rows of q. */
SHARED_FUNCTION Span locate_queries(const AttentionParams *params, int index) {
  const QueryParams *queries = &params->queries;
  Span rows = {index, index + 1};
  if (params->has_options && queries->offsets) {
    rows.begin = clamped(READ_ITEM(queries->offsets, index), 0, queries->count);
    rows.end = clamped(READ_ITEM(queries->offsets, index + 1), rows.begin, queries->count);
    rows.end = rows.begin + clamped(rows.end - rows.begin, 0, queries->max_len);
  } else if (params->has_options) {
    rows.begin *= queries->max_len;
    rows.end *= queries->max_len;
  }
  return rows;
}

/* The keys that any of the queries from `first` to `last` sees, a tree mask aside. With `first`
 * after `last`, it gives the keys that all from `last` to `first` see. */
SHARED_FUNCTION Span visible_keys(const AttentionParams *params, const Request *request, int first,
                                  int last) {
  const RangeParams *ranges = &params->ranges;
  const int position = request->position + first;
  Span keys = {0, request->length};
  if (ranges->causal)
    keys.end = clamped(request->position + last + 1, 0, keys.end);
  keys.begin = clamped(request->first_key, 0, keys.end);
  if (ranges->window)
    keys.begin = clamped(position - ranges->window + 1, keys.begin, keys.end);
  if (position > 0)
    keys.begin = clamped((int)(divide((unsigned)position, ranges->chunk) * ranges->chunk.value),
                         keys.begin, keys.end);
  return keys;
}

/* `stored_length` is kv_lens[index]. It is clamped to the caller's bound, which is all that the
 * page table is known to cover. */
SHARED_FUNCTION Request describe_request(const AttentionParams *params, int index,
                                         int stored_length) {
  const int length = clamped(stored_length, 0, params->max_kv_len);
  Request request = {
      (unsigned)index * params->page_table_stride, {0, length}, length, 0, index, 1, length - 1};
  if (!params->has_options)
    return request;

  const RangeParams *ranges = &params->ranges;
  const Span rows = locate_queries(params, index);
  request.first_query = rows.begin;
  request.queries = rows.end - rows.begin;
  request.length = locate_entries(params, index, length, &request);
  request.position = request.length - request.queries;
  if (ranges->positions)
    request.position = clamped(READ_ITEM(ranges->positions, index), 1 - ATTENTION_MAX_INDEX,
                               ATTENTION_MAX_INDEX - request.queries);
  if (ranges->first_keys)
    request.first_key = READ_ITEM(ranges->first_keys, index);
  request.keys = visible_keys(params, &request, 0, request.queries - 1);
  return request;
}

#endif
