/* What the parts of the simulated driver share. One lock guards all of it. */
#pragma once

#include <stdint.h>

#include "check/gpu_abi.h"
#include "check/sim_control.h"
#include "driver/results.h"
#include "engine/engine.h"

#pragma GCC visibility push(default)
#define DECLARE_FUNCTION(name, ...) DriverResult name(__VA_ARGS__);
DRIVER_FUNCTIONS(DECLARE_FUNCTION)
HARNESS_FUNCTIONS(DECLARE_FUNCTION)
extern const SimControl cubinet_sim_control;
#pragma GCC visibility pop

#define REQUIRE(condition, error)                                                                  \
  do {                                                                                             \
    if (!(condition))                                                                              \
      return DRIVER_ERROR_##error;                                                                 \
  } while (0)

#define PASS_ON(call)                                                                              \
  do {                                                                                             \
    const DriverResult passed = (call);                                                            \
    if (passed != DRIVER_SUCCESS)                                                                  \
      return passed;                                                                               \
  } while (0)

/* calls.c */

extern SimCounts counts;

DriverResult begin_call(const char *function);
void end_call(const DriverResult *begun);

/* Opens every entry point: holds the lock until it returns, and counts the call or fails it. */
#define BEGIN_ANY_CALL()                                                                           \
  __attribute__((cleanup(end_call))) const DriverResult begun = begin_call(__func__);              \
  PASS_ON(begun)

#define BEGIN_CALL()                                                                               \
  BEGIN_ANY_CALL();                                                                                \
  REQUIRE(is_initialised(), NOT_INITIALIZED)

/* Also declares `context`: the current one, which must be usable. */
#define BEGIN_CONTEXT_CALL()                                                                       \
  BEGIN_CALL();                                                                                    \
  Context *context = NULL;                                                                         \
  PASS_ON(current_context(&context))

/* devices.c */

enum { MOST_DEVICES = 16 };

typedef struct Device {
  int sm;
  int sm_count;
  int shared_bytes; /* for a block */
} Device;

bool is_initialised(void);
int driver_version(void);

/* Null if there is no such device. */
const Device *device_at(int ordinal);

/* contexts.c */

typedef struct CUctx_st {
  unsigned long long id; /* 0 once destroyed */
  int device;
  int retains;
  DriverResult fault; /* of a kernel; it sticks */
} Context;

DriverResult current_context(Context **context);
int context_stack_depth(void);

/* objects.c: everything that belongs to a context, and dies with it. */

typedef enum Kind { MEMORY, MODULE, STREAM, GRAPH } Kind;

/* The first member of each kind's struct. Handles never recur, so a stale one is always caught. */
typedef struct Object {
  struct Object *next;
  Kind kind;
  void *handle;
  Context *context;
  void (*release)(struct Object *object); /* frees what it holds; may be null */
} Object;

extern Object *objects;

/* Zeroed, but for the Object. */
void *create_object(Kind kind, size_t size, Context *context, void (*release)(Object *object));

/* Null if there is none. */
void *find_object(Kind kind, const void *handle);

void destroy_object(Object *object);
void destroy_objects_of(const Context *context);

/* memory.c */

bool is_mapped(const void *address, size_t bytes);

/* streams.c */

/* Runs the grid now, or records it if the stream is being captured. `owner` loaded the kernel. */
DriverResult submit(DriverStream stream, const Context *owner, const Grid *grid);

/* For calls that allocate or synchronise: fails, and ruins the capture, if one is under way. */
DriverResult forbid_during_capture(void);
