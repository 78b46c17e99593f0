/* The steps that a launch and the validation call have in common. */
#ifndef CUBINET_ATTENTION_CALL_H
#define CUBINET_ATTENTION_CALL_H

#include "ops/attention_plan.h"

typedef cubinet_status (*AttentionAction)(cubinet_attention_args *args, const ContextScope *scope);

/* Checks the arguments and, unless the batch is empty, acts on them in the stream's context. */
cubinet_status with_attention_call(const cubinet_attention_args *theirs, void *stream,
                                   AttentionAction action);

cubinet_status prepare_attention(cubinet_attention_args *args, const cubinet_device *device,
                                 AttentionPlan *plan, AttentionParams *params);

#endif
