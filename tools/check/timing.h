/* Times calls on the GPU, and the floor that any kernel reading the same bytes is up against. */
#pragma once

#include "check/buffer.h"
#include "check/report.h"

/* How many sets of buffers to rotate over, so that none is still in L2 when its turn comes. */
int copies_for(size_t bytes);

/* Microseconds for one call: the median over replays of a graph in which `queue` is called for
 * each copy in turn. It queues its work on gpu.stream. */
double time_calls(void (*queue)(void *context, int copy), void *context, int copies);

/* The same for a kernel that only reads so many bytes, at its best grid; and for the driver's copy.
 */
double time_read_floor(size_t bytes);
double time_copy(size_t bytes);

/* The context of `queue` where each copy is a whole case. */
typedef struct Copies {
  void *cases;
  Verdict *verdict;
} Copies;

/* Sorts the values. */
double median(double *values, size_t count);
