/* A checkpoint's tensors, from its safetensors files, or made up. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "config.h"

enum { WORDS = -1 }; /* stands for int32, beside the library's types */

typedef struct Tensor {
  cubinet_dtype dtype; /* 0 for a type that no layer takes */
  const char *data;    /* in host memory, and not always aligned */
  size_t count;
} Tensor;

/* Of each tensor, the entry from its file's header and its address. Null for random weights. */
static json_t *entries;

static size_t item_bytes(cubinet_dtype dtype) {
  return dtype == CUBINET_E4M3 ? 1 : dtype == CUBINET_FP16 || dtype == CUBINET_BF16 ? 2 : 4;
}

/* A file is the length of a JSON header, that header, and the data. It stays mapped. */
static void add_file(const char *name) {
  const char *path = path_of(name), *key = NULL;
  const int file = open(path, O_RDONLY);
  struct stat facts;
  if (file < 0 || fstat(file, &facts) != 0)
    fail("%s: %s", path, strerror(errno));
  const size_t size = (size_t)facts.st_size;
  uint64_t length = 0;
  if (read(file, &length, sizeof length) != sizeof length || length > size - sizeof length)
    fail("%s is truncated, or is no safetensors file: its %zu bytes do not hold a header", path,
         size);
  const char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (bytes == MAP_FAILED)
    fail("%s: %s", path, strerror(errno));
  close(file);
  json_error_t error;
  json_t *header = json_loadb(bytes + sizeof length, length, 0, &error), *entry = NULL;
  if (header == NULL)
    fail("%s has a damaged header: %s", path, error.text);
  json_object_del(header, "__metadata__");
  json_object_foreach(header, key, entry) {
    json_int_t first = 0, end = 0;
    if (json_unpack(entry, "{s:[II]}", "data_offsets", &first, &end) != 0 || first < 0 ||
        end < first)
      fail("%s has a damaged header: %s has no place in it", path, key);
    if ((uint64_t)end > size - sizeof length - length)
      fail("%s is truncated: its %zu bytes end before those of %s", path, size, key);
    json_object_set_new(entry, "bytes", json_integer(end - first));
    json_object_set_new(entry, "address",
                        json_integer((intptr_t)(bytes + sizeof length + length + first)));
    json_object_set(entries, key, entry);
  }
  json_decref(header);
}

static void open_tensors(void) {
  static const char whole[] = "model.safetensors", index_name[] = "model.safetensors.index.json";
  entries = json_object();
  if (has_file(whole) || !has_file(index_name)) {
    add_file(whole);
    return;
  }
  json_t *index = read_json(index_name), *shards = json_object(), *value = NULL;
  const char *name = NULL;
  json_object_foreach(json_object_get(index, "weight_map"), name, value)
      json_object_set(shards, json_string_value(value), value);
  json_object_foreach(shards, name, value) add_file(name);
  json_decref(shards);
  json_decref(index);
}

static json_t *entry_of(const char *owner, const char *name) {
  char whole[128];
  snprintf(whole, sizeof whole, "%s.%s", owner, name);
  return json_object_get(entries, whole);
}

/* 0 if the tensor is absent. */
static cubinet_dtype stored_type(const char *owner, const char *name) {
  static const struct {
    const char *name;
    cubinet_dtype dtype;
  } types[] = {{"F16", CUBINET_FP16},
               {"BF16", CUBINET_BF16},
               {"F32", CUBINET_FP32},
               {"F8_E4M3", CUBINET_E4M3},
               {"I32", WORDS}};
  const char *type = json_string_value(json_object_get(entry_of(owner, name), "dtype"));
  for (size_t i = 0; type != NULL && i < sizeof types / sizeof *types; ++i)
    if (strcmp(type, types[i].name) == 0)
      return types[i].dtype;
  return 0;
}

static size_t stored_count(const char *owner, const char *name) {
  return (size_t)json_integer_value(json_object_get(entry_of(owner, name), "bytes")) /
         item_bytes(stored_type(owner, name));
}

/* Random bits, within masks that keep floats small and finite. It lasts until the next call. */
static Tensor make_up(cubinet_dtype dtype, size_t count) {
  static struct {
    uint32_t *words;
    size_t count;
  } pools[3];
  const uint32_t masks[] = {~0U, 0xb7b7b7b7,
                            config.dtype == CUBINET_FP16 ? 0x87ff87ff : 0x80ff80ff};
  const uint32_t exponents = config.dtype == CUBINET_FP16 ? 0x20002000 : 0x3c003c00;
  const int kind = dtype == WORDS ? 0 : dtype == CUBINET_E4M3 ? 1 : 2;
  dtype = kind == 2 ? config.dtype : dtype;
  const size_t words = count * item_bytes(dtype) / 4 + 1;
  if (words > pools[kind].count) {
    free(pools[kind].words);
    pools[kind].words = host_memory(4 * (pools[kind].count = words));
    uint64_t state = 1;
    for (size_t i = 0; i < words; ++i) {
      state = state * 6364136223846793005ULL + 1442695040888963407ULL;
      pools[kind].words[i] = ((uint32_t)(state >> 32) & masks[kind]) | (kind == 2 ? exponents : 0);
    }
  }
  return (Tensor){dtype, (const char *)pools[kind].words, count};
}

