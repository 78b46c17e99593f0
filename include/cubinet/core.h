/* What all operators share: statuses, data types, devices, the kernel table and its lifetime.
 *
 * Structs that start with `size` may grow. Zero one, set `size` to its sizeof, then fill in what
 * you need; zero in a field added later always means the earlier behaviour. A struct larger than
 * the library knows is accepted only if its unknown tail is zero.
 *
 * Every function is safe from any thread. None prints (but see CUBINET_LOG), exits or aborts. Only
 * those marked "Needs the driver" open libcuda.so.1.
 *
 * Every operator NAME has two functions:
 *
 * - cubinet_NAME(args, stream) queues the call on `stream`, a CUstream or cudaStream_t, in that
 *   stream's context. The null stream is the legacy default stream of the current context or, on a
 *   thread that has none, of the context that owns the call's tensors. Once its kernels are loaded
 *   (cubinet_preload), it never allocates device memory, synchronises or reads back, so it can be
 *   captured in a CUDA graph. The same call gives the same bits. A refused call launches nothing.
 *   It needs the driver.
 * - cubinet_NAME_match(args, device, plan) says which kernels that call would launch, or why it has
 *   none. It follows no pointer but kernel_name, and those that a launch requires may still be
 *   null. With a `device` it needs no driver; null stands for that of the current context, or the
 *   only GPU.
 *
 * One whose arguments have a `workspace` also has cubinet_NAME_workspace(args, device, bytes).
 *
 * Pointers in `args` are to device memory unless their comment says otherwise. Strides count
 * elements, and may not be negative. An option that no kernel serves is refused with
 * CUBINET_UNSUPPORTED and the field's name; none is ever ignored. */
#ifndef CUBINET_CORE_H
#define CUBINET_CORE_H

#include <stddef.h>
#include <stdint.h>

#include "cubinet/enums.h"

