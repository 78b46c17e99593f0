/* cubinet match. It asks about a model of a GPU, so it needs no driver and answers alike on every
 * machine. */
#include <inttypes.h>
#include <stdio.h>

#include "commands.h"
#include "json.h"
#include "spellings.h"

static int refuse(const Options *options, const char *reason) {
  if (has(options, FLAG_JSON)) {
    print_json_member("{\"kernel\": null, ", "reason", reason);
    printf("}\n");
  }
  fprintf(stderr, "cubinet: %s\n", reason);
  return EXIT_REFUSED;
}

static cubinet_device choose_device(const Options *options) {
  int usual_sm = 0;
  for (int i = 0; i < cubinet_kernel_count() && usual_sm != 90; ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    if (i == 0 || kernel_capability(&kernel) == 90)
      usual_sm = kernel_capability(&kernel);
  }
  cubinet_device device = {.size = sizeof device};
  if (cubinet_device_model(value_or(options, FLAG_SM, usual_sm), &device) != CUBINET_OK)
    misused("%s", cubinet_last_error());
  device.sm_count = value_or(options, FLAG_SM_COUNT, device.sm_count);
  return device;
}

static void forbid_flags(const Options *options, Flag first, Flag last, const char *op) {
  for (Flag flag = first; flag <= last; ++flag)
    if (has(options, flag))
      misused("--%s does not apply to %s", flag_name(flag), op);
}

/* Those of DeepSeek's models. */
enum { LATENT_HEAD_DIM = 576, LATENT_HEAD_DIM_V = 512, LATENT_HEADS = 16 };

static bool is_latent(const Options *options) {
  if (has(options, FLAG_LATENT) && has(options, FLAG_OWN_V))
    misused("--latent and --own-v exclude each other");
  return has(options, FLAG_LATENT) ||
         (!has(options, FLAG_OWN_V) && value_or(options, FLAG_HEAD_DIM, 0) == LATENT_HEAD_DIM &&
          value_or(options, FLAG_HEAD_DIM_V, LATENT_HEAD_DIM_V) == LATENT_HEAD_DIM_V &&
          value_or(options, FLAG_KV_HEADS, 1) == 1);
}

static cubinet_attention_args describe_attention(const Options *options) {
  static const int32_t unread; /* matching follows no pointer */
  const int kv_dtype = options->values[FLAG_KV_DTYPE], q_len = value_or(options, FLAG_Q_LEN, 1);
  if (kv_dtype == ANY_DTYPE)
    misused("--kv-dtype any is for list-kernels; a request has one type");
  const bool latent = is_latent(options);
  const int kv_heads = value_or(options, FLAG_KV_HEADS, latent ? 1 : 8);
  const int64_t q_heads =
      (int64_t)kv_heads * value_or(options, FLAG_Q_PER_KV, latent ? LATENT_HEADS : 4);
  if (q_heads > INT32_MAX)
    misused("--kv-heads times --q-per-kv must be below 2^31");
  const int dtype =
      value_or(options, FLAG_DTYPE, kv_dtype == CUBINET_FP16 ? kv_dtype : CUBINET_BF16);
  const int head_dim = value_or(options, FLAG_HEAD_DIM, latent ? LATENT_HEAD_DIM : 128);
  const int batch = value_or(options, FLAG_BATCH, 8);
  const cubinet_cache cache = {.scale_mode = value_or(options, FLAG_KV_SCALES, 0)};
  return (cubinet_attention_args){
      .size = sizeof(cubinet_attention_args),
      .flags = (latent ? CUBINET_ATTENTION_LATENT : 0U) |
               (has(options, FLAG_PORTABLE) ? CUBINET_ATTENTION_PORTABLE : 0U) |
               (has(options, FLAG_INVARIANT) ? CUBINET_ATTENTION_BATCH_INVARIANT : 0U),
      .out_dtype = value_or(options, FLAG_OUT_DTYPE, 0),
      .k = cache,
      .v = cache,
      .q_offsets = has(options, FLAG_RAGGED) ? &unread : NULL,
      .q_count = (int64_t)batch * q_len,
      .tree_mask = has(options, FLAG_TREE) ? (const uint32_t *)&unread : NULL,
      .dtype = dtype,
      .kv_dtype = value_or(options, FLAG_KV_DTYPE, dtype),
      .batch = batch,
      .q_heads = (int32_t)q_heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .head_dim_v = value_or(options, FLAG_HEAD_DIM_V,
                             head_dim == LATENT_HEAD_DIM ? LATENT_HEAD_DIM_V : head_dim),
      .max_q_len = q_len,
      .max_kv_len = value_or(options, FLAG_CONTEXT, 4096),
      .page_size = value_or(options, FLAG_PAGE_SIZE, 16),
      .kernel_name = options->texts[FLAG_KERNEL],
  };
}

