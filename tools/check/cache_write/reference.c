#include "check/cache_write/reference.h"

#include <math.h>

void reference_norm(double *x, int channels, const float *weights, double epsilon) {
  double squares = 0;
  for (int d = 0; d < channels; ++d)
    squares += x[d] * x[d];
  for (int d = 0; d < channels; ++d)
    x[d] *= weights[d] / sqrt(squares / channels + epsilon);
}

double reference_angle(long position, int pair, int rope_dim, double theta, double rope_scale) {
  return (double)position * pow(theta, -2.0 * pair / rope_dim) / rope_scale;
}

void reference_rotate(double *x, int rope_dim, bool neox, const double *cosines,
                      const double *sines) {
  for (int pair = 0; pair < rope_dim / 2; ++pair) {
    const int first = neox ? pair : 2 * pair, second = neox ? pair + rope_dim / 2 : first + 1;
    const double a = x[first], b = x[second];
    x[first] = a * cosines[pair] - b * sines[pair];
    x[second] = b * cosines[pair] + a * sines[pair];
  }
}
