/* cubinet-scenarios [GLOB...] */
#include "scenarios/scenario.h"

int main(int argc, char **argv) {
  const Scenario *const lists[] = {attention_scenarios, option_scenarios,  append_scenarios,
                                   latent_scenarios,    gemm_scenarios,    weight_scenarios,
                                   limit_scenarios,     context_scenarios, green_scenarios,
                                   process_scenarios};
  return run_scenarios(lists, sizeof lists / sizeof(Scenario *), argc, argv);
}
