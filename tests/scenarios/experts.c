/* A mixture of experts in a graph. */
#include "check/experts/moe_case.h"
#include "scenarios/scenario.h"

/* The second routing sends all tokens to the same experts, which takes the most tiles for each. */
SCENARIO("moe/one-graph-serves-any-routing", one_graph_serves_any_routing, OPEN_GPU) {
  MoeSpec spec = {{.m = 40, .experts = 9, .top_k = 2, .activation = CUBINET_ACTIVATION_SILU},
                  {CUBINET_FP16, 0, CUBINET_FP16, .n = 64, .k = 72},
                  .kinds = MOST_KINDS,
                  .is_gated = true};
  MoeCase test;
  if (create_moe_case(&test, &spec, &draws, verdict)) {
    queue_moe(&test.args, verdict);
    begin_capture();
    queue_moe(&test.args, verdict);
    DriverGraphExec graph = end_capture();
    for (spec.routing = EVENLY; spec.routing <= BY_ZIPF; ++spec.routing) {
      Buffer ids = create_expert_ids(&spec, &draws);
      memcpy(test.ids.host, ids.host, ids.bytes);
      upload(&test.ids);
      GPU_CALL(cuGraphLaunch, graph, gpu.stream);
      verify_moe_case(&test, spec.args.m, verdict);
      destroy_buffer(&ids);
    }
    GPU_CALL(cuGraphExecDestroy, graph);
  }
  destroy_moe_case(&test);
}
