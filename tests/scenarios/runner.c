/* Runs the scenarios that it is linked with. Arguments are globs over their names. */
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check/arguments.h"
#include "scenarios/scenario.h"

enum { SECONDS_ALLOWED = 300 };

/* What children tell the parent, which stays away from the driver. */
static struct Shared {
  Verdict verdict;
  Verdict absence;
  cubinet_device device;
  bool is_simulated;
} * shared;

Verdict *verdict;
Random draws;

static Scenario scenarios[256];
static int scenario_count;
static const Scenario *running;

void add_scenario(Scenario scenario) {
  if (scenario_count == COUNT(scenarios))
    give_up("there are too many scenarios");
  scenarios[scenario_count++] = scenario;
}

void end_with_failure(void) {
  fflush(NULL);
  _exit(1);
}

static bool children_succeed(void (*body)(void), int copies) {
  fflush(NULL);
  for (int i = 0; i < copies; ++i) {
    const pid_t child = fork();
    if (child < 0)
      give_up("cannot fork");
    if (child == 0) {
      alarm(SECONDS_ALLOWED);
      body();
      exit(0);
    }
  }
  bool succeeded = true;
  for (int status = 0; wait(&status) > 0;)
    if (WIFSIGNALED(status))
      succeeded = fail(verdict, "killed by %s", strsignal(WTERMSIG(status)));
    else if (WEXITSTATUS(status) != 0)
      succeeded = fail(verdict, "exit status %d", WEXITSTATUS(status));
  return succeeded;
}

void run_in_children(void (*body)(void), int copies) {
  if (!children_succeed(body, copies))
    end_with_failure();
}

static void look_for_gpu(void) {
  if (!open_gpu())
    skip(&shared->absence, cubinet_last_error());
  shared->device = gpu.device;
  shared->is_simulated = gpu.sim != NULL;
}

static void run_body(void) {
  if (running->needs == OPEN_GPU)
    EXPECT(open_gpu());
  running->run();
}

static void run_one(const Scenario *scenario, uint64_t seed) {
  running = scenario;
  draws = random_for(seed, scenario->name);
  *verdict = shared->absence;
  if (scenario->needs == COLD_SIM && !shared->is_simulated)
    skip(verdict, "needs the simulated driver");
  if (verdict->outcome != SKIPPED)
    children_succeed(run_body, 1);
  report(&(Result){.name = scenario->name, .verdict = *verdict});
}

static bool matches_a_scenario(const char *glob) {
  for (int i = 0; i < scenario_count; ++i)
    if (fnmatch(glob, scenarios[i].name, 0) == 0)
      return true;
  return false;
}

int main(int argc, char **argv) {
  const uint64_t seed = environment_seed(1);
  for (int i = 1; i < argc; ++i)
    if (!matches_a_scenario(argv[i])) {
      fprintf(stderr, "%s: no scenario's name matches \"%s\"\n", program_invocation_short_name,
              argv[i]);
      return 2;
    }
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED)
    give_up("cannot map shared memory");
  verdict = &shared->verdict;
  if (!children_succeed(look_for_gpu, 1))
    give_up("looking for a GPU ended with: %s", verdict->reason);
  begin_report(false, shared->absence.outcome == SKIPPED ? NULL : shared->device.name, seed);
  for (const Scenario *scenario = scenarios; scenario < scenarios + scenario_count; ++scenario) {
    bool selected = argc == 1;
    for (int i = 1; i < argc; ++i)
      selected |= fnmatch(argv[i], scenario->name, 0) == 0;
    if (selected)
      run_one(scenario, seed);
  }
  return end_report();
}
