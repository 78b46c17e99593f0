/* Streams and graphs. Work is done when it is submitted, unless it is captured. As on a GPU, a
 * kernel's fault is reported by the calls that follow it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cubin/support.h"
#include "driver/state.h"

/* A graph freezes the parameters of each launch. */
typedef struct Node {
  struct Node *next;
  Grid grid;
  _Alignas(16) char params[];
} Node;

/* A graph, or a stream with what it has captured so far. */
typedef struct Recording {
  Object object;
  Node *nodes;
  enum { IDLE, CAPTURING, RUINED } state;
} Recording;

static void append_node(Recording *recording, const Grid *grid) {
  Node **link = &recording->nodes;
  while (*link != NULL)
    link = &(*link)->next;
  Node *node = *link = allocate(sizeof *node + grid->kernel->params_bytes);
  node->grid = *grid;
  node->grid.params = memcpy(node->params, grid->params, grid->kernel->params_bytes);
}

static void release_nodes(Object *object) {
  for (Node **nodes = &((Recording *)object)->nodes; *nodes != NULL;) {
    Node *first = *nodes;
    *nodes = first->next;
    free(first);
  }
}

static void *copy_as_graph(const Recording *source) {
  Recording *graph = create_object(GRAPH, sizeof *graph, source->object.context, release_nodes);
  for (const Node *node = source->nodes; node != NULL; node = node->next)
    append_node(graph, &node->grid);
  return graph->object.handle;
}

DriverResult forbid_during_capture(void) {
  DriverResult result = DRIVER_SUCCESS;
  for (Object *object = objects; object != NULL; object = object->next)
    if (object->kind == STREAM && ((Recording *)object)->state != IDLE) {
      ((Recording *)object)->state = RUINED;
      result = DRIVER_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
  return result;
}

/* `stream` becomes null for a default stream. */
static DriverResult resolve(DriverStream handle, Recording **stream, Context **context) {
  *stream = find_object(STREAM, handle);
  if ((uintptr_t)handle <= DRIVER_LAST_DEFAULT_STREAM)
    return current_context(context);
  REQUIRE(*stream != NULL, INVALID_HANDLE);
  *context = (*stream)->object.context;
  return (*context)->fault;
}

DriverResult submit(DriverStream handle, const Context *owner, const Grid *grid) {
  Recording *stream = NULL;
  Context *context = NULL;
  PASS_ON(resolve(handle, &stream, &context));
  REQUIRE(context == owner, INVALID_HANDLE);
  if (stream == NULL)
    PASS_ON(forbid_during_capture());
  ++counts.launches;
  counts.dependent_launches += grid->starts_early;
  if (stream != NULL && stream->state != IDLE) {
    append_node(stream, grid);
    return DRIVER_SUCCESS;
  }
  const char *fault = run_grid(grid);
  if (fault != NULL) {
    fprintf(stderr, "simulated GPU: %s\n", fault);
    context->fault = DRIVER_ERROR_LAUNCH_FAILED;
  }
  return DRIVER_SUCCESS;
}

DriverResult cuStreamCreate(DriverStream *handle, unsigned flags) {
  BEGIN_CONTEXT_CALL();
  REQUIRE(flags <= 1, INVALID_VALUE);
  *handle = ((Object *)create_object(STREAM, sizeof(Recording), context, release_nodes))->handle;
  return DRIVER_SUCCESS;
}

DriverResult cuStreamGetCtx(DriverStream handle, DriverContext *context) {
  BEGIN_CALL();
  Recording *stream = NULL;
  return resolve(handle, &stream, context);
}

DriverResult cuStreamSynchronize(DriverStream handle) {
  BEGIN_CALL();
  Recording *stream = NULL;
  Context *context = NULL;
  PASS_ON(resolve(handle, &stream, &context));
  return forbid_during_capture();
}

DriverResult cuStreamBeginCapture_v2(DriverStream handle, unsigned mode) {
  BEGIN_CALL();
  Recording *stream = find_object(STREAM, handle);
  REQUIRE(stream != NULL, STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(mode == 0, NOT_SUPPORTED);
  REQUIRE(stream->state == IDLE, ILLEGAL_STATE);
  stream->state = CAPTURING;
  return DRIVER_SUCCESS;
}

DriverResult cuStreamEndCapture(DriverStream handle, DriverGraph *graph) {
  BEGIN_CALL();
  Recording *stream = find_object(STREAM, handle);
  REQUIRE(stream != NULL && stream->state != IDLE, ILLEGAL_STATE);
  *graph = stream->state == CAPTURING ? copy_as_graph(stream) : NULL;
  stream->state = IDLE;
  release_nodes(&stream->object);
  return *graph != NULL ? DRIVER_SUCCESS : DRIVER_ERROR_STREAM_CAPTURE_INVALIDATED;
}

DriverResult cuGraphInstantiateWithFlags(DriverGraphExec *executable, DriverGraph handle,
                                         unsigned long long flags) {
  BEGIN_CALL();
  const Recording *graph = find_object(GRAPH, handle);
  REQUIRE(graph != NULL && flags == 0, INVALID_VALUE);
  *executable = copy_as_graph(graph);
  return DRIVER_SUCCESS;
}

DriverResult cuGraphLaunch(DriverGraphExec handle, DriverStream stream) {
  BEGIN_CALL();
  const Recording *graph = find_object(GRAPH, handle);
  REQUIRE(graph != NULL, INVALID_VALUE);
  for (const Node *node = graph->nodes; node != NULL; node = node->next)
    PASS_ON(submit(stream, graph->object.context, &node->grid));
  return DRIVER_SUCCESS;
}

static DriverResult destroy(Kind kind, const void *handle) {
  Object *object = find_object(kind, handle);
  REQUIRE(object != NULL, INVALID_HANDLE);
  destroy_object(object);
  return DRIVER_SUCCESS;
}

DriverResult cuStreamDestroy_v2(DriverStream handle) {
  BEGIN_CALL();
  return destroy(STREAM, handle);
}

DriverResult cuGraphDestroy(DriverGraph handle) {
  BEGIN_CALL();
  return destroy(GRAPH, handle);
}

DriverResult cuGraphExecDestroy(DriverGraphExec handle) {
  BEGIN_CALL();
  return destroy(GRAPH, handle);
}
