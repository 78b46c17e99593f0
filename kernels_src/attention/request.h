/* Which keys a request sees, and where its page ids are. The kernels and the validation call share
 * this, so it is valid as C11 and under NVRTC. The includer defines SHARED_FUNCTION, and READ_ITEM
 * to read from one of the arrays in AttentionParams. */
#ifndef CUBINET_ATTENTION_REQUEST_H
#define CUBINET_ATTENTION_REQUEST_H

#include "attention/params.h"

typedef struct Request {
  int begin; /* the visible keys; begin <= end */
  int end;
  int lag;               /* the query's position less that of the last visible key */
  long long first_entry; /* in the page table, of key 0 */
} Request;

SHARED_FUNCTION int clamped(int value, int low, int high) {
  const int raised = value < low ? low : value;
  return raised > high ? high : raised;
}

SHARED_FUNCTION unsigned divide(unsigned count, Divisor divisor) {
  return (unsigned)((unsigned long long)count * divisor.reciprocal >> divisor.shift);
}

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

/* `stored_length` is kv_lens[index]. It is clamped to the caller's bound, which is all that the
 * page table is known to cover. */
SHARED_FUNCTION Request describe_request(const AttentionParams *params, int index,
                                         int stored_length) {
  Request request = {0, clamped(stored_length, 0, params->max_kv_len), 0,
                     (unsigned)index * params->page_table_stride};
  if (!params->has_options)
    return request;

  const RangeParams *ranges = &params->ranges;
  request.end = locate_entries(params, index, request.end, &request);
  int position = request.end - 1;
  if (ranges->positions)
    position = clamped(READ_ITEM(ranges->positions, index), 1 - ATTENTION_MAX_INDEX,
                       ATTENTION_MAX_INDEX - 1);
  if (ranges->causal)
    request.end = clamped(position + 1, 0, request.end);
  if (ranges->first_keys)
    request.begin = clamped(READ_ITEM(ranges->first_keys, index), 0, request.end);
  if (ranges->window)
    request.begin = clamped(position - ranges->window + 1, request.begin, request.end);
  if (position > 0)
    request.begin = clamped((int)(divide((unsigned)position, ranges->chunk) * ranges->chunk.value),
                            request.begin, request.end);
  request.lag = position - (request.end - 1);
  return request;
}

#endif
