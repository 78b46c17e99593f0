/* The table against the images that it describes, and the library against its header. */
#include <sha2.h>
#include <stdio.h>

#include "cubin/cubin.h"
#include "unit/unit.h"

static Bytes unpack(int index) {
  const size_t size = kernel_at(index).image_bytes;
  const Bytes image = {allocate(size + 1), size};
  assert_ok(cubinet_kernel_image(index, image.data, size));
  return image;
}

TEST(names_are_unique_and_end_in_the_target) {
  assert_true(cubinet_kernel_count() > 0);
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    assert_memory_equal(strrchr(kernel.name, '_'), "_sm", 3);
    assert_string_equal(strrchr(kernel.name, '_') + 3, kernel.target);
    for (int j = 0; j < i; ++j)
      assert_string_not_equal(kernel.name, kernel_at(j).name);
  }
}

TEST(images_have_their_digests) {
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const Bytes image = unpack(i);
    char hex[SHA256_DIGEST_STRING_LENGTH];
    assert_string_equal(SHA256Data((uint8_t *)image.data, image.size, hex), kernel_at(i).sha256);
    free(image.data);
  }
}

TEST(rows_say_what_their_cubins_say) {
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    const Bytes image = unpack(i);
    CubinFacts facts;
    if (kernel.features & CUBINET_KERNEL_PTX) {
      assert_contains(image.data, kernel.name);
    } else {
      assert_true(read_cubin(image, kernel.name, &facts));
      assert_int_equal(kernel.threads, facts.traits.threads);
      assert_int_equal(kernel.shared_bytes, facts.traits.shared_bytes);
      assert_int_equal(kernel.registers, facts.registers);
      assert_memory_equal(kernel.properties, facts.properties,
                          (size_t)kernel.property_count * sizeof(cubinet_property));
    }
    free(image.data);
  }
}

TEST(rows_fit_the_gpus_of_their_target) {
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    const cubinet_device device = model_of(kernel_capability(&kernel));
    assert_ok(cubinet_kernel_runs_on(i, &device));
    assert_in_range(kernel.registers * kernel.threads * kernel.blocks_per_sm, 1, 65536);
    /* sm_80 code also serves GPUs with 99 KB. */
    if (device.sm == 80)
      assert_in_range(kernel.shared_bytes, 0, 99 * 1024);
  }
}

TEST(bad_indices_and_buffers_are_refused) {
  cubinet_kernel kernel = {.size = sizeof kernel};
  char small[8] = "";
  assert_refused(cubinet_kernel_query(-1, &kernel), CUBINET_INVALID_ARGUMENT, "index");
  assert_refused(cubinet_kernel_query(cubinet_kernel_count(), &kernel), CUBINET_INVALID_ARGUMENT,
                 "index");
  assert_refused(cubinet_kernel_image(0, small, sizeof small), CUBINET_INVALID_ARGUMENT,
                 "buffer_bytes");
  assert_refused(cubinet_kernel_image(0, NULL, SIZE_MAX), CUBINET_INVALID_ARGUMENT, "null");
}

TEST(the_api_has_versions_and_names) {
  assert_null(cubinet_get_api(0));
  assert_null(cubinet_get_api(CUBINET_API_VERSION + 1));
  const cubinet_api *api = cubinet_get_api(CUBINET_API_VERSION);
  assert_int_equal(api->size, sizeof *api);
  assert_string_equal(api->version(), CUBINET_VERSION);
  assert_int_equal(api->kernel_count(), cubinet_kernel_count());
  assert_string_equal(api->status_name(-1), "unknown");
  assert_string_equal(api->dtype_name(99), "unknown");
}
