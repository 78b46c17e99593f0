/* Structs between programs and libraries of different ages. */
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded" /* no public struct has implicit padding */
#include "cubinet/cubinet.h"
#pragma GCC diagnostic pop

#include "sized.h"
#include "unit/unit.h"

TEST(a_larger_request_needs_a_zero_tail) {
  struct {
    cubinet_attention_args args;
    char later[24];
  } newer = {usual_request(), {0}};
  newer.args.size = sizeof newer;
  assert_ok(match_request(&newer.args));
  newer.later[23] = 1;
  assert_refused(match_request(&newer.args), CUBINET_UNSUPPORTED, "newer library");
}

TEST(an_unset_size_is_refused) {
  const uint32_t sizes[] = {0, 8, offsetof(cubinet_attention_args, out_max), UINT32_MAX};
  cubinet_attention_args args = usual_request();
  for (int i = 0; i < COUNT(sizes); ++i) {
    args.size = sizes[i];
    assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "cubinet_attention_args.size");
  }
  assert_refused(cubinet_kernel_query(0, &(cubinet_kernel){0}), CUBINET_INVALID_ARGUMENT,
                 "cubinet_kernel.size");
}

TEST(a_larger_result_gets_a_zero_tail) {
  struct {
    cubinet_kernel kernel;
    uint64_t later, beyond;
  } newer = {{.size = sizeof(cubinet_kernel) + 8}, 7, 7};
  assert_ok(cubinet_kernel_query(0, &newer.kernel));
  assert_string_equal(newer.kernel.name, kernel_at(0).name);
  assert_int_equal(newer.kernel.size, sizeof(cubinet_kernel) + 8);
  assert_true(newer.later == 0 && newer.beyond == 7);
}

/* No public struct has grown yet, so this one stands in. */
TEST(an_older_caller_is_served) {
  typedef struct {
    uint32_t size, first, added;
  } Grown;
  Grown theirs = {8, 1, 7}, ours = {0, 9, 9};
  assert_ok(read_sized(SIZED_TYPE(Grown, first), &theirs, &ours));
  assert_true(ours.first == 1 && ours.added == 0);
  assert_ok(write_sized(SIZED_TYPE(Grown, first), &(Grown){12, 2, 3}, &theirs));
  assert_true(theirs.size == 8 && theirs.first == 2 && theirs.added == 7);
}
