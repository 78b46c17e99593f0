/* The worst kernel that a dependent launch can follow. It lets its successor start at once, leaves
 * stale copies of every live buffer's start in L1, and only much later writes what they should
 * hold. It needs sm_90. */
#pragma once

/* Until the queued producer ends, all live buffers hold `byte`. */
void queue_late_producer(unsigned char byte);
