/* Finds what the attention kernels would clamp or skip without a word. */
#ifndef CUBINET_ATTENTION_VALIDATE_H
#define CUBINET_ATTENTION_VALIDATE_H

#include "attention/params.h"
#include "cubinet/core.h"

/* Reads back from the current context what `params` points to, and names the first bad request. */
cubinet_status validate_requests(AttentionParams params);

#endif
