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
  int index;
} Request;

/* An item of 64 bits that does not fit becomes one that is just as invalid. */
SHARED_FUNCTION int read_integer(const int *array, int index, int is_wide) {
  if (!is_wide)
    return READ_ITEM(array, index);
  const long long item = READ_ITEM((const long long *)array, index);
  return item < 0 ? -1 : item > 0x7fffffff ? 0x7fffffff : (int)item;
}

SHARED_FUNCTION int stored_length(const AttentionParams *params, int index) {
  return read_integer(params->kv_lens, index, params->has_options && params->ranges.wide_lengths);
}

/* Gives the request the length that is stated, as far as there is room. */
SHARED_FUNCTION void fit_length(Request *request, int stated, int room) {
  request->length = clamped(stated, 0, room);
  request->lost_keys = stated > room ? stated - room : 0;
}

/* Sets first_entry and the length. Only entries inside the table give room. */
SHARED_FUNCTION void locate_entries(const AttentionParams *params, int index, int stated_length,
                                    Request *request) {
  const RangeParams *ranges = &params->ranges;
  if (ranges->table_rows) {
    const int row = read_integer(ranges->table_rows, index, ranges->wide_rows);
    const int exists = row >= 0 && row < ranges->table_size;
    request->first_entry = exists ? row * params->page_table_stride : 0;
    fit_length(request, stated_length, exists ? params->kv_room : 0);
  } else if (ranges->table_offsets) {
    const int first = READ_ITEM(ranges->table_offsets, index);
    const int end = READ_ITEM(ranges->table_offsets, index + 1);
    const int exists = first >= 0 && first <= ranges->table_size;
    const long long room = exists ? (long long)(clamped(end, first, ranges->table_size) - first) *
                                        params->page_size.value
                                  : 0;
    request->first_entry = exists ? first : 0;
    if (ranges->lengths_from_offsets)
      stated_length = end <= first ? 0 : exists ? end - first : 1;
    fit_length(request, stated_length, room < params->kv_room ? (int)room : params->kv_room);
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

/* Where the first chunk starts. */
SHARED_FUNCTION int chunk_origin(const AttentionParams *params, const Request *request) {
  return params->ranges.chunks_from_first_key && request->first_key > 0 ? request->first_key : 0;
}

/* The lowest position that the window and the chunk leave to a query at `position`. */
SHARED_FUNCTION int look_back(const AttentionParams *params, const Request *request, int position) {
  const RangeParams *ranges = &params->ranges;
  const int origin = chunk_origin(params, request);
  if (position <= origin)
    return origin;
  const int of_chunk =
      origin + (int)(divide((unsigned)(position - origin), ranges->chunk) * ranges->chunk.value);
  return ranges->window ? clamped(position - ranges->window + 1, of_chunk, position) : of_chunk;
}

/* How many later positions the lookahead and the chunk leave to it. */
SHARED_FUNCTION int look_ahead(const AttentionParams *params, const Request *request,
                               int position) {
  const RangeParams *ranges = &params->ranges;
  if (!ranges->lookahead || !ranges->chunk.value)
    return ranges->lookahead;
  const int origin = chunk_origin(params, request);
  if (position < origin)
    return 0;
  const unsigned passed = (unsigned)(position - origin);
  return clamped((int)((divide(passed, ranges->chunk) + 1) * ranges->chunk.value - passed - 1), 0,
                 ranges->lookahead);
}

/* The request's keys among `positions`, whose end counts only in a causal call. */
SHARED_FUNCTION Span keys_among(const AttentionParams *params, const Request *request,
                                Span positions) {
  Span keys = {0, request->length};
  if (params->ranges.causal)
    keys.end = clamped(positions.end, 0, keys.end);
  keys.begin = clamped(request->first_key, positions.begin, keys.end);
  return keys;
}

/* From `lowest` to the last position that query `last` sees outside any span. */
SHARED_FUNCTION Span positions_from(const AttentionParams *params, const Request *request,
                                    int lowest, int last) {
  const int position = request->position + last;
  const Span positions = {lowest, position + 1 + look_ahead(params, request, position)};
  return positions;
}

SHARED_FUNCTION Span stated_spans(const AttentionParams *params, int index) {
  const Span items = {READ_ITEM(params->ranges.spans.offsets, index),
                      READ_ITEM(params->ranges.spans.offsets, index + 1)};
  return items;
}

SHARED_FUNCTION int spans_exist(const AttentionParams *params, Span items) {
  return items.begin >= 0 && items.begin <= items.end && items.end <= params->ranges.spans.count;
}

/* Widens `positions` to what spans add for the queries at `low` to `high`. A span holds its query,
 * so one query's positions stay a single range. */
SHARED_FUNCTION Span add_spans(const AttentionParams *params, int index, Span positions, int low,
                               int high) {
  const SpanParams *spans = &params->ranges.spans;
  const Span items = stated_spans(params, index);
  if (!spans_exist(params, items))
    return positions;
  NOT_UNROLLED
  for (int item = items.begin; item < items.end; ++item) {
    const int pair = 2 * item;
    const int begin = READ_ITEM(spans->ends, pair), end = READ_ITEM(spans->ends, pair + 1);
    if (begin > high || end <= low)
      continue;
    const int first = clamped(begin, low > spans->behind ? low - spans->behind : 0, 0x7fffffff);
    const int after = end < high + 1 + spans->ahead ? end : high + 1 + spans->ahead;
    positions.begin = first < positions.begin ? first : positions.begin;
    positions.end = after > positions.end ? after : positions.end;
  }
  return positions;
}

/* A range with all keys that the queries from `first` to `last` see. In a tree, any of them may
 * stand as far back as the root. */
SHARED_FUNCTION Span visible_keys(const AttentionParams *params, const Request *request, int first,
                                  int last) {
  const int low = request->position + (params->queries.tree_mask ? 0 : first);
  Span positions = positions_from(params, request, look_back(params, request, low), last);
  if (params->ranges.spans.offsets)
    positions = add_spans(params, request->index, positions, low, request->position + last);
  return keys_among(params, request, positions);
}

/* `stated_length` is kv_lens[index]. */
SHARED_FUNCTION Request describe_request(const AttentionParams *params, int index,
                                         int stated_length) {
  Request request = {(unsigned)index * params->page_table_stride};
  fit_length(&request, stated_length, params->kv_room);
  request.keys.end = request.length;
  request.index = request.first_query = index;
  request.queries = 1;
  request.position = request.length - 1;
  if (!params->has_options)
    return request;

  const RangeParams *ranges = &params->ranges;
  const Span rows = locate_queries(params, index);
  request.first_query = rows.begin;
  request.queries = rows.end - rows.begin;
  locate_entries(params, index, stated_length, &request);
  request.position = request.length - request.queries;
  if (ranges->positions)
    request.position = clamped(READ_ITEM(ranges->positions, index), 1 - ATTENTION_MAX_INDEX,
                               ATTENTION_MAX_INDEX - request.queries);
  if (ranges->first_keys)
    request.first_key = READ_ITEM(ranges->first_keys, index);
  if (ranges->spans.offsets && !spans_exist(params, stated_spans(params, index)))
    request.lost_keys = 1;
  request.keys = visible_keys(params, &request, 0, request.queries - 1);
  return request;
}
