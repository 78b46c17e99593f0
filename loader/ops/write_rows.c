/* The write into caches whose rows have their own scales. */
#include "cubinet/write_rows.h"

#include "match.h"
#include "operator.h"
#include "ops/shared/matrix.h"
#include "ops/shared/row_formats.h"
#include "write_rows/params.h"

typedef cubinet_write_rows_args Args;

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_WRITE_ROWS_INT64_SLOTS | CUBINET_WRITE_ROWS_POWERS_OF_TWO));
  TRY(check_16_bits(args->dtype));
  TRY(check_range("row_format", args->row_format, CUBINET_ROWS_MLA, CUBINET_ROWS_INDEX));
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_range("page_size", args->page_size, 1, INT32_MAX));
  TRY(check_range("page_count", args->page_count, 1, INT32_MAX / args->page_size));
  TRY(resolve_row_pages("page_stride", &args->page_stride, args->row_format, args->page_size,
                        (int)args->page_count));
  const RowFormat format = row_format(args->row_format);
  if (args->x_rope == NULL) {
    TRY(CHECK_UNSET(args, x_rope_stride, "x_rope is null"));
    return resolve_stride("x_stride", &args->x_stride, args->m, format.channels, 8);
  }
  TRY(check_unset("x_rope", format.codes == format.channels, "the format has no bf16 channels"));
  TRY(resolve_stride("x_stride", &args->x_stride, args->m, format.codes, 8));
  return resolve_stride("x_rope_stride", &args->x_rope_stride, args->m,
                        format.channels - format.codes, 8);
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  return check_aligned("slots", args->slots, args->flags & CUBINET_WRITE_ROWS_INT64_SLOTS ? 8 : 4);
}

static cubinet_status plan_write(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"write_rows", "write_rows", &(WriteRowsRequest){args->dtype},
                                  args->kernel_name},
                   plan->device, &row));
  WriteRowsParams *params = store(plan, sizeof *params);
  *params = (WriteRowsParams){
      .x_stride = 2 * args->x_stride,
      .tail_stride = 2 * (args->x_rope != NULL ? args->x_rope_stride : args->x_stride),
      .slot_count = args->page_count * args->page_size,
      .pages = row_pages(args->row_format, args->page_stride, args->page_size),
      .format = row_format(args->row_format),
      .m = args->m,
      .has_int64_slots = (args->flags & CUBINET_WRITE_ROWS_INT64_SLOTS) != 0,
      .has_powers_of_two = (args->flags & CUBINET_WRITE_ROWS_POWERS_OF_TWO) != 0};
  add_launch(plan, row, params, divide_up(args->m, row->threads / 32), 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  WriteRowsParams *params = (WriteRowsParams *)plan->storage;
  params->x = args->x;
  params->tail = args->x_rope != NULL ? args->x_rope
                                      : params->x + sizeof(int16_t) * (size_t)params->format.codes;
  params->slots = args->slots;
  params->pages.data = args->cache;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d rows of %s into %d bytes each", args->m,
             cubinet_dtype_name(args->dtype), row_bytes(args->row_format));
}

const Operator write_rows_operator = {
    .name = "write_rows",
    OPERATOR_ARGS(cubinet_write_rows_args, kernel_name),
    .operands =
        (const Operand[]){
            REQUIRED(cache, 16), REQUIRED(x, 16), OPTIONAL(x_rope, 16), REQUIRED(slots, 4), {0}},
    .resolve = resolve,
    .plan = plan_write,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
};
