/* What a cubin says about itself. Valid as C11 and under NVRTC.
 *
 * Every kernel NAME exports a KernelTraits called NAME_traits. The table generator reads it from
 * the cubin, so launch resources are computed in one place: the kernel's own source. */
#ifndef CUBINET_KERNEL_TRAITS_H
#define CUBINET_KERNEL_TRAITS_H

#ifdef __cplusplus
#define KERNEL_STATIC_ASSERT static_assert
#else
#define KERNEL_STATIC_ASSERT _Static_assert
#endif

/* These three lists mirror the public header; loader/table.c asserts that they agree. */
enum {
  KERNEL_FP16 = 1,
  KERNEL_BF16,
  KERNEL_INT8,
  KERNEL_E4M3,
  KERNEL_INT4,
  KERNEL_NVFP4,
  KERNEL_MXFP4
};
enum { KERNEL_PROPERTY_NUMBER = 0, KERNEL_PROPERTY_RANGE = 1, KERNEL_PROPERTY_DTYPE = 2 };
enum { KERNEL_PORTABLE = 1, KERNEL_DEPENDENT_LAUNCH = 2 };

enum { KERNEL_NAME_SIZE = 80, KERNEL_MAX_PROPERTIES = 16, KERNEL_DIGEST_CHARS = 64 };

/* One fact that requests are matched against: the kernel serves values from min to max. */
typedef struct KernelProperty {
  char name[16];
  int kind;
  int min;
  int max;
  int multiple; /* a power of two that the value is a multiple of; 0 for any value */
} KernelProperty;

typedef struct KernelTraits {
  char op[16];   /* the public operator */
  char role[16]; /* its part in that operator; kernels of one role list the same properties */
  int features;
  int threads;
  int shared_bytes;
  int blocks_per_sm; /* how many resident blocks the kernel is tuned for */
  int params_bytes;
  KernelProperty properties[KERNEL_MAX_PROPERTIES]; /* ends at the first empty name */
  int local_bytes; /* that a thread keeps in local memory on purpose, which is no spill */
} KernelTraits;

/* Exported as NAME_origin. */
typedef struct KernelOrigin {
  int compiler_version;                        /* 1000 * major + 10 * minor, like the driver's */
  char source_digest[KERNEL_DIGEST_CHARS + 4]; /* SHA-256 of the sources and options, in hex */
} KernelOrigin;

#endif
