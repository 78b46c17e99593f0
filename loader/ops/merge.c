/* The merge of partial results: check, choose, fill the kernel's parameters, launch. */
#include "cubinet/merge.h"

#include "device.h"
#include "environment.h"
#include "match.h"
#include "merge/params.h"
#include "operands.h"
#include "ops/shared/layer_args.h"
#include "ops/shared/layer_params.h"
#include "plan.h"
#include "sized.h"

_Static_assert((int)MERGE_MOST_PARTS == (int)CUBINET_MERGE_MAX_PARTS,
               "the kernel has room for all");

static cubinet_status read_merge_args(const cubinet_merge_args *theirs, cubinet_merge_args *args) {
  TRY(read_sized(SIZED_TYPE(cubinet_merge_args, kernel_name), theirs, args));
  TRY(check_flags(args->flags, CUBINET_MERGE_LSE_BASE2));
  TRY(check_16_bits(args->dtype));
  TRY(check_range("q_count", args->q_count, 0, ATTENTION_MAX_INDEX));
  TRY(check_range("q_heads", args->q_heads, 1, MOST_Q_HEADS));
  TRY(check_range("q_count times q_heads", args->q_count * args->q_heads, 0, ATTENTION_MAX_INDEX));
  TRY(check_range("head_dim", args->head_dim, 1, LARGEST_HEAD_DIM));
  return check_range("part_count", args->part_count, 1, CUBINET_MERGE_MAX_PARTS);
}

static cubinet_status plan_merge(const cubinet_merge_args *args, const cubinet_device *device,
                                 Plan *plan) {
  const int demands[] = {[MERGE_DTYPE] = args->dtype, [MERGE_HEAD_DIM] = args->head_dim};
  const KernelQuery query = {.op = "merge",
                             .role = "merge",
                             .demands = demands,
                             .demand_count = sizeof demands / sizeof *demands,
                             .forced_name = args->kernel_name};
  const KernelRow *row = NULL;
  TRY(match_kernel(&query, device, &row));
  const int rows_per_block = row->threads >> lane_shift_for(args->head_dim / 8);
  *plan = (Plan){0};
  if (args->q_count > 0)
    add_launch(plan, row, ((int)args->q_count * args->q_heads - 1) / rows_per_block + 1, 1, 1);
  return CUBINET_OK;
}

static cubinet_status resolve_part(const cubinet_merge_args *args, cubinet_partial part,
                                   bool needs_lse, PartParams *params) {
  TRY(check_required("out", part.out, TENSOR_ALIGNMENT));
  TRY((needs_lse ? check_required : check_aligned)("lse", part.lse, sizeof(float)));
  TRY(RESOLVE_ROWS(&part, out_, args->q_count, args->q_heads, args->head_dim,
                   aligned_elements(args->dtype)));
  TRY(RESOLVE_ROWS(&part, lse_, args->q_count, args->q_heads, 1, 1));
  *params = (PartParams){
      row_params(part.out, part.out_token_stride, part.out_head_stride, 2),
      row_params(part.lse, part.lse_token_stride, part.lse_head_stride, sizeof(float))};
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

static cubinet_status launch(const cubinet_merge_args *args, const ContextScope *scope) {
  Plan plan;
  TRY(plan_merge(args, context_device(scope->state), &plan));
  MergeParams params = {.rows = (int)args->q_count * args->q_heads,
                        .heads = divisor(args->q_heads),
                        .head_dim = args->head_dim,
                        .lane_shift = lane_shift_for(args->head_dim / 8),
                        .part_count = args->part_count,
                        .to_base2 = args->flags & CUBINET_MERGE_LSE_BASE2 ? 1 : 1.44269504F};
  TRY(blame_part(resolve_part(args, args->result, false, &params.result), -1));
  for (int i = 0; i < params.part_count; ++i)
    TRY(blame_part(resolve_part(args, args->parts[i], true, &params.parts[i]), i));
  if (environment()->log) {
    Phrase request = {0};
    phrase_add(&request, "merge, %d parts of %d rows of %d", params.part_count, params.rows,
               args->head_dim);
    log_plan(&plan, &request, &(Phrase){"the one kernel for this dtype"});
  }
  return run_plan(&plan, scope, &params, sizeof params);
}

cubinet_status cubinet_merge(const cubinet_merge_args *theirs, void *stream) {
  cubinet_merge_args args;
  TRY(read_merge_args(theirs, &args));
  if (args.q_count == 0)
    return CUBINET_OK;
  TRY(check_required("parts", args.parts, _Alignof(cubinet_partial)));
  TRY(check_required("result.out", args.result.out, TENSOR_ALIGNMENT));
  ContextScope scope;
  TRY(enter_context(stream, args.result.out, &scope));
  return leave_context(&scope, launch(&args, &scope));
}

cubinet_status cubinet_merge_match(const cubinet_merge_args *theirs,
                                   const cubinet_device *their_device, cubinet_plan *result) {
  cubinet_merge_args args;
  cubinet_device device;
  Plan plan;
  TRY(read_merge_args(theirs, &args));
  TRY(read_device(their_device, &device));
  TRY(plan_merge(&args, &device, &plan));
  return report_plan(&plan, result);
}
