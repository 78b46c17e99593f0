/* Turns a checkpoint's weights into the layout that cubinet_gemm reads, once, on the GPU. See
 * docs/weights.md. A packed buffer holds no address, so it can be copied to any GPU. It is no
 * storage format: a later version may refuse it. */
#ifndef CUBINET_PACK_H
#define CUBINET_PACK_H

#include "cubinet/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_PACK_FP32_SCALES = 1,    /* the same as a scale_dtype of CUBINET_FP32 */
  CUBINET_PACK_GLOBAL_DIVIDES = 2, /* global_scale holds the reciprocal, as in compressed-tensors */
  CUBINET_PACK_GLOBAL_OF_ROWS = 4  /* global_scale is [n], as for the parts of a fused layer */
};

/* With b bits a code and G groups. Words are int32, low bits first. A partial word, or
 * in the plain layout a partial byte, is padded. */
enum {
  /* codes [n][k], signed or floats; scales [G][n], or [n][G] for floats; added zeros [G][n] */
  CUBINET_LAYOUT_PLAIN = 0,
  /* codes [k b / 32][n]; scales [G][n]; zeros [G][n b / 32], less one each, taken
   * from the whole word at once */
  CUBINET_LAYOUT_GPTQ = 1,
  /* the same, with the zero points as they are */
  CUBINET_LAYOUT_GPTQ_V2 = 2,
  /* int4 only: codes [k][n / 8] and zeros [G][n / 8], both interleaved; scales [G][n] */
  CUBINET_LAYOUT_AWQ = 3,
  /* codes [n][k b / 32]; scales [n][G]; zeros [n b / 32][G] */
  CUBINET_LAYOUT_COMPRESSED_TENSORS = 4
};

typedef struct cubinet_pack_args {
  uint32_t size;
  uint32_t flags;        /* CUBINET_PACK_... */
  cubinet_dtype dtype;   /* that of the calls that will use the weights */
  cubinet_dtype w_dtype; /* CUBINET_INT4, _INT8, _NVFP4, _MXFP4 or _MXFP8 */
  int32_t layout;        /* CUBINET_LAYOUT_... */
  int32_t n;
  int32_t k;
  int32_t group_size;        /* a multiple of 16; 0 for all of k, or for FP4 and MXFP8 */
  cubinet_dtype scale_dtype; /* of integer weights: CUBINET_FP16, _BF16 or _FP32; 0 for dtype */
  int32_t scale_layout;      /* of FP4 and MXFP8 weights: CUBINET_SCALE_LAYOUT_... */

  /* Device memory, with packed rows. */
  const void *codes;
  const void *scales;
  const void *zeros;          /* or null: symmetric */
  const int32_t *group_index; /* [k], or null: GPTQ's g_idx */
  const float *global_scale;  /* of NVFP4, or null */

  void *packed; /* aligned to 16 bytes, or better to 128 */
  uint64_t packed_bytes;
  const char *kernel_name;

  /* For a group_index whose groups are uneven, as in a shard along k; otherwise both 0. Each group
   * is then padded to a multiple of group_size, which is the caller's to choose. */
  int32_t groups;   /* G, up to 4,096; some may be empty */
  int32_t padded_k; /* the sum of the padded groups */
} cubinet_pack_args;

/* The buffer's size, and the number that describes it to cubinet_gemm. Of the pointers it asks only
 * whether zeros and group_index are set. */
CUBINET_EXPORT cubinet_status cubinet_pack_query(const cubinet_pack_args *args, uint64_t *packing,
                                                 size_t *bytes);

/* Says what the call would launch; see core.h. There is no workspace. */
CUBINET_EXPORT cubinet_status cubinet_pack_match(const cubinet_pack_args *args,
                                                 const cubinet_device *device, cubinet_plan *plan);

/* Queues the call; see core.h. With a group_index it first waits for the stream, to check that. */
CUBINET_EXPORT cubinet_status cubinet_pack(const cubinet_pack_args *args, void *stream);

#ifdef __cplusplus
}
#endif

#endif
