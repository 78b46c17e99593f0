/* Attention over a list of keys for each query. Valid as C11 and under NVRTC.
 *
 * The list kernel turns each list into a page table of single tokens, without gaps. The usual
 * decode or latent kernel then runs, with each list as a request of one query. */
#pragma once

#include "attention/params.h"
#include "common/kv/row_formats.h"

/* An entry of such a table counts these from the start of K or V. */
enum { ENTRY_BYTES = 16 };

/* Such a table has no entry outside its pool. */
#define LISTS_PAGE_COUNT 0xffffffffU

/* But for a kernel of the role sparse_latent, it is a slot, with this bit in the second cache. */
#define IN_SECOND_CACHE 0x80000000U

typedef struct SparseRows {
  RowFormat format;
  RowPages caches[2];
} SparseRows;

/* Its K starts at address 1 with pages of one byte, so that a key's "address" is its entry plus 1.
 */
typedef struct SparseLatentParams {
  AttentionParams attention;
  SparseRows rows;
} SparseLatentParams;

typedef struct ListParams {
  AttentionParams call; /* the caller's requests, masks and cache */
  RowParams lists;      /* a head stride of 0 if the heads share them */
  const int *list_lens; /* or null */
  int list_count;
  Divisor block;
  int has_slots;
  int has_requests;
  int dense_room; /* for the keys that a query sees without its list; 0 if those do not count */
  int gives_slots;

  const int *second_table;
  long long second_table_stride;
  Divisor page_size;        /* of the cache that the lists lead into */
  unsigned page_count;      /* of that */
  unsigned first_page_size; /* of the call's own cache, in which a contiguous row is a page */
  int has_second_cache;

  int room;     /* of a table */
  int is_plain; /* the entries are positions in one cache, with no mask but the causal one */
  int *lengths;
  unsigned *k_tables;
  unsigned *v_tables; /* null if K's serve */
  char *queries;      /* with a list for each KV head: a packed copy */
} ListParams;

KERNEL_STATIC_ASSERT(sizeof(SparseLatentParams) == 928 && sizeof(ListParams) == 952,
                     "host and device must agree on the layout");
