/* What an operator tells the generic loader. From this, call.c makes its launch, its match, its
 * workspace query and its log. docs/adding-an-operator.md walks through one. */
#pragma once

#include "plan.h"
#include "sized.h"

/* A pointer among the arguments. */
typedef struct Operand {
  const char *name;
  uint16_t offset;
  uint8_t alignment; /* in bytes, up to 16 */
  bool is_required;  /* by every launch */
} Operand;

/* These expect the type of the arguments to be called Args. */
#define REQUIRED(field, alignment)                                                                 \
  { #field, offsetof(Args, field), alignment, true }
#define OPTIONAL(field, alignment)                                                                 \
  { #field, offsetof(Args, field), alignment, false }
#define OPERATOR_ARGS(type, last_field_of_first_release)                                           \
  .args = {SIZES_OF(type, last_field_of_first_release)}, .flags = offsetof(type, flags),           \
  .kernel_name = offsetof(type, kernel_name)

/* For CUBINET_LOG. */
typedef struct Explanation {
  Phrase request;
  Phrase reason;
} Explanation;

typedef struct Operator {
  const char *name;
  SizedType args;
  uint16_t flags;       /* their offset in the arguments */
  uint16_t kernel_name; /* the same */
  uint16_t workspace;   /* the same, or 0 if there is none; workspace_bytes follows it */

  /* Up to a null name. Where a thread has no context, the first one's owner is taken. */
  const Operand *operands;

  /* Checks the shape and the options, and makes their defaults explicit. */
  cubinet_status (*resolve)(void *args, bool *is_empty);

  /* Adds the launches, with all their parameters but addresses. It sees only whether an operand is
   * null and how it is aligned, since the plan is kept for later calls that differ in nothing else.
   */
  cubinet_status (*plan)(void *args, Plan *plan);

  /* Writes the addresses into the parameters, before every launch. `args` are not resolved. */
  cubinet_status (*bind)(const void *args, Plan *plan);

  void (*describe)(const void *args, const Plan *plan, Explanation *explanation);

  /* The rest are optional. */

  /* Checks what only a launch needs, such as operands that an option requires. */
  cubinet_status (*check_launch)(const void *args);

  /* A number that tells apart whatever resolve or check_launch learn by comparing two operands. */
  int64_t (*relate_operands)(const void *args);

  /* Enough for smaller calls too, where the plan's own workspace may not be. */
  size_t (*workspace_bound)(const void *args, const cubinet_device *device);

  /* Checks what the bound plan points to on the device, once the stream is idle. */
  cubinet_status (*validate)(const Plan *plan);
} Operator;

cubinet_status launch_call(const Operator *op, const void *args, void *stream);
cubinet_status validate_call(const Operator *op, const void *args, void *stream);
cubinet_status match_call(const Operator *op, const void *args, const cubinet_device *device,
                          cubinet_plan *plan);
cubinet_status workspace_call(const Operator *op, const void *args, const cubinet_device *device,
                              size_t *bytes);

/* Copies the caller's struct to `args` and resolves it. With `for_launch`, it also checks the
 * operands of a call that is not empty. */
cubinet_status read_call(const Operator *op, const void *theirs, void *args, bool for_launch);
