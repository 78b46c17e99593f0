/* What a cubin says about itself. Valid as C11 and under NVRTC.
 *
 * Every kernel NAME exports NAME_traits and, unless it is a helper, NAME_properties. The table
 * generator reads them from the cubin, so launch resources are computed in one place: the kernel's
 * own source. */
#pragma once

#include "cubinet/enums.h"

enum { KERNEL_NAME_SIZE = 80, KERNEL_MAX_PROPERTIES = 16, KERNEL_DIGEST_CHARS = 64 };

/* The backend of the kernels that every target has. */
enum { PORTABLE_BACKEND = 80 };

typedef struct KernelTraits {
  char op[32];   /* the public operator */
  char role[32]; /* its part in that operator; kernels of one role have the same properties */
  int backend;   /* the capability whose instructions it needs, such as 90 */
  int params_bytes;
  int threads;
  int shared_bytes;
  int blocks_per_sm;       /* how many resident blocks the kernel is tuned for */
  int is_dependent_launch; /* it waits for the previous kernel itself (PDL) */
  int local_bytes;         /* that a thread keeps in local memory on purpose, which is no spill */
} KernelTraits;

/* The kernel serves values from min to max. It has the layout of cubinet_property. */
typedef struct KernelProperty {
  char name[16];
  int kind;
  int min;
  int max;
  int multiple; /* a power of two that the value is a multiple of; 0 for any value */
} KernelProperty;

/* DECLARE_ROLE(Name, LIST), where LIST(X) is X(property, kind)... and a kind is DTYPE, RANGE or
 * NUMBER, declares the struct NameProperties. A kernel sets each member to a value, or to a range
 * {min, max} with an optional multiple; leaving one out is an error. For the loader it also
 * declares NameRequest, with the request's value for each. */
#ifdef __cplusplus
#include "ptx/types.cuh"
#define KERNEL_STATIC_ASSERT static_assert
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares a member. */
#define ROLE_PROPERTY(name, kind)                                                                  \
  struct name##_values : KernelProperty {                                                          \
    DEVICE constexpr name##_values(int least, int most, int step = 0) noexcept                     \
        : KernelProperty{#name, CUBINET_PROPERTY_##kind, least, most, step} {}                     \
    DEVICE constexpr name##_values(int only) noexcept : name##_values(only, only) {}               \
  } name;
/* NOLINTEND(bugprone-macro-parentheses) */
#define DECLARE_ROLE(Name, LIST)                                                                   \
  struct Name##Properties {                                                                        \
    LIST(ROLE_PROPERTY)                                                                            \
  }
#else
#define KERNEL_STATIC_ASSERT _Static_assert
#define ROLE_PROPERTY(name, kind) KernelProperty name;
#define ROLE_VALUE(name, kind) int name;
#define DECLARE_ROLE(Name, LIST)                                                                   \
  typedef struct {                                                                                 \
    LIST(ROLE_PROPERTY)                                                                            \
  } Name##Properties;                                                                              \
  typedef struct {                                                                                 \
    LIST(ROLE_VALUE)                                                                               \
  } Name##Request
#endif

/* Exported as NAME_origin. */
typedef struct KernelOrigin {
  int compiler_version;                        /* 1000 * major + 10 * minor, like the driver's */
  char source_digest[KERNEL_DIGEST_CHARS + 4]; /* SHA-256 of the sources and options, in hex */
} KernelOrigin;
