/* The merge of partial attention results. */
#include "cubinet/merge.h"

#include "match.h"
#include "merge/params.h"
#include "operator.h"
#include "ops/shared/rows.h"

typedef cubinet_merge_args Args;
_Static_assert(sizeof(MergeParams) <= PLAN_STORAGE_BYTES, "a plan has room");

enum { MOST_ROWS = 1 << 30 };

static cubinet_status resolve(void *given, bool *is_empty) {
  const Args *args = given;
  *is_empty = args->q_count == 0;
  TRY(check_flags(args->flags, CUBINET_MERGE_LSE_BASE2));
  TRY(check_16_bits(args->dtype));
  TRY(check_range("q_count", args->q_count, 0, MOST_ROWS));
  TRY(check_range("q_heads", args->q_heads, 1, MOST_Q_HEADS));
  TRY(check_range("q_count times q_heads", args->q_count * args->q_heads, 0, MOST_ROWS));
  TRY(check_range("head_dim", args->head_dim, 1, LARGEST_HEAD_DIM));
  return check_range("part_count", args->part_count, 1, CUBINET_MERGE_MAX_PARTS);
}

static cubinet_status plan_merge(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const MergeRequest request = {.dtype = args->dtype, .head_dim = args->head_dim};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"merge", "merge", &request, args->kernel_name}, plan->device,
                   &row));
  MergeParams *params = store(plan, sizeof *params);
  *params = (MergeParams){.rows = (int)args->q_count * args->q_heads,
                          .heads = divisor(args->q_heads),
                          .head_dim = args->head_dim,
                          .lane_shift = lane_shift_for(args->head_dim / 8),
                          .part_count = args->part_count,
                          .to_base2 = args->flags & CUBINET_MERGE_LSE_BASE2 ? 1 : 1.44269504F};
  add_launch(plan, row, params, divide_up(params->rows, row->threads >> params->lane_shift), 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind_part(const Args *args, cubinet_partial part, bool needs_lse,
                                PartParams *params) {
  TRY(check_required("out", part.out, TENSOR_ALIGNMENT));
  TRY((needs_lse ? check_required : check_aligned)("lse", part.lse, sizeof(float)));
  TRY(RESOLVE_ROWS(&part, out_, args->q_count, args->q_heads, args->head_dim,
                   aligned_elements(args->dtype)));
  TRY(RESOLVE_ROWS(&part, lse_, args->q_count, args->q_heads, 1, 1));
  *params = (PartParams){{part.out, 2 * part.out_token_stride, 2 * part.out_head_stride},
                         {(char *)part.lse, 4 * part.lse_token_stride, 4 * part.lse_head_stride}};
  return CUBINET_OK;
}

/* Puts the part's name before that of its field. -1 stands for the result. */
static cubinet_status blame_part(cubinet_status status, int index) {
  if (status == CUBINET_OK)
    return status;
  Phrase cause = {0};
  phrase_add(&cause, "%s", cubinet_last_error());
  return index < 0 ? FAIL(status, "result.%s", cause.text)
                   : FAIL(status, "parts[%d].%s", index, cause.text);
}

/* The parts lie behind a pointer, so every call checks them. */
static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  MergeParams *params = (MergeParams *)plan->storage;
  TRY(blame_part(bind_part(args, args->result, false, &params->result), -1));
  for (int i = 0; i < params->part_count; ++i)
    TRY(blame_part(bind_part(args, args->parts[i], true, &params->parts[i]), i));
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const MergeParams *params = plan->launches->params;
  phrase_add(&said->request, "%d parts of %d rows of %d", params->part_count, params->rows,
             ((const Args *)resolved)->head_dim);
}

const Operator merge_operator = {
    .name = "merge",
    OPERATOR_ARGS(cubinet_merge_args, kernel_name),
    .operands =
        (const Operand[]){
            REQUIRED(result.out, 16), OPTIONAL(result.lse, 4), REQUIRED(parts, 8), {0}},
    .resolve = resolve,
    .plan = plan_merge,
    .bind = bind,
    .describe = describe,
};
