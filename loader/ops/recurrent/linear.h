/* The parts of linear attention: linear_args.c checks a call, and linear_attention.c plans it. */
#pragma once

#include "cubinet/linear_attention.h"
#include "ops/recurrent/states.h"

typedef cubinet_linear_attention_args Args;

cubinet_status resolve_linear_attention(void *given, bool *is_empty);
cubinet_status check_linear_attention_launch(const void *resolved);
int64_t writes_over_an_input(const void *given);
