/* Checks the lists of an attention call, its second cache and its row format. */
#include "ops/attention/attention.h"
#include "ops/shared/row_formats.h"

typedef cubinet_attention_args Args;

enum { MOST_LISTED_KEYS = 1 << 24 };

static cubinet_status refuse(const char *name, bool is_set, const char *beside) {
  return is_set ? FAIL(CUBINET_UNSUPPORTED, "no attention kernel serves %s with %s", name, beside)
                : CUBINET_OK;
}

#define REFUSE(field, beside) refuse(#field, args->field != 0, beside)

static cubinet_status check_no_list(const Args *args) {
  static const char reason[] = "selected is null";
  TRY(check_unset("CUBINET_ATTENTION_SELECTED_SLOTS",
                  args->flags & CUBINET_ATTENTION_SELECTED_SLOTS, reason));
  TRY(CHECK_UNSET(args, selected_token_stride, reason));
  TRY(CHECK_UNSET(args, selected_head_stride, reason));
  TRY(CHECK_UNSET(args, selected_lens, reason));
  TRY(CHECK_UNSET(args, selected_count, reason));
  TRY(CHECK_UNSET(args, selected_block, reason));
  return CHECK_UNSET(args, second_cache, reason);
}

/* The kernels then take each KV head of a query for a request, and know only the heads of one. */
static cubinet_status check_own_lists(const Args *args) {
  static const char beside[] = "a list for each KV head";
  TRY(REFUSE(sinks, beside));
  TRY(REFUSE(out_shift, beside));
  TRY(REFUSE(out_smooth, beside));
  TRY(REFUSE(k.scale_mode, beside));
  TRY(REFUSE(v.scale_mode, beside));
  TRY(REFUSE(k.zero_points, beside));
  return REFUSE(v.zero_points, beside);
}

static cubinet_status check_no_mask(const Args *args) {
  static const char reason[] = "the lists have slots, whose positions are not known";
  TRY(check_unset("CUBINET_ATTENTION_CAUSAL", args->flags & CUBINET_ATTENTION_CAUSAL, reason));
  TRY(CHECK_UNSET(args, window, reason));
  TRY(CHECK_UNSET(args, chunk, reason));
  TRY(CHECK_UNSET(args, lookahead, reason));
  TRY(CHECK_UNSET(args, first_keys, reason));
  TRY(CHECK_UNSET(args, first_positions, reason));
  TRY(CHECK_UNSET(args, span_offsets, reason));
  return check_range("page_size", args->page_size, 1, INT32_MAX);
}

static cubinet_status resolve_list(Args *args) {
  TRY(check_range("selected_count", args->selected_count, 1, MOST_LISTED_KEYS));
  args->selected_block += args->selected_block == 0;
  TRY(check_range("selected_block", args->selected_block, 1,
                  MOST_LISTED_KEYS / args->selected_count));
  const int lists = args->selected_head_stride != 0 ? args->kv_heads : 1;
  if (args->selected_token_stride == 0)
    args->selected_token_stride = (int64_t)lists * args->selected_count;
  TRY(RESOLVE_ROWS(args, selected_, args->q_count, lists, args->selected_count, 1));
  if (lists > 1)
    TRY(check_own_lists(args));
  return has_requests(args) ? CUBINET_OK : check_no_mask(args);
}

static cubinet_status resolve_row_format(Args *args) {
  static const char reason[] = "row_format says how the rows lie, and they have their own scales";
  TRY(check_range("row_format", args->row_format, CUBINET_ROWS_MLA, CUBINET_ROWS_V41));
  const int channels = row_format(args->row_format).channels;
  if (!(args->flags & CUBINET_ATTENTION_LATENT) || args->dtype != CUBINET_BF16 ||
      args->kv_dtype != CUBINET_E4M3 || args->head_dim != channels ||
      args->head_dim_v != LATENT_HEAD_DIM_V || args->page_size == 0)
    return FAIL(CUBINET_UNSUPPORTED,
                "row_format %d needs a paged latent cache with kv_dtype e4m3, dtype bf16, "
                "head_dim %d and head_dim_v %d",
                args->row_format, channels, LATENT_HEAD_DIM_V);
  TRY(CHECK_UNSET(args, k.token_stride, reason));
  TRY(CHECK_UNSET(args, k.head_stride, reason));
  TRY(CHECK_UNSET(args, k.scales, reason));
  TRY(CHECK_UNSET(args, k.scale_mode, reason));
  return resolve_row_pages("k.page_stride", &args->k.page_stride, args->row_format, args->page_size,
                           args->page_count);
}

static cubinet_status check_second_cache(const Args *args) {
  if (args->second_cache == NULL) {
    static const char reason[] = "second_cache is null";
    TRY(CHECK_UNSET(args, second_page_stride, reason));
    TRY(CHECK_UNSET(args, second_page_table, reason));
    TRY(CHECK_UNSET(args, second_page_table_stride, reason));
    TRY(CHECK_UNSET(args, second_page_size, reason));
    return CHECK_UNSET(args, second_page_count, reason);
  }
  TRY(check_range("second_page_size", args->second_page_size, 1, ATTENTION_MAX_INDEX));
  TRY(check_range("second_page_count", args->second_page_count, 1,
                  INT32_MAX / args->second_page_size));
  if (args->flags & CUBINET_ATTENTION_SELECTED_SLOTS) {
    TRY(CHECK_UNSET(args, second_page_table, "the lists have slots"));
    return CHECK_UNSET(args, second_page_table_stride, "the lists have slots");
  }
  TRY(check_required("second_page_table", args->second_page_table, 1));
  return check_range("second_page_table_stride", args->second_page_table_stride, 1, INT32_MAX);
}

cubinet_status resolve_lists(Args *args) {
  static const char beside[] = "selected or row_format";
  TRY(args->selected != NULL ? resolve_list(args) : check_no_list(args));
  TRY(check_second_cache(args));
  if (!is_sparse(args))
    return CUBINET_OK;
  if (args->row_format != 0)
    TRY(resolve_row_format(args));
  TRY(REFUSE(alibi_slopes, beside));
  TRY(REFUSE(tree_mask, beside));
  TRY(refuse("scales for each token", finest_scales(args) == CUBINET_SCALE_PER_TOKEN, beside));
  TRY(REFUSE(q_scales.request_stride, beside));
  TRY(REFUSE(q_scales.head_stride, beside));
  TRY(REFUSE(out_scales.request_stride, beside));
  return REFUSE(out_scales.head_stride, beside);
}
