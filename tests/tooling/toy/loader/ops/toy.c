#include "cubinet/toy.h"

#include "common/integers.h"
#include "match.h"
#include "operands.h"
#include "operator.h"
#include "toy/params.h"

typedef cubinet_toy_args Args;

static cubinet_status resolve(void *given, bool *is_empty) {
  const Args *args = given;
  *is_empty = args->count == 0;
  TRY(check_flags(args->flags, 0));
  return check_range("count", args->count, 0, 1 << 30);
}

static cubinet_status plan_toy(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const KernelQuery query = {"toy", "scale", &(ToyRequest){args->count}, args->kernel_name};
  const KernelRow *row = NULL;
  TRY(match_kernel(&query, plan->device, &row));
  ToyParams *params = store(plan, sizeof *params);
  *params = (ToyParams){.count = args->count, .factor = args->factor};
  add_launch(plan, row, params, divide_up(args->count / 4, row->threads), 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *args, Plan *plan) {
  ((ToyParams *)plan->launches->params)->values = ((const Args *)args)->values;
  return CUBINET_OK;
}

static void describe(const void *args, const Plan *plan, Explanation *said) {
  (void)plan;
  phrase_add(&said->request, "%d floats", ((const Args *)args)->count);
}

const Operator toy_operator = {
    .name = "toy",
    OPERATOR_ARGS(cubinet_toy_args, flags),
    .operands = (const Operand[]){REQUIRED(values, 4), {0}},
    .resolve = resolve,
    .plan = plan_toy,
    .bind = bind,
    .describe = describe,
};
