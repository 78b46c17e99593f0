#include "check/recurrent/batch.h"

#include <stdlib.h>
#include <string.h>

#include "check/formats.h"

enum { PADDING_TOKENS = 3, MOST_TIMED_TOKENS = 8192 };

static int32_t *integers(const Buffer *buffer) {
  return (int32_t *)buffer->host;
}

static size_t element_bytes(const Batch *batch) {
  return batch->shape.dtype == CUBINET_FP32 ? 4 : 2;
}

static int first_token(const Batch *batch, int request) {
  return batch->offsets.host != NULL ? integers(&batch->offsets)[request]
                                     : request * batch->shape.longest;
}

/* One head of a state in a pool; `pool` is null if the slot is outside. */
typedef struct Place {
  const Buffer *pool;
  size_t first;
} Place;

static Place place_of(const Batch *batch, bool is_save, int slot, int head) {
  const cubinet_states *args = &batch->args;
  const bool is_apart = is_save && args->save_pool != NULL;
  if (slot < args->first_slot || slot >= (is_apart ? args->save_slot_count : args->slot_count))
    return (Place){0};
  return (Place){is_apart ? &batch->save_pool : &batch->pool,
                 (size_t)(slot * (is_apart ? args->save_slot_stride : args->slot_stride) +
                          head * batch->head_stride)};
}

static size_t cell_of(const Batch *batch, Place place, int cell) {
  return place.first + (size_t)(cell / batch->shape.columns * batch->row_stride +
                                cell % batch->shape.columns * batch->column_stride);
}

static Place save_of(const Batch *batch, int request, int number, int head) {
  if (number < 0 || number >= batch->args.save_count)
    return (Place){0};
  return place_of(batch, true,
                  integers(&batch->save_slots)[request * batch->args.save_slots_stride + number],
                  head);
}

static Place start_of(const Batch *batch, int request, int head) {
  if (batch->accepted.host != NULL && !batch->shape.drafts_in_slot)
    return save_of(batch, request, integers(&batch->accepted)[request] - 1, head);
  return place_of(batch, false,
                  batch->slots.host != NULL
                      ? integers(&batch->slots)[request * batch->args.slots_stride]
                      : request,
                  head);
}

static bool has_state(const Batch *batch, int request) {
  return !(batch->flags & CUBINET_STATES_FROM_ZERO) &&
         (batch->has_state.host == NULL || batch->has_state.host[request] != 0);
}

/* Creating */

static void create_offsets(Batch *batch, Random *random) {
  const BatchShape *shape = &batch->shape;
  batch->offsets = create_input(sizeof(int32_t) * (size_t)(shape->batch + 1));
  int32_t *offsets = integers(&batch->offsets);
  offsets[0] = random_below(random, 2) * PADDING_TOKENS;
  for (int i = 0; i < shape->batch; ++i)
    offsets[i + 1] = offsets[i] + shape->lengths[i];
  batch->args.tokens = offsets[shape->batch] + PADDING_TOKENS;
  batch->args.max_q_len = shape->longest;
}

/* Hands out each of a pool's slots once, in a scrambled order, but now and then one outside it. */
typedef struct Dealer {
  int first, count, dealt;
  bool is_exact;
} Dealer;

static int deal(Dealer *dealer, Random *random) {
  if (!dealer->is_exact && one_in(random, 8))
    return one_in(random, 2) ? dealer->first - 1 : dealer->first + dealer->count;
  return dealer->first + (int)((int64_t)dealer->dealt++ * 104729 % dealer->count);
}

static Buffer create_table(int rows, int64_t stride, int width, Dealer *dealer, Random *random) {
  const Buffer table = create_input(sizeof(int32_t) * (size_t)((rows - 1) * stride + width));
  for (int i = 0; i < rows * width; ++i)
    integers(&table)[i / width * stride + i % width] = deal(dealer, random);
  return table;
}

/* From `least` to `most`. */
static Buffer create_integers(int count, int least, int most, Random *random) {
  const Buffer buffer = create_input(sizeof(int32_t) * (size_t)count);
  for (int i = 0; i < count; ++i)
    integers(&buffer)[i] = least + random_below(random, most - least + 1);
  return buffer;
}

