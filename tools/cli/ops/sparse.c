/* The indexer of sparse attention, and the write into its caches. The defaults are DeepSeek V3.2's.
 */
#include "cli/ops/heads.h"

static cubinet_status match_select_keys(Request *request) {
  const cubinet_select_keys_args args = {.size = sizeof args,
                                         .flags =
                                             bit_of(&portable_flag, CUBINET_SELECT_KEYS_PORTABLE),
                                         .dtype = value_or(&dtype_flag, CUBINET_E4M3),
                                         .batch = value_or(&batch_flag, 8),
                                         .q_heads = value_or(&q_per_kv_flag, 64),
                                         .head_dim = value_or(&head_dim_flag, 128),
                                         .max_q_len = value_or(&q_len_flag, 1),
                                         .max_kv_len = value_or(&context_flag, 32768),
                                         .page_size = 64,
                                         .selected_count = value_or(&selected_flag, 2048),
                                         .kernel_name = text_of(&kernel_flag)};
  add_text(request, "the best %d of %d keys in %s, for %d x %d queries with %d heads of %d",
           (int)args.selected_count, args.max_kv_len, cubinet_dtype_name(args.dtype), args.batch,
           args.max_q_len, args.q_heads, args.head_dim);
  return cubinet_select_keys_match(&args, &request->device, &request->plan);
}

static cubinet_status match_write_rows(Request *request) {
  const cubinet_write_rows_args args = {.size = sizeof args,
                                        .dtype = value_or(&dtype_flag, CUBINET_BF16),
                                        .row_format = CUBINET_ROWS_MLA,
                                        .m = value_or(&batch_flag, 8),
                                        .page_size = 64,
                                        .page_count = 1,
                                        .kernel_name = text_of(&kernel_flag)};
  add_text(request, "%d rows of %s", args.m, cubinet_dtype_name(args.dtype));
  return cubinet_write_rows_match(&args, &request->device, &request->plan);
}

const Matcher select_keys_matcher = {FLAGS(&dtype_flag, &head_dim_flag, &q_per_kv_flag, &q_len_flag,
                                           &batch_flag, &context_flag, &selected_flag,
                                           &portable_flag),
                                     match_select_keys};
const Matcher write_rows_matcher = {FLAGS(&dtype_flag, &batch_flag, &portable_flag),
                                    match_write_rows};
