/* How the scales of FP4 blocks lie in memory. Valid as C11 and under NVRTC. The list mirrors the
 * public header; loader/ops/shared/matrix.h asserts that they agree. */
#ifndef CUBINET_SCALE_LAYOUTS_H
#define CUBINET_SCALE_LAYOUTS_H

enum { SCALES_LINEAR, SCALES_8X4, SCALES_128X4 };

enum { NVFP4_BLOCK = 16, MXFP4_BLOCK = 32 };

#endif