static void choose_saves(Batch *batch, Random *random) {
  cubinet_states *args = &batch->args;
  const BatchShape *shape = &batch->shape;
  if (shape->errand == BOUNDARIES) {
    args->save_count = 1 + random_below(random, 3);
    args->save_interval = args->save_count == 1 ? 1 + random_below(random, shape->longest)
                                                : 16 * (1 + shape->longest / 64);
    if (!one_in(random, 3))
      batch->first_saves = create_integers(shape->batch, -1, shape->longest / 2 + 1, random);
  } else if (shape->errand == TREE) {
    args->save_count = shape->longest;
    args->parents_stride = shape->longest;
    batch->parents = create_integers(shape->batch * shape->longest, -1, shape->longest / 2, random);
    batch->flags |= CUBINET_STATES_KEEP;
  } else if (shape->errand == DRAFTS) {
    args->save_count = shape->drafts_in_slot ? 0 : shape->longest;
    batch->accepted = create_integers(shape->batch, 1, shape->longest, random);
  }
}

static void create_pools(Batch *batch, Random *random) {
  cubinet_states *args = &batch->args;
  const BatchShape *shape = &batch->shape;
  const int saves = shape->batch * args->save_count, gap = shape->is_timed ? 0 : 8;
  const bool saves_apart = saves > 0 && one_in(random, 2);
  const size_t bytes = element_bytes(batch);
  args->first_slot = random_below(random, 2);
  Dealer own = {args->first_slot, shape->batch + (saves_apart ? 0 : saves), 0, shape->is_timed};
  Dealer apart = {args->first_slot, saves};
  args->slot_count = own.first + own.count;
  args->slot_stride = shape->heads * batch->head_stride + (one_in(random, 6) ? gap / 8 : gap);
  batch->pool = (shape->is_timed ? create_repeating : create_output)(
      bytes * (size_t)(args->slot_count * args->slot_stride));
  if (saves_apart) {
    args->save_slot_count = apart.first + apart.count;
    args->save_slot_stride = shape->heads * batch->head_stride + 2 * (int64_t)gap;
    batch->save_pool =
        create_output(bytes * (size_t)(args->save_slot_count * args->save_slot_stride));
  }
  const bool starts_from_save = shape->errand == DRAFTS && !shape->drafts_in_slot;
  if (!starts_from_save && (shape->is_timed || saves > 0 || !one_in(random, 4))) {
    args->slots_stride = 1 + random_below(random, 2);
    batch->slots = create_table(shape->batch, args->slots_stride, 1, &own, random);
  }
  if (saves > 0) {
    (saves_apart ? &apart : &own)->is_exact = shape->errand == TREE;
    args->save_slots_stride = args->save_count + random_below(random, 2);
    batch->save_slots = create_table(shape->batch, args->save_slots_stride, args->save_count,
                                     saves_apart ? &apart : &own, random);
  }
}

/* Eighths are exact in every format. */
static double draw_cell(Random *random) {
  return (random_below(random, 33) - 16) / 8.0;
}

static void fill_states(Batch *batch, Random *random) {
  const BatchShape *shape = &batch->shape;
  if (shape->is_timed) {
    for (size_t i = 0; i < batch->pool.period / element_bytes(batch); ++i)
      set_number(&batch->pool, shape->dtype, i, draw_cell(random));
    return;
  }
  batch->flags |= (one_in(random, 8) ? CUBINET_STATES_FROM_ZERO : 0U) |
                  (one_in(random, 8) ? CUBINET_STATES_KEEP : 0U);
  if (one_in(random, 2))
    batch->has_state = create_input((size_t)shape->batch);
  for (int request = 0; request < shape->batch; ++request) {
    if (batch->has_state.host != NULL)
      batch->has_state.host[request] = (unsigned char)random_below(random, 3);
    for (int head = 0; head < shape->heads && has_state(batch, request); ++head) {
      const Place place = start_of(batch, request, head);
      for (int cell = 0; cell < shape->rows * shape->columns && place.pool != NULL; ++cell)
        set_number(place.pool, shape->dtype, cell_of(batch, place, cell), draw_cell(random));
    }
  }
}

/* clang-format off */
#define BUFFERS(X)                                                                                 \
  X(offsets, q_offsets) X(slots, slots) X(has_state, has_state) X(accepted, accepted)              \
  X(parents, parents) X(save_slots, save_slots) X(first_saves, first_saves) X(pool, pool)          \
  X(save_pool, save_pool)
