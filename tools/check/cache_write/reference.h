/* What the cache write does to one head, short of storing it, in fp64. Shares no code with the
 * kernels. */
#pragma once

#include <stdbool.h>

void reference_norm(double *x, int channels, const float *weights, double epsilon);

double reference_angle(long position, int pair, int rope_dim, double theta, double rope_scale);

/* Each pair has a cosine and a sine. */
void reference_rotate(double *x, int rope_dim, bool neox, const double *cosines,
                      const double *sines);