#ifdef __cplusplus
extern "C" {
#endif

#define CUBINET_VERSION "0.2.0"
#define CUBINET_EXPORT __attribute__((visibility("default")))

typedef int32_t cubinet_status;
enum {
  CUBINET_OK = 0,
  CUBINET_INVALID_ARGUMENT = 1,    /* the call makes no sense, for any library */
  CUBINET_UNSUPPORTED = 2,         /* it makes sense, but no kernel serves it */
  CUBINET_UNSUPPORTED_DEVICE = 3,  /* this build holds no kernel for the GPU */
  CUBINET_WORKSPACE_TOO_SMALL = 4, /* see the operator's workspace query */
  CUBINET_NO_DRIVER = 5,           /* no NVIDIA driver, one too old, or no GPU */
  CUBINET_DRIVER_ERROR = 6,        /* a driver call failed */
  CUBINET_BAD_IMAGE = 7,           /* an embedded kernel is damaged, or the driver refused it */
  CUBINET_OUT_OF_MEMORY = 8
};

/* Valid in the flags of every operator. From sm_90 on, the call's first kernel may then start while
 * the stream's previous kernel still runs (programmatic dependent launch), and a GEMM fetches
 * weights into L2 meanwhile. It uses no operand before that kernel has finished, so any kernel may
 * come before it, and the results have the same bits. */
enum { CUBINET_DEPENDENT_LAUNCH = 1 << 24 };

typedef int32_t cubinet_dtype; /* one of CUBINET_DTYPES */

/* The library's own CUBINET_VERSION. */
CUBINET_EXPORT const char *cubinet_version(void);

/* Why this thread's most recent failed call failed; empty if none has. The text stays until the
 * thread's next failure. */
CUBINET_EXPORT const char *cubinet_last_error(void);

/* Such as "invalid argument" and "bf16"; "unknown" for any other value. */
CUBINET_EXPORT const char *cubinet_status_name(cubinet_status status);
CUBINET_EXPORT const char *cubinet_dtype_name(cubinet_dtype dtype);

/* Devices */

typedef struct cubinet_driver {
  uint32_t size;
  int32_t version; /* the newest CUDA that it serves, as 1000 * major + 10 * minor */
  int32_t device_count;
} cubinet_driver;

/* All that matching knows of a GPU. */
typedef struct cubinet_device {
  uint32_t size;
  int32_t sm; /* compute capability, as 10 * major + minor */
  int32_t sm_count;
  int32_t shared_bytes_per_block;
  int32_t shared_bytes_per_sm;
  char name[108];
} cubinet_device;

/* Both need the driver, and create no context. */
CUBINET_EXPORT cubinet_status cubinet_driver_query(cubinet_driver *driver);
CUBINET_EXPORT cubinet_status cubinet_device_query(int32_t ordinal, cubinet_device *device);

/* Describes a typical GPU of capability `sm`, to match requests without one. */
CUBINET_EXPORT cubinet_status cubinet_device_model(int32_t sm, cubinet_device *device);

/* The kernel table */

/* A kernel serves the values from min to max. Unless the kind is a range, they are equal. */
typedef struct cubinet_property {
  char name[16];
  int32_t kind; /* CUBINET_PROPERTY_... */
  int32_t min;
  int32_t max;
  int32_t multiple; /* unless 0, only multiples of this power of two */
} cubinet_property;

enum {
  CUBINET_KERNEL_PORTABLE = 1,         /* uses only what every GPU from sm_80 on has */
  CUBINET_KERNEL_DEPENDENT_LAUNCH = 2, /* can start while the previous kernel still runs */
  CUBINET_KERNEL_PTX = 4,              /* embedded as PTX, in a build for checks by proxy */
  CUBINET_KERNEL_PROVEN = 8            /* has passed cubinet-check on its own kind of GPU */
};

/* One row of the table. Its pointers are valid while the library is loaded. */
typedef struct cubinet_kernel {
  uint32_t size;
  uint32_t features;
  const char *name;   /* also the entry symbol and the file name; ends in the target */
  const char *op;     /* the operator, such as "attention" or "gemm" */
  const char *role;   /* its part in that operator: "decode", "append", "combine" and so on */
  const char *target; /* "80", "90a", "120f" */
  const char *sha256; /* of the image, in hex */
  const cubinet_property *properties;
  int32_t property_count;
  int32_t threads;
  int32_t shared_bytes;
  int32_t registers;
  int32_t compiler_version; /* of NVRTC, as 1000 * major + 10 * minor */
  int32_t blocks_per_sm;    /* resident blocks that it is tuned for */
  uint64_t image_bytes;
  uint64_t embedded_bytes; /* compressed */
} cubinet_kernel;

CUBINET_EXPORT int32_t cubinet_kernel_count(void);
CUBINET_EXPORT cubinet_status cubinet_kernel_query(int32_t index, cubinet_kernel *kernel);

/* Unpacks a kernel's cubin into host memory of at least its image_bytes. */
CUBINET_EXPORT cubinet_status cubinet_kernel_image(int32_t index, void *buffer,
                                                   size_t buffer_bytes);

/* CUBINET_OK, or CUBINET_UNSUPPORTED_DEVICE with the reason. */
CUBINET_EXPORT cubinet_status cubinet_kernel_runs_on(int32_t index, const cubinet_device *device);

/* Plans */

typedef struct cubinet_launch {
  int32_t kernel; /* index into the table */
  uint32_t grid[3];
  uint32_t threads;      /* at most the kernel's */
  uint32_t shared_bytes; /* the same */
  uint32_t cluster;      /* blocks of a cluster, which lie along y; 0 without clusters */
} cubinet_launch;

enum { CUBINET_MAX_LAUNCHES = 8 };

/* What a call would do. An empty batch has no launch. */
typedef struct cubinet_plan {
  uint32_t size;
  int32_t launch_count;
  int32_t main_launch; /* the index of that which does the main work */
  int32_t unused;
  uint64_t workspace_bytes;
  cubinet_launch launches[CUBINET_MAX_LAUNCHES];
} cubinet_plan;

/* Lifetime */

/* Loads kernels into the context of `stream` (a CUstream or cudaStream_t; null for the current
 * context), so that no later call has to. The driver may wait for the work of all the context's
 * streams when it loads a kernel, and so may a call that is the first to use one. So preload at
 * start-up: before other streams are busy, before a cache pool takes all memory, and before
 * capturing a graph. `pattern` is a shell glob over kernel names, or null for all; of the matches,
 * those that automatic selection could use on this GPU are loaded, with the kernels that finish
 * their work. Needs the driver. */
CUBINET_EXPORT cubinet_status cubinet_preload(const char *pattern, void *stream);

/* Unloads the kernels of this thread's current context and of every primary context, and forgets
 * those of other contexts, which die with them. No call may be in progress, no kernel of the
 * library may still run, and no graph that captured one may be launched again. The library can be
 * used again afterwards. A process may exit without this call; a dlclose without it
 * leaves the kernels loaded until their context ends, and leaks a few KB. */
CUBINET_EXPORT cubinet_status cubinet_shutdown(void);

#ifdef __cplusplus
}
#endif

#endif
