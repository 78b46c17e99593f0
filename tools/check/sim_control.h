/* What a test can ask of the simulated driver, beyond the driver's own interface. Look up
 * SIM_CONTROL_SYMBOL in libcuda.so.1; a real driver has none.
 *
 * cuInit reads two variables:
 *   CUBINET_SIM_GPUS     the devices, each CAPABILITY[/SMS[/SHARED_KB]], such as 90,86/4/64,
 *                        or none
 *   CUBINET_SIM_VERSION  the CUDA version that the driver serves, such as 12080 */
#pragma once

#define SIM_CONTROL_SYMBOL "cubinet_sim_control"

typedef struct SimCounts {
  long calls;
  long launches;           /* kernels that were run or captured */
  long dependent_launches; /* of those */
  long copied_bytes;       /* that kernels have read with cp.async */
  long module_loads;
  int live_modules;
  int primary_retains;
  int stack_depth; /* of the calling thread's contexts */
} SimCounts;

typedef struct SimControl {
  SimCounts (*counts)(void);

  /* The nth call from now, counting from 1, does nothing and returns `result`. 0 cancels. */
  void (*fail_call)(long nth, unsigned result);

  /* The function that the latest fail_call struck, or null if it has not yet. */
  const char *(*failed_function)(void);
} SimControl;
