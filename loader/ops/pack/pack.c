/* The packing of weights. */
#include "ops/pack/pack.h"

#include "match.h"
#include "operator.h"
#include "pack/params.h"

typedef cubinet_pack_args Args;

/* A matrix with the channels as its rows or its columns, and 32-bit words along either axis. */
typedef enum Rows { CHANNEL_ROWS, COLUMN_ROWS } Rows;
typedef enum Words { NO_WORDS, CHANNEL_WORDS, COLUMN_WORDS } Words;

static SourceParams source(int channels, int columns, int bits, Rows rows, Words words) {
  const int shift = __builtin_ctz(32U / (unsigned)bits), step = words == NO_WORDS ? bits : 32;
  SourceParams result = {.channel_stride = step,
                         .column_stride = step,
                         .channel_shift = words == CHANNEL_WORDS ? shift : 0,
                         .column_shift = words == COLUMN_WORDS ? shift : 0};
  if (rows == CHANNEL_ROWS)
    result.channel_stride *= divide_up(columns, 1 << result.column_shift);
  else
    result.column_stride *= divide_up(channels, 1 << result.channel_shift);
  return result;
}

static void describe_sources(const cubinet_pack_args *args, PackParams *params) {
  static const struct {
    Rows code_rows;
    Words code_words;
    Rows scale_rows;
  } layouts[] = {[CUBINET_LAYOUT_PLAIN] = {CHANNEL_ROWS, COLUMN_WORDS, COLUMN_ROWS},
                 [CUBINET_LAYOUT_GPTQ] = {COLUMN_ROWS, COLUMN_WORDS, COLUMN_ROWS},
                 [CUBINET_LAYOUT_GPTQ_V2] = {COLUMN_ROWS, COLUMN_WORDS, COLUMN_ROWS},
                 [CUBINET_LAYOUT_AWQ] = {COLUMN_ROWS, CHANNEL_WORDS, COLUMN_ROWS},
                 [CUBINET_LAYOUT_COMPRESSED_TENSORS] = {CHANNEL_ROWS, COLUMN_WORDS, CHANNEL_ROWS}};
  const int layout = args->layout, bits = dtype_bits(args->w_dtype), n = args->n;
  const int number_bits = params->scale_dtype == PACK_FP32 ? 32 : 16;
  const Rows scale_rows = layouts[layout].scale_rows;
  params->codes = source(n, args->k, bits, layouts[layout].code_rows, layouts[layout].code_words);
  if (layout == CUBINET_LAYOUT_PLAIN)
    params->codes.channel_stride = 8 * (int64_t)divide_up((int64_t)args->k * bits, 8);
  params->scales = source(n, params->groups, number_bits, scale_rows, NO_WORDS);
  params->zeros = layout == CUBINET_LAYOUT_PLAIN
                      ? source(n, params->groups, number_bits, scale_rows, NO_WORDS)
                      : source(n, params->groups, bits, scale_rows, CHANNEL_WORDS);
  params->codes.interleaved = params->zeros.interleaved = layout == CUBINET_LAYOUT_AWQ;
  params->codes.flipped =
      layout == CUBINET_LAYOUT_PLAIN && !is_block_scaled(args->w_dtype) ? 1 << (bits - 1) : 0;
  params->zeros_lack_one = layout == CUBINET_LAYOUT_GPTQ;
}

static cubinet_status plan_pack(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const Packing packing = choose_packing(args);
  const PackRequest request = {.weight = args->w_dtype, .dtype = args->dtype};
  const KernelRow *row = NULL, *order = NULL;
  TRY(match_kernel(&(KernelQuery){"pack", "pack", &request, args->kernel_name}, plan->device,
                   &row));
  PackParams *params = store(plan, sizeof *params);
  *params = (PackParams){.n = args->n,
                         .k = args->k,
                         .depth = packing.depth,
                         .k_blocks = divide_up(packing.depth, K_BLOCK),
                         .group_size = args->group_size,
                         .groups = groups_of(args),
                         .scale_dtype = args->scale_dtype == CUBINET_FP32   ? PACK_FP32
                                        : args->scale_dtype == CUBINET_E8M0 ? PACK_E8M0
                                                                            : args->scale_dtype,
                         .scale_layout = args->scale_layout,
                         .global_divides = (args->flags & CUBINET_PACK_GLOBAL_DIVIDES) != 0,
                         .global_stride = (args->flags & CUBINET_PACK_GLOBAL_OF_ROWS) != 0,
                         .is_uneven = args->groups != 0,
                         .packed.tag = packing_tag(&packing)};
  describe_sources(args, params);
  if (packing.has_order) {
    TRY(find_helper(row, "order", plan->device, &order));
    add_launch(plan, order, params, params->groups, 1, 1);
  }
  plan->main_launch = plan->launch_count;
  add_launch(plan, row, params,
             divide_up(args->n, PANEL_CHANNELS) * (PANEL_CHANNELS / STRIP_CHANNELS), 1, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  PackParams *params = (PackParams *)plan->storage;
  params->codes.data = args->codes;
  params->scales.data = args->scales;
  params->zeros.data = args->zeros;
  params->global_scale = args->global_scale;
  params->group_index = args->group_index;
  params->packed = packed_params(params->packed.tag, args->packed);
  if (args->group_index == NULL)
    return CUBINET_OK;
  const Args shape = {.k = params->k,
                      .group_size = params->group_size,
                      .group_index = args->group_index,
                      .groups = args->groups,
                      .padded_k = args->padded_k};
  return check_group_index(&shape, plan->scope->stream);
}

static void describe(const void *args, const Plan *plan, Explanation *said) {
  const Packing packing = choose_packing(args);
  (void)plan;
  said->request = describe_packing(&packing);
}

const Operator pack_operator = {
    .name = "pack",
    OPERATOR_ARGS(cubinet_pack_args, kernel_name),
    .operands = (const Operand[]){REQUIRED(packed, 16),
                                  REQUIRED(codes, 1),
                                  REQUIRED(scales, 1),
                                  OPTIONAL(zeros, 1),
                                  OPTIONAL(group_index, 4),
                                  OPTIONAL(global_scale, 4),
                                  {0}},
    .resolve = resolve_pack,
    .plan = plan_pack,
    .bind = bind,
    .describe = describe,
    .check_launch = check_pack_memory,
};

cubinet_status cubinet_pack_query(const Args *theirs, uint64_t *tag, size_t *bytes) {
  Args args;
  TRY(read_call(&pack_operator, theirs, &args, false));
  TRY(check_required("packing", tag, 1));
  TRY(check_required("bytes", bytes, 1));
  const Packing packing = choose_packing(&args);
  *tag = packing_tag(&packing);
  *bytes = packed_bytes(&packing);
  return CUBINET_OK;
}
