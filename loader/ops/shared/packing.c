#include "ops/shared/packing.h"

#include "ops/shared/matrix.h"

/* X(field, lowest bit, bits, unit, least). The version keeps its place for good. */
/* clang-format off */
#define TAG_FIELDS(X)                                                                              \
  X(version, 59, 5, 1, 0) X(is_fine, 58, 1, 1, 0) X(dtype, 56, 1, 1, CUBINET_FP16)                 \
  X(w_dtype, 53, 3, 1, CUBINET_INT8) X(group_shift, 50, 3, 1, 0) X(has_scales, 49, 1, 1, 0)        \
  X(zeros, 47, 2, 1, 0) X(has_order, 46, 1, 1, 0)
#define WHOLE_SHAPE(X) X(k, 24, 22, 8, 0) X(n, 0, 24, 1, 0)
#define PADDED_SHAPE(X)                                                                            \
  X(k, 19, 17, 1, 0) X(n, 0, 19, 1, 0)                                                             \
  X(depth, 36, 10, LEAST_GROUP, (packing->k + LEAST_GROUP - 1) & -LEAST_GROUP)
/* clang-format on */

static const uint64_t padded_bit = UINT64_C(1) << 57;

uint64_t packing_tag(const Packing *packing) {
  uint64_t tag = 0;
#define PUT_FIELD(field, bit, bits, unit, least)                                                   \
  tag |= (uint64_t)((packing->field - (least)) / (unit)) << (bit);
  TAG_FIELDS(PUT_FIELD)
  if (packing->depth == packing->k) {
    WHOLE_SHAPE(PUT_FIELD)
    return tag;
  }
  PADDED_SHAPE(PUT_FIELD)
  return tag | padded_bit;
}

Packing read_tag(uint64_t tag) {
  Packing fields = {0}, *packing = &fields;
#define TAKE_FIELD(field, bit, bits, unit, least)                                                  \
  packing->field = (int)(tag >> (bit) & ((1U << (bits)) - 1)) * (unit) + (least);
  TAG_FIELDS(TAKE_FIELD)
  if (tag & padded_bit) {
    PADDED_SHAPE(TAKE_FIELD)
  } else {
    WHOLE_SHAPE(TAKE_FIELD)
    fields.depth = fields.k;
  }
  return fields;
}

static size_t order_offset(const Packing *packing) {
  return PACKED_HEADER_BYTES +
         sizeof(float) * PANEL_CHANNELS * (size_t)divide_up(packing->n, PANEL_CHANNELS);
}

static size_t panel_offset(const Packing *packing) {
  const size_t columns = K_BLOCK * (size_t)divide_up(packing->depth, K_BLOCK);
  return order_offset(packing) + (packing->has_order ? sizeof(int) * columns : 0);
}

/* Of a K block's scales, and again of its zeros. */
static int entry_bytes(const Packing *packing) {
  return (K_BLOCK >> packing->group_shift) * PANEL_CHANNELS *
         (is_block_scaled(packing->w_dtype) ? 1 : 2);
}

static int k_block_bytes(const Packing *packing) {
  return PANEL_CHANNELS * K_BLOCK / 8 * dtype_bits(packing->w_dtype) +
         entry_bytes(packing) * (packing->has_scales + (packing->zeros != ZEROS_NONE));
}

size_t packed_bytes(const Packing *packing) {
  return panel_offset(packing) + (size_t)divide_up(packing->n, PANEL_CHANNELS) *
                                     (size_t)divide_up(packing->depth, K_BLOCK) *
                                     (size_t)k_block_bytes(packing);
}

PackedParams packed_params(uint64_t tag, const void *buffer) {
  const Packing fields = read_tag(tag), *packing = &fields;
  char *header = (char *)buffer;
  return (PackedParams){
      .header = header,
      .tag = tag,
      .order = packing->has_order ? (int *)(header + order_offset(packing)) : NULL,
      .panels = header + panel_offset(packing),
      .k_block_bytes = k_block_bytes(packing),
      .scale_bytes = packing->has_scales * entry_bytes(packing),
      .group_shift = packing->group_shift,
      .zeros = packing->zeros,
      .scaling = packing->is_fine                                      ? SCALING_FINE
                 : packing->has_scales || packing->zeros != ZEROS_NONE ? SCALING_PAIRS
                                                                       : SCALING_NONE};
}

Phrase describe_packing(const Packing *packing) {
  Phrase phrase = {0};
  if (packing->version == PACKING_VERSION)
    phrase_add(&phrase, "%s weights of %d x %d for %s", cubinet_dtype_name(packing->w_dtype),
               packing->n, packing->k, cubinet_dtype_name(packing->dtype));
  else
    phrase_add(&phrase, "layout version %d, where this library reads %d", packing->version,
               PACKING_VERSION);
  return phrase;
}
