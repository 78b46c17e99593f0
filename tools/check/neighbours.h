/* Kernels that stand for the other streams of a server. Each loads one part of the GPU for a set
 * time, with blocks so small that they fit beside any kernel that leaves room on its SM. */
#pragma once

enum { NEIGHBOUR_COUNT = 6 };

const char *neighbour_name(int neighbour);

/* Queues the neighbour on a stream of its own, to run for about that many SM cycles. */
void start_neighbour(int neighbour, long long cycles);

void await_neighbours(void);