static void print_json(const cubinet_device *device, const cubinet_plan *plan) {
  cubinet_kernel kernel = kernel_at(plan->launches[plan->main_launch].kernel);
  printf("{\"kernel\": ");
  print_kernel_json(&kernel);
  printf(",\n \"device\": {\"sm\": %d, \"sm_count\": %d},\n \"launches\": [", device->sm,
         device->sm_count);
  for (int i = 0; i < plan->launch_count; ++i) {
    const uint32_t *grid = plan->launches[i].grid;
    kernel = kernel_at(plan->launches[i].kernel);
    print_json_member(i > 0 ? ",\n  {" : "\n  {", "name", kernel.name);
    printf(", \"grid\": [%u, %u, %u], \"threads\": %d, \"shared_bytes\": %d}", grid[0], grid[1],
           grid[2], kernel.threads, kernel.shared_bytes);
  }
  printf("],\n \"workspace_bytes\": %" PRIu64 "}\n", plan->workspace_bytes);
}

static void print_text(const cubinet_attention_args *args, const cubinet_device *device,
                       const cubinet_plan *plan) {
  printf("request    %s queries, %s cache, %d/%d heads of %d, page size %d, %d x %d tokens",
         cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
         args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len);
  if (args->flags & CUBINET_ATTENTION_LATENT)
    printf(", V being the first %d channels of K", args->head_dim_v);
  if (args->max_q_len > 1)
    printf(", %s%d new", args->q_offsets != NULL ? "up to " : "", args->max_q_len);
  putchar('\n');
  printf("device     sm_%d with %d SMs\n", device->sm, device->sm_count);
  for (int i = 0; i < plan->launch_count; ++i) {
    const uint32_t *grid = plan->launches[i].grid;
    const cubinet_kernel kernel = kernel_at(plan->launches[i].kernel);
    printf("%-10s %s\n           grid %u x %u x %u, %d threads, %d bytes of shared memory\n",
           i == plan->main_launch  ? "kernel"
           : i < plan->main_launch ? "first"
                                   : "then",
           kernel.name, grid[0], grid[1], grid[2], kernel.threads, kernel.shared_bytes);
  }
  printf("workspace  %" PRIu64 " bytes\n", plan->workspace_bytes);
}

static cubinet_status match_write(const cubinet_attention_args *layer, const cubinet_device *device,
                                  cubinet_plan *plan) {
  const cubinet_cache_write_args args = {
      .size = sizeof args,
      .flags = layer->flags & CUBINET_ATTENTION_LATENT ? CUBINET_WRITE_LATENT : 0U,
      .dtype = layer->dtype,
      .kv_dtype = layer->kv_dtype,
      .q_heads = layer->q_heads,
      .kv_heads = layer->kv_heads,
      .head_dim = layer->head_dim,
      .head_dim_v = layer->head_dim_v,
      .page_size = layer->page_size,
      .q_count = layer->q_count,
      .k = layer->k,
      .v = layer->v,
      .q_offsets = layer->q_offsets,
      .batch = layer->batch,
      .max_q_len = layer->max_q_len,
      .max_kv_len = layer->max_kv_len,
      .kernel_name = layer->kernel_name};
  return cubinet_cache_write_match(&args, device, plan);
}

static cubinet_status match_merge(const cubinet_attention_args *layer, const cubinet_device *device,
                                  cubinet_plan *plan) {
  const cubinet_merge_args args = {.size = sizeof args,
                                   .dtype = layer->dtype,
                                   .q_count = layer->q_count < INT32_MAX ? (int32_t)layer->q_count
                                                                         : INT32_MAX,
                                   .q_heads = layer->q_heads,
                                   .head_dim = layer->head_dim_v,
                                   .part_count = 2,
                                   .kernel_name = layer->kernel_name};
  return cubinet_merge_match(&args, device, plan);
}

int match_request(const Options *options) {
  const char *op = options->operand != NULL ? options->operand : options->texts[FLAG_OP];
  if (op == NULL)
    misused("match needs an operator: attention, cache-write, merge or gemm");
  if (has(options, FLAG_OP) && !is_spelled(op, options->texts[FLAG_OP]))
    misused("--op is \"%s\", but the operator is %s", options->texts[FLAG_OP], op);
  if (is_spelled(op, "gemm")) {
    forbid_flags(options, FLAG_KV_DTYPE, FLAG_CONTEXT, "gemm");
    return refuse(
        options,
        "no kernel serves op gemm in this version; accepted: attention, cache-write, merge");
  }
  cubinet_status (*const match)(const cubinet_attention_args *, const cubinet_device *,
                                cubinet_plan *) = is_spelled(op, "attention")
                                                      ? cubinet_attention_match
                                                  : is_spelled(op, "cache-write") ? match_write
                                                  : is_spelled(op, "merge")       ? match_merge
                                                                                  : NULL;
  if (match == NULL)
    misused("the operator is \"%s\"; match takes attention, cache-write, merge or gemm", op);
  forbid_flags(options, FLAG_WEIGHT, FLAG_K, op);
  if (match != cubinet_attention_match)
    forbid_flags(options, FLAG_OUT_DTYPE, FLAG_TREE, op);

  const cubinet_attention_args args = describe_attention(options);
  const cubinet_device device = choose_device(options);
  cubinet_plan plan = {.size = sizeof plan};
  if (match(&args, &device, &plan) != CUBINET_OK)
    return refuse(options, cubinet_last_error());
  if (has(options, FLAG_JSON))
    print_json(&device, &plan);
  else
    print_text(&args, &device, &plan);
  return 0;
}
