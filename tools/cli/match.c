/* cubinet match. It asks about a model of a GPU, so it needs no driver and answers alike on every
 * machine. */
#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#include "commands.h"
#include "json.h"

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

static cubinet_attention_args describe_attention(const Options *options) {
  forbid_flags(options, FLAG_WEIGHT, FLAG_K, "attention");
  const int kv_dtype = options->values[FLAG_KV_DTYPE], q_len = value_or(options, FLAG_Q_LEN, 1);
  if (kv_dtype == ANY_DTYPE)
    misused("--kv-dtype any is for list-kernels; a request has one type");
  const int kv_heads = value_or(options, FLAG_KV_HEADS, 8);
  const int64_t q_heads = (int64_t)kv_heads * value_or(options, FLAG_Q_PER_KV, 4);
  if (q_heads > INT32_MAX)
    misused("--kv-heads times --q-per-kv must be below 2^31");
  const int dtype =
      value_or(options, FLAG_DTYPE, kv_dtype == CUBINET_FP16 ? kv_dtype : CUBINET_BF16);
  const int head_dim = value_or(options, FLAG_HEAD_DIM, 128);
  return (cubinet_attention_args){
      .size = sizeof(cubinet_attention_args),
      .flags = has(options, FLAG_PORTABLE) ? CUBINET_ATTENTION_PORTABLE : 0,
      .dtype = dtype,
      .kv_dtype = value_or(options, FLAG_KV_DTYPE, dtype),
      .batch = value_or(options, FLAG_BATCH, 8),
      .q_heads = (int32_t)q_heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .head_dim_v = value_or(options, FLAG_HEAD_DIM_V, head_dim),
      .max_q_len = q_len,
      .max_kv_len = value_or(options, FLAG_CONTEXT, 4096),
      .page_size = value_or(options, FLAG_PAGE_SIZE, 16),
      .kernel_name = options->texts[FLAG_KERNEL],
  };
}

static void print_json(const cubinet_device *device, const cubinet_plan *plan) {
  cubinet_kernel kernel = kernel_at(plan->launches[0].kernel);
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
  printf("request    %s queries, %s cache, %d/%d heads of %d, page size %d, %d x %d tokens\n",
         cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->kv_dtype), args->q_heads,
         args->kv_heads, args->head_dim, args->page_size, args->batch, args->max_kv_len);
  printf("device     sm_%d with %d SMs\n", device->sm, device->sm_count);
  for (int i = 0; i < plan->launch_count; ++i) {
    const uint32_t *grid = plan->launches[i].grid;
    const cubinet_kernel kernel = kernel_at(plan->launches[i].kernel);
    printf("%-10s %s\n           grid %u x %u x %u, %d threads, %d bytes of shared memory\n",
           i == 0 ? "kernel" : "then", kernel.name, grid[0], grid[1], grid[2], kernel.threads,
           kernel.shared_bytes);
  }
  printf("workspace  %" PRIu64 " bytes\n", plan->workspace_bytes);
}

int match_request(const Options *options) {
  const char *op = options->operand != NULL ? options->operand : options->texts[FLAG_OP];
  if (op == NULL)
    misused("match needs an operator: attention or gemm");
  if (has(options, FLAG_OP) && strcasecmp(op, options->texts[FLAG_OP]) != 0)
    misused("--op is \"%s\", but the operator is %s", options->texts[FLAG_OP], op);
  if (strcasecmp(op, "gemm") == 0) {
    forbid_flags(options, FLAG_KV_DTYPE, FLAG_CONTEXT, "gemm");
    return refuse(options, "no kernel serves op gemm in this version; accepted: attention");
  }
  if (strcasecmp(op, "attention") != 0)
    misused("the operator is \"%s\"; match takes attention or gemm", op);

  const cubinet_attention_args args = describe_attention(options);
  const cubinet_device device = choose_device(options);
  cubinet_plan plan = {.size = sizeof plan};
  if (cubinet_attention_match(&args, &device, &plan) != CUBINET_OK)
    return refuse(options, cubinet_last_error());
  if (has(options, FLAG_JSON))
    print_json(&device, &plan);
  else
    print_text(&args, &device, &plan);
  return 0;
}
