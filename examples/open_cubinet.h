/* All of cubinet from one dlsym. */
#pragma once

#include <dlfcn.h>

#include "cubinet/cubinet.h"
#include "tiny_runtime.h"

static const cubinet_api *cubinet;

static void require(cubinet_status status) {
  if (status != CUBINET_OK)
    fail("%s", cubinet->last_error());
}

static void open_cubinet(const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == NULL)
    fail("%s", dlerror());
  cubinet_get_api_function get_api = NULL;
  *(void **)&get_api = dlsym(library, "cubinet_get_api");
  if (get_api == NULL || (cubinet = get_api(CUBINET_API_VERSION)) == NULL)
    fail("the library is not cubinet, or is older than this program's header");
}
