/* The flags of a batch of requests with heads, which attention.c defines. */
#pragma once

#include "cli/operator.h"

extern const Flag head_dim_flag, head_dim_v_flag, q_per_kv_flag, q_len_flag, kv_heads_flag,
    batch_flag, ragged_flag, context_flag, selected_flag;
