/* Validates an attention call, and makes its defaults explicit. */
#ifndef CUBINET_ATTENTION_ARGS_H
#define CUBINET_ATTENTION_ARGS_H

#include "cubinet/attention.h"

/* Copies the caller's struct. */
cubinet_status read_attention_args(const cubinet_attention_args *theirs,
                                   cubinet_attention_args *args);

/* Checks the shape and the options. */
cubinet_status resolve_attention_args(cubinet_attention_args *args);

/* Checks what only a launch needs: the pointers, and the size of the pool. It relies on no
 * default. */
cubinet_status check_attention_memory(const cubinet_attention_args *args);

/* Comes after matching, so that a head dim without a kernel is not blamed on its strides. */
cubinet_status resolve_attention_strides(cubinet_attention_args *args);

#endif
