/* The FP8 caches of sparse attention, whose rows bring their own scales. docs/sparse.md has the
 * bytes. This header includes nothing, so that NVRTC can read it too. */
#ifndef CUBINET_ROW_FORMATS_H
#define CUBINET_ROW_FORMATS_H

enum {
  CUBINET_ROWS_PLAIN = 0, /* none of these */
  CUBINET_ROWS_MLA = 1,   /* DeepSeek V3.2: 512 e4m3, 4 fp32 scales and 64 bf16, in 656 bytes */
  CUBINET_ROWS_V4 = 2,    /* 448 e4m3 and 64 bf16; after a page's rows, 8 e8m0 scales for each */
  CUBINET_ROWS_V41 = 3,   /* 512 e4m3; after a page's rows, 16 e8m0 scales for each */
  CUBINET_ROWS_INDEX = 4  /* the indexer's 128 e4m3; after a page's rows, an fp32 scale for each */
};

/* In a list of keys: the list could not be made, and attention over it gives NaN. */
enum { CUBINET_SELECTED_LOST = -2147483648 };

#endif