/* clang-format on */

void create_batch(Batch *batch, BatchShape shape, Random *random) {
  *batch = (Batch){
      shape, {.batch = shape.batch, .tokens = shape.batch * shape.longest, .dtype = shape.dtype}};
  const int gap = shape.is_timed ? 0 : 8 * random_below(random, 2);
  batch->row_stride = shape.is_transposed ? 1 : shape.columns + gap;
  batch->column_stride = shape.is_transposed ? shape.rows : 1;
  batch->head_stride = (int64_t)shape.rows * (shape.columns + gap);
  if (shape.lengths != NULL)
    create_offsets(batch, random);
  if (shape.errand != STATELESS) {
    choose_saves(batch, random);
    create_pools(batch, random);
    batch->args.save_pool = device_pointer(&batch->save_pool, 0);
    fill_states(batch, random);
  }
#define SEND(buffer, field)                                                                        \
  if ((batch->args.field = device_pointer(&batch->buffer, 0)) != NULL)                             \
    upload(&batch->buffer);
  BUFFERS(SEND)
}

void destroy_batch(Batch *batch) {
#define DESTROY(buffer, field) destroy_buffer(&batch->buffer);
  BUFFERS(DESTROY)
}

/* Verifying */

typedef struct Walk {
  const Batch *batch;  /* whose pools are as the call left them */
  const Batch *before; /* and as it found them; whatever it may write is then copied here */
  const Recurrence *recurrence;
  Verdict *verdict;
  int request, head;
} Walk;

static Place earlier(const Walk *walk, Place place) {
  return (Place){place.pool == &walk->batch->pool ? &walk->before->pool : &walk->before->save_pool,
                 place.first};
}

/* Of so many values whose squares add up to `size`. A total decay leaves numbers below the range in
 * which their format has all its digits. */
static void judge(const Walk *walk, double difference, double size, int count, double tolerance,
                  const char *what, int position) {
  const double least = walk->recurrence->dtype == CUBINET_FP16 ? 0x1p-14 : 0x1p-110;
  const double error = sqrt(difference / fmax(size, count * least * least));
  walk->verdict->error = fmax(walk->verdict->error, error);
  if (!(error <= tolerance))
    fail(walk->verdict, "%s of token %d, request %d, head %d has an error of %.2g (errand %d)",
         what, position, walk->request, walk->head, error, walk->batch->shape.errand);
}

static void check_rows(const Walk *walk, Place place, int first_row, const double *state, int rows,
                       int position) {
  const Batch *batch = walk->batch;
  const size_t bytes = element_bytes(batch);
  double difference = 0, size = 0;
  if (place.pool == NULL || batch->shape.is_timed)
    return;
  for (int i = 0; i < rows * batch->shape.columns; ++i) {
    const size_t cell = cell_of(batch, place, first_row * batch->shape.columns + i);
    const double error = number_at(place.pool, batch->shape.dtype, cell, 0) - state[i];
    difference += error * error;
    size += state[i] * state[i];
    memcpy(earlier(walk, place).pool->host + cell * bytes, place.pool->host + cell * bytes, bytes);
  }
  judge(walk, difference, size, rows * batch->shape.columns, walk->recurrence->state_tolerance,
        "the state", position);
}

/* Leaves POISON in its place, so that at the end all of `out` must be that. */
static void check_output(const Walk *walk, int token, const double *right, double least_size) {
  const Recurrence *how = walk->recurrence;
  const size_t first = (size_t)(token * how->token_stride + walk->head * how->head_stride);
  double difference = 0, size = 0;
  for (size_t i = 0; i < (size_t)how->width; ++i) {
    const double error = number_at(how->out, how->dtype, first + i, 0) - right[i];
    difference += error * error;
    size += right[i] * right[i];
  }
  memset(how->out->host + 2 * first, POISON, 2 * (size_t)how->width);
  judge(walk, difference, fmax(size, least_size * least_size), how->width, how->tolerance,
        "the output", token - first_token(walk->batch, walk->request));
}

