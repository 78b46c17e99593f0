/* What the manual's C examples take from the program around them. */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>

#include "cubinet/cubinet.h"

void *allocate_on_device(size_t bytes);

extern void *stream, *workspace;
extern size_t workspace_bytes;
extern cubinet_attention_args attention;

extern int32_t batch, pages, tokens, most_tokens, q_heads, kv_heads, head_dim;
extern const int32_t *lengths, *table;
extern const int64_t *slots, *positions;
extern uint16_t *q, *qkv, *out, *prefix_out, *pool, *k_pool, *v_pool, *latent, *rotary;
extern float *lse, *prefix_lse, *norm, *cosines, *sines;

extern void *x, *y, *hidden, *weights, *packed, *qweight, *qzeros, *scales;
extern uint64_t packing;
