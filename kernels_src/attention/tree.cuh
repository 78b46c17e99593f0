// Draft trees. A query's row of the tree mask hides some of its request's last keys, and a hidden
// key takes up no position. So every draft token stands at its depth.
#pragma once

#include "attention/params.h"
#include "common/kv/request.cuh"

class TreeRow {
public:
  DEVICE TreeRow(const AttentionParams &params, const Request &request, int query)
      : words_(params.queries.tree_mask +
               (request.first_query + query) * params.queries.tree_stride),
        first_draft_(request.length - request.queries), drafts_(request.queries), query_(query) {}

  // Bit i says whether the mask lets `key` + i through. Those past the last key mean nothing.
  DEVICE u32 bits_from(int key) const {
    const int draft = key - first_draft_;
    return u32((u64(word((draft >> 5) + 1)) << 32 | word(draft >> 5)) >> (draft & 31));
  }

  DEVICE int hidden_before(int key) const {
    const Span drafts = {-first_draft_, min(key - first_draft_, drafts_)}; // that are keys
    int hidden = 0;
#pragma unroll 1
    for (int first = 0; first < drafts.end; first += 32)
      hidden += __popc(~word(first / 32) & bits_of(drafts, first));
    return hidden;
  }

  DEVICE int hidden_before_query() const {
    return hidden_before(first_draft_ + query_);
  }

  // The first key that stands at `position`.
  DEVICE int key_at(int position) const {
    int key = position;
#pragma unroll 1
    for (int last = -1; key != last; key = position + hidden_before(key))
      last = key;
    return key;
  }

private:
  DEVICE u32 word(int index) const {
    return index >= 0 && 32 * index < drafts_ ? ptx::load_constant(words_ + index) : ~0U;
  }

  const u32 *words_;
  int first_draft_;
  int drafts_;
  int query_;
};

// The range of keys that one query sees, of which a tree may hide some more.
DEVICE Span keys_of_query(const AttentionParams &params, const Request &request, int query) {
  Span keys = visible_keys(&params, &request, query, query);
  if (params.queries.tree_mask != nullptr &&
      look_back(&params, &request, request.position + query) > 0) {
    const TreeRow tree(params, request, query);
    const int position = request.position + query - tree.hidden_before_query();
    keys.begin =
        clamped(request.first_key, tree.key_at(look_back(&params, &request, position)), keys.end);
  }
  return keys;
}

// For ALiBi: what a tree adds to a key's position less the query's, for 32 keys.
struct TreeShift {
  int of_first;
  u32 hidden;

  DEVICE int of_key(int index) const { return of_first - __popc(hidden & ((1U << index) - 1)); }
};

DEVICE TreeShift tree_shift(const TreeRow &tree, int key) {
  return {tree.hidden_before_query() - tree.hidden_before(key), ~tree.bits_from(key)};
}
