/* The GEMM: check (gemm_args.c), choose (gemm_choice.c), fill the kernels' parameters
 * (gemm_params.c), launch. */
#include <string.h>

#include "device.h"
#include "environment.h"
#include "ops/gemm/args.h"
#include "ops/gemm/params.h"
#include "ops/shared/matrix.h"
#include "plan.h"

static Plan plan_gemm(const GemmShape *shape, const GemmChoice *choice) {
  Plan plan = {0};
  if (shape->m == 0)
    return plan;
  plan.workspace_bytes = prepared_bytes(shape, choice) + partial_bytes(shape, choice);
  if (choice->prepare != NULL)
    add_launch(&plan, choice->prepare,
               divide_up((int64_t)shape->m * (shape->k / 8), choice->prepare->threads), 1, 1);
  const int across = choice->paired ? 2 : choice->parts;
  plan.main_launch = plan.launch_count;
  if (choice->warps > 0) {
    add_launch(&plan, choice->row, choice->channel_tiles, across, choice->token_tiles);
    plan.launches[plan.main_launch].threads = (uint32_t)(32 * choice->warps);
  } else {
    add_launch(&plan, choice->row, choice->blocks, across, 1);
  }
  if (choice->combine != NULL)
    add_launch(&plan, choice->combine, shape->m,
               divide_up(shape->n, 4 * (int64_t)choice->combine->threads), 1);
  if (cluster_blocks(choice) > 1)
    plan.launches[plan.main_launch].cluster = (uint32_t)across;
  return plan;
}

static cubinet_status choose_in_context(const GemmShape *shape, const char *kernel_name,
                                        const ContextScope *scope, GemmChoice *choice) {
  const cubinet_device *device = context_device(scope->state);
  TRY(choose_gemm(shape, kernel_name, device, choice));
  if (cluster_blocks(choice) == 1)
    return CUBINET_OK;
  int most = 0;
  TRY(largest_cluster(choice->row, scope, &most));
  return cluster_blocks(choice) <= most ? CUBINET_OK : shrink_clusters(shape, device, most, choice);
}

/* A model repeats a few shapes, and choosing takes longer than all the rest of a call's host work.
 * So each thread keeps its last choices. */
static cubinet_status recall_choice(const GemmShape *shape, const char *kernel_name,
                                    const ContextScope *scope, GemmChoice *choice) {
  enum { MEMOS = 16 };
  static _Thread_local struct {
    struct Memo {
      GemmShape shape;
      unsigned long long context_id;
      GemmChoice choice;
    } memos[MEMOS];
    unsigned next;
  } recent;
  const ContextState *state = scope->state;
  if (kernel_name != NULL)
    return choose_in_context(shape, kernel_name, scope, choice);
  for (const struct Memo *memo = recent.memos; memo < recent.memos + MEMOS; ++memo)
    if (memo->shape.n == shape->n && memo->context_id == context_id(state) &&
        memcmp(&memo->shape, shape, sizeof *shape) == 0) {
      *choice = memo->choice;
      return CUBINET_OK;
    }
  TRY(choose_in_context(shape, NULL, scope, choice));
  recent.memos[recent.next++ % MEMOS] = (struct Memo){*shape, context_id(state), *choice};
  return CUBINET_OK;
}

static void log_choice(const cubinet_gemm_args *args, const GemmChoice *choice, const Plan *plan) {
  Phrase request = {0}, reason = {0};
  phrase_add(&request, "gemm, %d rows of %s times %d x %d of %s", args->m,
             cubinet_dtype_name(args->x_dtype), args->n, args->k,
             cubinet_dtype_name(args->w_dtype));
  phrase_add(&reason, "%s, at a modelled %.0f ns",
             args->kernel_name != NULL ? "forced" : "the fastest", (double)choice->nanoseconds);
  log_plan(plan, &request, &reason);
}

static cubinet_status launch(const cubinet_gemm_args *args, const ContextScope *scope) {
  const GemmShape shape = gemm_shape(args);
  GemmChoice choice;
  HopperGemmParams params;
  TRY(recall_choice(&shape, args->kernel_name, scope, &choice));
  const Plan plan = plan_gemm(&shape, &choice);
  TRY(check_workspace(&plan, args->workspace, args->workspace_bytes));
  TRY(fill_gemm_params(args, &shape, &choice, &params));
  if (environment()->log)
    log_choice(args, &choice, &plan);
  return run_plan(&plan, scope, &params, sizeof params);
}

cubinet_status cubinet_gemm(const cubinet_gemm_args *theirs, void *stream) {
  cubinet_gemm_args args;
  TRY(read_gemm_args(theirs, &args));
  if (args.m == 0)
    return CUBINET_OK;
  TRY(check_gemm_memory(&args));
  ContextScope scope;
  TRY(enter_context(stream, args.y, &scope));
  return leave_context(&scope, launch(&args, &scope));
}

cubinet_status cubinet_gemm_validate(const cubinet_gemm_args *theirs, void *stream) {
  cubinet_gemm_args args;
  TRY(read_gemm_args(theirs, &args));
  TRY(args.m > 0 ? check_gemm_memory(&args) : check_required("w", args.w, TENSOR_ALIGNMENT));
  ContextScope scope;
  TRY(enter_context(stream, args.w, &scope));
  return leave_context(&scope, check_packed_header(&args, stream));
}

static cubinet_status match(const cubinet_gemm_args *theirs, const cubinet_device *their_device,
                            GemmShape *shape, cubinet_device *device, GemmChoice *choice) {
  cubinet_gemm_args args;
  TRY(read_gemm_args(theirs, &args));
  TRY(read_device(their_device, device));
  *shape = gemm_shape(&args);
  return choose_gemm(shape, args.kernel_name, device, choice);
}

cubinet_status cubinet_gemm_match(const cubinet_gemm_args *args, const cubinet_device *their_device,
                                  cubinet_plan *result) {
  GemmShape shape;
  cubinet_device device;
  GemmChoice choice;
  TRY(match(args, their_device, &shape, &device, &choice));
  const Plan plan = plan_gemm(&shape, &choice);
  return report_plan(&plan, result);
}

cubinet_status cubinet_gemm_workspace(const cubinet_gemm_args *args,
                                      const cubinet_device *their_device, size_t *bytes) {
  GemmShape shape;
  cubinet_device device;
  GemmChoice choice;
  TRY(match(args, their_device, &shape, &device, &choice));
  TRY(check_required("bytes", bytes, 1));
  *bytes = most_workspace(&shape, &device);
  return CUBINET_OK;
}
