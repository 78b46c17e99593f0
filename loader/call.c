/* The way from a caller's arguments to the launches, for every operator: resolve, plan, bind.
 *
 * A model's layers repeat a few calls with other addresses, and resolving and planning one takes
 * several times as long as the rest of its host work. So each thread keeps its latest plans. */
#include <stdio.h>
#include <string.h>

#include "device.h"
#include "environment.h"
#include "operands.h"
#include "operator.h"

enum { MOST_ARGS_BYTES = 768, KEPT_PLANS = 24 };

typedef struct Args {
  _Alignas(8) char bytes[MOST_ARGS_BYTES];
} Args;

typedef struct KeptPlan {
  const Operator *op; /* null if there is no plan yet */
  unsigned long long context_id;
  int64_t relations;
  Args key; /* the arguments as given, with their operands reduced */
  Plan plan;
} KeptPlan;

static _Thread_local struct {
  KeptPlan plans[KEPT_PLANS];
  unsigned next;
} kept;

static void *pointer_at(const void *args, size_t offset) {
  void *pointer = NULL;
  memcpy(&pointer, (const char *)args + offset, sizeof pointer);
  return pointer;
}

/* Leaves of each operand only its alignment, or null. */
static void reduce_operands(const Operator *op, Args *args) {
  for (const Operand *operand = op->operands; operand->name != NULL; ++operand) {
    const uintptr_t address = (uintptr_t)pointer_at(args, operand->offset);
    const uintptr_t reduced = address != 0 ? TENSOR_ALIGNMENT + address % TENSOR_ALIGNMENT : 0;
    memcpy(args->bytes + operand->offset, &reduced, sizeof reduced);
  }
}

static cubinet_status resolve(const Operator *op, void *args, bool for_launch, bool *is_empty) {
  TRY(op->resolve(args, is_empty));
  if (!for_launch || *is_empty)
    return CUBINET_OK;
  for (const Operand *operand = op->operands; operand->name != NULL; ++operand)
    TRY((operand->is_required ? check_required : check_aligned)(
        operand->name, pointer_at(args, operand->offset), operand->alignment));
  return op->check_launch != NULL ? op->check_launch(args) : CUBINET_OK;
}

static cubinet_status copy_args(const Operator *op, const void *theirs, void *args) {
  if (op->args.size > MOST_ARGS_BYTES)
    return FAIL(CUBINET_UNSUPPORTED, "%s has outgrown the loader's buffer", op->args.name);
  return read_sized(op->args, theirs, args);
}

cubinet_status read_call(const Operator *op, const void *theirs, void *args, bool for_launch) {
  TRY(copy_args(op, theirs, args));
  return resolve(op, args, for_launch, &(bool){false});
}

/* `scope` is null for a query. */
static cubinet_status make_plan(const Operator *op, Args *resolved, const cubinet_device *device,
                                const ContextScope *scope, Plan *plan) {
  uint32_t flags = 0;
  memcpy(&flags, resolved->bytes + op->flags, sizeof flags);
  reduce_operands(op, resolved);
  start_plan(plan, device, scope, (flags & CUBINET_DEPENDENT_LAUNCH) != 0);
  TRY(op->plan(resolved, plan));
  if (scope == NULL || op->workspace == 0)
    return CUBINET_OK;
  uint64_t bytes = 0;
  memcpy(&bytes, resolved->bytes + op->workspace + sizeof(void *), sizeof bytes);
  return check_workspace(plan, pointer_at(resolved, op->workspace), bytes);
}

static void log_call(const Operator *op, const Args *resolved, const Plan *plan) {
  Explanation said = {0};
  Phrase launches = {0};
  op->describe(resolved, plan, &said);
  for (const Launch *launch = plan->launches; launch < plan->launches + plan->launch_count;
       ++launch)
    phrase_add(&launches, "%s%s on grid %ux%ux%u", launch > plan->launches ? ", then " : "",
               launch->row->name, launch->grid[0], launch->grid[1], launch->grid[2]);
  fprintf(stderr, "cubinet: %s, %s: %s (%s)\n", op->name, said.request.text, launches.text,
          pointer_at(resolved, op->kernel_name) != NULL ? "forced by kernel_name"
          : said.reason.text[0] != '\0'                 ? said.reason.text
                                                        : "the one kernel for these types");
}

/* Launching */

typedef struct Call {
  const Operator *op;
  int64_t relations;
  Args given;
  Args key;
  Args resolved; /* only where it is needed */
} Call;

