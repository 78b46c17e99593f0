/* The packing of weights: check (pack_args.c), choose, fill the kernels' parameters, launch. */
#include "device.h"
#include "environment.h"
#include "match.h"
#include "ops/pack/args.h"
#include "ops/shared/matrix.h"
#include "pack/params.h"
#include "plan.h"

static cubinet_status plan_pack(const cubinet_pack_args *args, const Packing *packing,
                                const cubinet_device *device, Plan *plan) {
  const int demands[] = {[PACK_WEIGHT] = args->w_dtype, [PACK_DTYPE] = args->dtype};
  const KernelQuery query = {.op = "pack",
                             .role = "pack",
                             .demands = demands,
                             .demand_count = sizeof demands / sizeof *demands,
                             .forced_name = args->kernel_name};
  const KernelRow *row = NULL, *order = NULL;
  TRY(match_kernel(&query, device, &row));
  *plan = (Plan){.main_launch = packing->has_order};
  if (packing->has_order) {
    TRY(find_helper(row, "order", &order));
    add_launch(plan, order, divide_up(args->k, args->group_size), 1, 1);
  }
  add_launch(plan, row, divide_up(args->n, PANEL_CHANNELS) * (PANEL_CHANNELS / STRIP_CHANNELS), 1,
             1);
  return CUBINET_OK;
}

/* A matrix with the channels as its rows or its columns, and 32-bit words along either axis. */
typedef enum Rows { CHANNEL_ROWS, COLUMN_ROWS } Rows;
typedef enum Words { NO_WORDS, CHANNEL_WORDS, COLUMN_WORDS } Words;

static SourceParams source(const void *data, int channels, int columns, int bits, Rows rows,
                           Words words) {
  const int shift = __builtin_ctz(32U / (unsigned)bits), step = words == NO_WORDS ? bits : 32;
  SourceParams result = {.data = data,
                         .channel_stride = step,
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
  params->codes =
      source(args->codes, n, args->k, bits, layouts[layout].code_rows, layouts[layout].code_words);
  params->scales = source(args->scales, n, params->groups, number_bits, scale_rows, NO_WORDS);
  params->zeros = layout == CUBINET_LAYOUT_PLAIN
                      ? source(args->zeros, n, params->groups, number_bits, scale_rows, NO_WORDS)
                      : source(args->zeros, n, params->groups, bits, scale_rows, CHANNEL_WORDS);
  params->codes.interleaved = params->zeros.interleaved = layout == CUBINET_LAYOUT_AWQ;
  params->codes.flipped =
      layout == CUBINET_LAYOUT_PLAIN && !is_fp4(args->w_dtype) ? 1 << (bits - 1) : 0;
  params->zeros_lack_one = layout == CUBINET_LAYOUT_GPTQ;
}

static cubinet_status launch(const cubinet_pack_args *args, const Packing *packing,
                             const ContextScope *scope) {
  Plan plan;
  TRY(plan_pack(args, packing, context_device(scope->state), &plan));
  if (args->group_index != NULL)
    TRY(check_group_index(args, scope->stream));
  PackParams params = {.n = args->n,
                       .k = args->k,
                       .units = divide_up(args->k, UNIT_DEPTH),
                       .group_size = args->group_size,
                       .groups = divide_up(args->k, args->group_size),
                       .scale_dtype = args->w_dtype == CUBINET_NVFP4           ? KERNEL_E4M3
                                      : args->w_dtype == CUBINET_MXFP4         ? PACK_E8M0
                                      : args->flags & CUBINET_PACK_FP32_SCALES ? PACK_FP32
                                                                               : args->scale_dtype,
                       .scale_layout = args->scale_layout,
                       .global_divides = (args->flags & CUBINET_PACK_GLOBAL_DIVIDES) != 0,
                       .global_scale = args->global_scale,
                       .group_index = args->group_index,
                       .packed = packed_params(packing, args->packed)};
  describe_sources(args, &params);
  if (environment()->log) {
    Phrase request = {0};
    phrase_add(&request, "pack, %s", describe_packing(packing).text);
    log_plan(&plan, &request, &(Phrase){"the one kernel for these types"});
  }
  return run_plan(&plan, scope, &params, sizeof params);
}

cubinet_status cubinet_pack(const cubinet_pack_args *theirs, void *stream) {
  cubinet_pack_args args;
  Packing packing;
  TRY(read_pack_args(theirs, &args, &packing));
  TRY(check_pack_memory(&args, &packing));
  ContextScope scope;
  TRY(enter_context(stream, args.packed, &scope));
  return leave_context(&scope, launch(&args, &packing, &scope));
}

cubinet_status cubinet_pack_query(const cubinet_pack_args *theirs, uint64_t *tag, size_t *bytes) {
  cubinet_pack_args args;
  Packing packing;
  TRY(read_pack_args(theirs, &args, &packing));
  TRY(check_required("packing", tag, 1));
  TRY(check_required("bytes", bytes, 1));
  *tag = packing_tag(&packing);
  *bytes = packed_bytes(&packing);
  return CUBINET_OK;
}

cubinet_status cubinet_pack_match(const cubinet_pack_args *theirs,
                                  const cubinet_device *their_device, cubinet_plan *result) {
  cubinet_pack_args args;
  Packing packing;
  cubinet_device device;
  Plan plan;
  TRY(read_pack_args(theirs, &args, &packing));
  TRY(read_device(their_device, &device));
  TRY(plan_pack(&args, &packing, &device, &plan));
  return report_plan(&plan, result);
}