static Place save_after(const Walk *walk, int tokens) {
  const Batch *batch = walk->batch;
  const int interval = batch->args.save_interval != 0 ? batch->args.save_interval : 1;
  const int first =
      batch->first_saves.host != NULL ? integers(&batch->first_saves)[walk->request] : interval;
  return first < 1 || tokens < first || (tokens - first) % interval != 0
             ? (Place){0}
             : save_of(batch, walk->request, (tokens - first) / interval, walk->head);
}

static void walk_request(const Walk *walk) {
  const Batch *batch = walk->batch;
  const BatchShape *shape = &batch->shape;
  const int first = first_token(batch, walk->request);
  const int length = first_token(batch, walk->request + 1) - first;
  const bool has_window = shape->errand == DRAFTS && shape->drafts_in_slot;
  const int rows = has_window ? shape->rows - shape->longest + 1 : shape->rows;
  const int first_row = has_window ? integers(&batch->accepted)[walk->request] - 1 : 0;
  const size_t cells = (size_t)rows * (size_t)shape->columns;
  const size_t kept = shape->errand == TREE ? (size_t)length + 1 : 1;
  const Place start = start_of(batch, walk->request, walk->head);
  const bool is_skipped = start.pool == NULL && shape->errand != STATELESS;
  const bool starts_from_save = shape->errand == DRAFTS && !has_window;
  const Place end = batch->flags & CUBINET_STATES_KEEP || starts_from_save ? (Place){0} : start;
  double *states = allocate(kept * cells + (size_t)walk->recurrence->width, sizeof *states);
  double *output = states + kept * cells, *state = states;
  for (int i = 0; i < (int)cells && start.pool != NULL && has_state(batch, walk->request); ++i)
    state[i] = number_at(earlier(walk, start).pool, shape->dtype,
                         cell_of(batch, start, first_row * shape->columns + i), 0);
  for (int t = 0; t < length && is_skipped; ++t)
    check_output(walk, first + t, output, 0);
  for (int t = 0; t < length && !is_skipped && (!shape->is_timed || t < MOST_TIMED_TOKENS); ++t) {
    if (shape->errand == TREE) {
      const int parent = integers(&batch->parents)[walk->request * shape->longest + t];
      state = memcpy(states + (size_t)(t + 1) * cells,
                     states + (size_t)(parent >= 0 && parent < t ? parent + 1 : 0) * cells,
                     cells * sizeof *state);
    }
    const Recurrence *how = walk->recurrence;
    check_output(walk, first + t, output,
                 how->advance(how->test, first + t, walk->head, state, output));
    check_rows(walk, save_after(walk, t + 1), 0, state, rows, t);
    if (has_window || t == length - 1)
      check_rows(walk, end, has_window ? t : 0, state, rows, t);
  }
  free(states);
}

static Buffer copy_of(const Buffer *buffer) {
  Buffer copy = *buffer;
  copy.host = allocate(buffer->period + 1, 1);
  if (buffer->host != NULL)
    memcpy(copy.host, buffer->host, buffer->period);
  return copy;
}

static bool has_changed(const Buffer *before, const Buffer *after) {
  return after->host != NULL && memcmp(before->host, after->host, after->period) != 0;
}

void verify_batch(Batch *batch, const Recurrence *recurrence, Verdict *verdict) {
  const BatchShape *shape = &batch->shape;
  const Batch before = {.pool = copy_of(&batch->pool), .save_pool = copy_of(&batch->save_pool)};
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(recurrence->out) || !download(&batch->pool) || !download(&batch->save_pool))
    fail(verdict, "guard bytes were overwritten");
  for (int request = 0; request < shape->batch; ++request)
    for (int head = 0; head < shape->heads; ++head)
      if (!shape->is_timed || (request == shape->batch - 1 && head % (shape->heads / 2 + 1) == 0))
        walk_request(&(Walk){batch, &before, recurrence, verdict, request, head});
  for (size_t i = 0; i < recurrence->out->bytes && !shape->is_timed; ++i)
    if (recurrence->out->host[i] != POISON)
      fail(verdict, "byte %zu of out belongs to no request, but was written", i);
  if (!shape->is_timed && (has_changed(&before.pool, &batch->pool) ||
                           has_changed(&before.save_pool, &batch->save_pool)))
    fail(verdict, "a pool was written outside the states that are due (errand %d)", shape->errand);
  free(before.pool.host);
  free(before.save_pool.host);
}
