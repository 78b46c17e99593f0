/* cubinet extract */
#include <errno.h>
#include <stdio.h>

#include "cli/commands.h"

static int complain(const char *subject, const char *problem) {
  fprintf(stderr, "cubinet: %s: %s\n", subject, problem);
  return EXIT_REFUSED;
}

static int write_image(const char *path, const void *image, size_t bytes) {
  if (strcmp(path, "-") == 0)
    return fwrite(image, 1, bytes, stdout) == bytes ? 0 : EXIT_REFUSED;
  FILE *file = fopen(path, "wb");
  if (file == NULL)
    return complain(path, strerror(errno));
  const bool written = fwrite(image, 1, bytes, file) == bytes;
  return fclose(file) == 0 && written ? 0 : complain(path, strerror(errno));
}

int extract_kernel(const char *name) {
  if (name == NULL || !has(&output_flag))
    misused("extract needs a kernel's name and -o FILE");
  int index = 0;
  while (index < cubinet_kernel_count() && strcmp(kernel_at(index).name, name) != 0)
    ++index;
  if (index == cubinet_kernel_count())
    return complain(name, "no such kernel; cubinet list-kernels shows the names");

  const size_t bytes = kernel_at(index).image_bytes;
  void *image = malloc(bytes);
  if (image == NULL)
    return complain(name, strerror(errno));
  const int status = cubinet_kernel_image(index, image, bytes) == CUBINET_OK
                         ? write_image(text_of(&output_flag), image, bytes)
                         : complain(name, cubinet_last_error());
  free(image);
  return status;
}
