/* The contract between loader/ops/recurrent and the kernels. Valid as C11 and under NVRTC. */
#pragma once

#include "common/rows.h"
#include "common/traits.h"

enum {
  CHUNK_TOKENS = 16,
  MOST_STEPPED_TOKENS = 8, /* longer requests are cut into chunks */
  STEP_ROWS = 8,           /* of a state, in a warp of the step kernel */
  LINK_ROWS = 8,
  FUSED_TOKENS = 32,     /* in a chunk of a fused kernel */
  FUSED_GROUP_ROWS = 64, /* of a state, in one of its two warpgroups */
  CONV_RUN = 32,         /* tokens of a thread */
  MOST_CONV_WIDTH = 4
};

#define STEP_ROLE(X) X(dtype, DTYPE) X(head_dim, RANGE)
DECLARE_ROLE(Step, STEP_ROLE);

#define PREPARE_ROLE(X) X(dtype, DTYPE) X(channel_decay, RANGE)
DECLARE_ROLE(Prepare, PREPARE_ROLE);

#define SCAN_ROLE(X) X(dtype, DTYPE) X(channel_decay, RANGE) X(head_dim, RANGE) X(rows, NUMBER)
DECLARE_ROLE(Scan, SCAN_ROLE);

#define FUSED_ROLE(X) X(dtype, DTYPE) X(channel_decay, RANGE) X(head_dim, RANGE)
DECLARE_ROLE(Fused, FUSED_ROLE);

#define CONV_ROLE(X) X(dtype, DTYPE)
DECLARE_ROLE(Conv, CONV_ROLE);

typedef struct StatePool {
  char *data;
  long long slot_stride; /* in bytes */
  int first_slot;
  int slot_count;
} StatePool;

/* How the rows and columns of a state lie. The columns are key channels, or a convolution's. */
typedef struct StateLayout {
  long long row_stride; /* both in elements */
  long long column_stride;
  int dtype;
  int has_vectors; /* columns are adjacent, and all rows are aligned to 16 bytes */
} StateLayout;

/* See cubinet_states. */
typedef struct BatchParams {
  const int *offsets;
  const int *slots;
  const unsigned char *has_state;
  const int *accepted;
  const int *parents;
  const int *save_slots;
  const int *first_saves;
  long long slots_stride;
  long long parents_stride;
  long long save_slots_stride;
  StatePool pool;
  StatePool save_pool;
  StateLayout layout;
  int batch;
  int tokens;
  int equal_length; /* without offsets */
  int save_count;
  Divisor save_interval;
  int starts_from_zero;
  int keeps_states;
  int lead; /* tokens of a request that the first kernel, or its first blocks, can take */
} BatchParams;

/* Of fp32, fp16 or bf16. */
typedef struct Numbers {
  const void *data;
  int dtype;
  int unused;
} Numbers;

typedef struct GateParams {
  RowParams a;
  RowParams b;
  Numbers a_log;
  Numbers dt_bias;
  Numbers d;
  int a_dtype;
  int b_dtype;
  int has_rates;
  int has_betas;
  float beta_scale;
  float floor;
  float delta_min;
  float delta_max;
} GateParams;

/* What the prepare kernel leaves for each chunk and head. A matrix has a row for each token i and a
 * column for each token j, and lies as [i / 8][j][i % 8]. With a decay for each key channel, the
 * record is followed by those of the whole chunk and by the CHUNK_TILES, of head_dim channels. */
typedef struct ChunkRecord {
  unsigned short to_output[2][CHUNK_TOKENS * CHUNK_TOKENS]; /* rounded, and the remainder */
  unsigned short to_update[2][CHUNK_TOKENS * CHUNK_TOKENS];
  float key_factors[CHUNK_TOKENS];
  float query_factors[CHUNK_TOKENS];
  float decay;
  float unused[3];
} ChunkRecord;

/* q and k, decayed since the chunk's start, and k decayed until its end. A REST is what rounding
 * left out: it matters where keys repeat, so that the state has a low rank. */
enum { TILE_QUERIES, TILE_KEYS, TILE_QUERIES_REST, TILE_UPDATE, TILE_UPDATE_REST, CHUNK_TILES };

typedef struct LinearParams {
  BatchParams batch;
  GateParams gates;
  RowParams q;
  RowParams k;
  RowParams v;
  RowParams out;
  long long state_head_stride; /* in bytes */
  char *records;               /* [heads][chunk_count] */
  float *borders;              /* [spans - 1][heads][head_dim_v + head_dim][head_dim] */
  int record_bytes;
  int chunk_count;
  int spare_chunks; /* that a request may need beyond its tokens' share */
  int span_chunks;  /* all chunks are cut into spans of so many, which run side by side */
  int spans;
  int is_second_pass;
  int heads;
  Divisor heads_per_key;
  int head_dim;
  int head_dim_v;
  Divisor step_slices; /* blocks of a head, in the step kernel */
  Divisor all_heads;
  int fused_rows; /* of a block, in a fused kernel */
  int unused;
  int is_delta_rule;
  int has_channel_decay;
  int normalises;
  float scale;
} LinearParams;

typedef struct ConvParams {
  BatchParams batch;
  const char *x;
  char *out;
  long long x_stride; /* both in bytes */
  long long out_stride;
  const char *weights;
  const char *bias;
  int weight_dtype;
  int channels;
  int width;
  int state_len;
  int has_silu;
  int has_vectors; /* four taps, with weights and bias aligned to 16 bytes */
} ConvParams;

KERNEL_STATIC_ASSERT(sizeof(LinearParams) == 536 && sizeof(ConvParams) == 264 &&
                         sizeof(ChunkRecord) % 16 == 0,
                     "host and device must agree on the layout");
