/* The constants that callers and kernels share. This header includes nothing, so that NVRTC can
 * read it too. */
#ifndef CUBINET_ENUMS_H
#define CUBINET_ENUMS_H

/* X(constant, value, name, bits) for each data type. */
#define CUBINET_DTYPES(X)                                                                          \
  X(CUBINET_FP16, 1, "fp16", 16)                                                                   \
  X(CUBINET_BF16, 2, "bf16", 16)                                                                   \
  X(CUBINET_INT8, 3, "int8", 8)                                                                    \
  X(CUBINET_E4M3, 4, "e4m3", 8)   /* FP8 without infinities: float8_e4m3fn */                      \
  X(CUBINET_INT4, 5, "int4", 4)   /* signed; the even channel is in a byte's low half */           \
  X(CUBINET_NVFP4, 6, "nvfp4", 4) /* e2m1, packed like int4, with an e4m3 scale per 16 */          \
  X(CUBINET_MXFP4, 7, "mxfp4", 4) /* the same, with an e8m0 scale per 32 */                        \
  X(CUBINET_FP32, 8, "fp32", 32)                                                                   \
  X(CUBINET_E8M0, 9, "e8m0", 8)    /* a scale of 2^(byte - 127) */                                 \
  X(CUBINET_MXFP8, 10, "mxfp8", 8) /* e4m3, with an e8m0 scale per 32 */

#define CUBINET_ENUMERATOR(constant, value, name, bits) constant = (value),
enum { CUBINET_DTYPES(CUBINET_ENUMERATOR) };

/* The kinds of cubinet_property. A number describes the kernel, and no request is matched to it. */
enum { CUBINET_PROPERTY_NUMBER = 0, CUBINET_PROPERTY_RANGE = 1, CUBINET_PROPERTY_DTYPE = 2 };

/* Of a value g and, if it is gated, its partner u, which multiplies the result. The last four take
 * limits a and b; in those below, g' is min(g, a) and u' is u clamped to [-b, b]. */
enum {
  CUBINET_ACTIVATION_NONE = 0,
  CUBINET_ACTIVATION_RELU = 1,
  CUBINET_ACTIVATION_GELU_TANH = 2,
  CUBINET_ACTIVATION_RELU_SQUARED = 3,
  CUBINET_ACTIVATION_SIGMOID = 4,
  CUBINET_ACTIVATION_SILU = 5,        /* silu(g') u' */
  CUBINET_ACTIVATION_SWIGLU_OAI = 6,  /* g' sigmoid(1.702 g') (u' + 1) */
  CUBINET_ACTIVATION_SWIGLU_STEP = 7, /* min(silu(g), a) u' */
  CUBINET_ACTIVATION_SITU = 8         /* a tanh(g / a) sigmoid(g) b tanh(u / b) */
};

/* How the one-byte scales of FP4 blocks lie in memory; docs/weights.md has the offsets. */
enum {
  CUBINET_SCALE_LAYOUT_LINEAR = 0,
  CUBINET_SCALE_LAYOUT_8X4 = 1,
  CUBINET_SCALE_LAYOUT_128X4 = 2
};

/* How a quantised KV cache is scaled: a value is its code, less any zero point, times its scale. */
enum {
  CUBINET_SCALE_PER_TENSOR = 0,  /* scales[1] */
  CUBINET_SCALE_PER_HEAD = 1,    /* scales[kv_heads] */
  CUBINET_SCALE_PER_CHANNEL = 2, /* scales[kv_heads][D] */
  CUBINET_SCALE_PER_TOKEN = 3    /* 8-bit only: scales[page_count][page_size][kv_heads] */
};

enum { CUBINET_MERGE_MAX_PARTS = 16 };

#endif