/* Without a scope, a plan of any context will do. Arguments have no padding, so their bytes can be
 * compared. */
static KeptPlan *recall(const Call *call, const ContextScope *scope) {
  KeptPlan *const plans = kept.plans;
  for (KeptPlan *entry = plans; entry < plans + KEPT_PLANS; ++entry)
    if (entry->op == call->op && entry->relations == call->relations &&
        (scope == NULL || entry->context_id == context_id(scope->state)) &&
        memcmp(&entry->key, &call->key, call->op->args.size) == 0)
      return entry;
  return NULL;
}

/* A forced name may change behind its pointer, and the log wants every call. */
static cubinet_status plan_anew(Call *call, const ContextScope *scope, KeptPlan **result) {
  const Operator *op = call->op;
  KeptPlan *entry = *result = &kept.plans[kept.next];
  entry->op = NULL;
  TRY(make_plan(op, &call->resolved, context_device(scope->state), scope, &entry->plan));
  if (environment()->log)
    log_call(op, &call->resolved, &entry->plan);
  if (environment()->log || pointer_at(&call->given, op->kernel_name) != NULL)
    return CUBINET_OK;
  entry->op = op;
  entry->context_id = context_id(scope->state);
  entry->relations = call->relations;
  memcpy(&entry->key, &call->key, op->args.size);
  kept.next = (kept.next + 1) % KEPT_PLANS;
  return CUBINET_OK;
}

static cubinet_status resolve_given(Call *call, bool *is_empty) {
  memcpy(&call->resolved, &call->given, call->op->args.size);
  return resolve(call->op, &call->resolved, true, is_empty);
}

static cubinet_status carry_out(Call *call, KeptPlan *entry, const ContextScope *scope,
                                bool validates) {
  if (entry != NULL && entry->context_id != context_id(scope->state) &&
      (entry = recall(call, scope)) == NULL)
    TRY(resolve_given(call, &(bool){false}));
  if (entry == NULL)
    TRY(plan_anew(call, scope, &entry));
  entry->plan.scope = scope;
  TRY(call->op->bind(&call->given, &entry->plan));
  if (!validates)
    return run_plan(&entry->plan);
  TRY(DRIVER_CALL(cuStreamSynchronize, scope->stream));
  return call->op->validate(&entry->plan);
}

static cubinet_status make_call(const Operator *op, const void *args, void *stream,
                                bool validates) {
  Call call;
  call.op = op;
  TRY(copy_args(op, args, &call.given));
  call.relations = op->relate_operands != NULL ? op->relate_operands(&call.given) : 0;
  memcpy(&call.key, &call.given, op->args.size);
  reduce_operands(op, &call.key);
  KeptPlan *entry = recall(&call, NULL);
  bool is_empty = false;
  if (entry == NULL)
    TRY(resolve_given(&call, &is_empty));
  if (is_empty)
    return CUBINET_OK;
  ContextScope scope;
  TRY(enter_context(stream, pointer_at(&call.given, op->operands->offset), &scope));
  return leave_context(&scope, carry_out(&call, entry, &scope, validates));
}

cubinet_status launch_call(const Operator *op, const void *args, void *stream) {
  return make_call(op, args, stream, false);
}

cubinet_status validate_call(const Operator *op, const void *args, void *stream) {
  return make_call(op, args, stream, true);
}

/* Queries */

typedef struct Query {
  Args args;
  cubinet_device device;
  Plan plan;
} Query;

static cubinet_status ask(const Operator *op, const void *args, const cubinet_device *device,
                          Query *query) {
  bool is_empty = false;
  TRY(copy_args(op, args, &query->args));
  TRY(resolve(op, &query->args, false, &is_empty));
  TRY(read_device(device, &query->device));
  TRY(make_plan(op, &query->args, &query->device, NULL, &query->plan));
  if (is_empty)
    query->plan.launch_count = query->plan.main_launch = 0;
  return CUBINET_OK;
}

cubinet_status match_call(const Operator *op, const void *args, const cubinet_device *device,
                          cubinet_plan *plan) {
  Query query;
  TRY(ask(op, args, device, &query));
  return report_plan(&query.plan, plan);
}

cubinet_status workspace_call(const Operator *op, const void *args, const cubinet_device *device,
                              size_t *bytes) {
  Query query;
  TRY(check_required("bytes", bytes, 1));
  TRY(ask(op, args, device, &query));
  *bytes = op->workspace_bound != NULL ? op->workspace_bound(&query.args, &query.device)
                                       : query.plan.workspace_bytes;
  return CUBINET_OK;
}