/* `dtype` is WORDS, e4m3, or any type of float for all three. Axes of one item do not matter. */
static Tensor find_tensor(const char *owner, const char *name, cubinet_dtype dtype, int rows,
                          int columns) {
  const size_t count = (size_t)rows * (size_t)columns;
  if (entries == NULL)
    return make_up(dtype, count);
  const json_t *entry = entry_of(owner, name), *shape = json_object_get(entry, "shape");
  if (entry == NULL)
    fail("%s has no tensor %s.%s", config.folder, owner, name);
  const cubinet_dtype stored = stored_type(owner, name);
  const bool is_float = stored != 0 && stored != WORDS && stored != CUBINET_E4M3;
  const bool is_typed = dtype == WORDS || dtype == CUBINET_E4M3 ? stored == dtype : is_float;
  const bool is_shaped =
      stored_count(owner, name) == count &&
      (rows == 1 || columns == 1 || json_integer_value(json_array_get(shape, 0)) == rows);
  if (!is_typed || !is_shaped)
    fail("%s.%s is %s %s, but config.json calls for %s [%d, %d]", owner, name,
         json_dumps(json_object_get(entry, "dtype"), JSON_ENCODE_ANY),
         json_dumps(shape, JSON_ENCODE_ANY),
         dtype == WORDS          ? "I32"
         : dtype == CUBINET_E4M3 ? "F8_E4M3"
                                 : "floats",
         rows, columns);
  return (Tensor){
      stored, (const char *)(intptr_t)json_integer_value(json_object_get(entry, "address")), count};
}

static float float_at(const Tensor *tensor, size_t index) {
  uint32_t bits = 0;
  float value = 0;
  memcpy(&bits, tensor->data + index * item_bytes(tensor->dtype), item_bytes(tensor->dtype));
  if (tensor->dtype == CUBINET_FP16) {
    const uint32_t wide = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13 |
                          ((bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0);
    memcpy(&value, &wide, sizeof value);
    return value * 0x1p112F;
  }
  bits <<= tensor->dtype == CUBINET_BF16 ? 16 : 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* The nearest value of `dtype`, in the low bits. */
static uint32_t encode(float value, cubinet_dtype dtype) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  if (dtype != CUBINET_FP16)
    return dtype == CUBINET_FP32 ? bits
           : isnan(value)        ? 0x7fff
                                 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const float size = fminf(fabsf(value), 0x1p16F);
  const int exponent = ilogbf(fmaxf(size, 0x1p-14F));
  const int code = (exponent + 14) * 1024 + (int)rintf(ldexpf(size, 10 - exponent));
  return isnan(value) ? 0x7fff : (bits >> 16 & 0x8000) | (uint32_t)code;
}

/* Copies `count` items from `first` on, as `dtype`. */
static void convert(char *target, cubinet_dtype dtype, const Tensor *tensor, size_t first,
                    size_t count) {
  const size_t bytes = item_bytes(dtype);
  if (dtype == tensor->dtype)
    memcpy(target, tensor->data + first * bytes, count * bytes);
  for (size_t i = 0; dtype != tensor->dtype && i < count; ++i)
    memcpy(target + i * bytes, &(uint32_t){encode(float_at(tensor, first + i), dtype)}, bytes);
}

static void upload_to(char *target, cubinet_dtype dtype, const Tensor *tensor) {
  const size_t bytes = tensor->count * item_bytes(dtype);
  char *converted = dtype != tensor->dtype ? host_memory(bytes) : NULL;
  if (converted != NULL)
    convert(converted, dtype, tensor, 0, tensor->count);
  copy_to_device(target, converted != NULL ? converted : tensor->data, bytes);
  free(converted);
}

static void *load_tensor(const char *owner, const char *name, cubinet_dtype dtype, int rows,
                         int columns) {
  const Tensor tensor = find_tensor(owner, name, dtype, rows, columns);
  char *target = device_memory(tensor.count * item_bytes(dtype));
  upload_to(target, dtype, &tensor);
  return target;
}
