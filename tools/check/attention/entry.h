/* Runs cases on one attention entry, and has those that decode and append entries share. */
#pragma once

#include "check/attention/case.h"
#include "check/operator.h"

#define LENGTHS(array) .batch = COUNT(array), .lengths = (array)

typedef struct Entry {
  cubinet_kernel kernel;
  int tile_tokens;
  int tile_rows;
  int rows;            /* of a KV head in a shared case's largest request; 0 for one query each */
  int required_helper; /* an index that each plan must contain, or -1 */
  Random *random;
  Verdict *verdict;
} Entry;

Entry make_entry(int index, Random *random, Verdict *verdict);

/* The largest value that the entry serves. */
int property(const Entry *entry, const char *name);

bool has_role(const Entry *entry, const char *role);

/* On a slow GPU, an entry and its twin of the other dtype take every other one of some cases. */
bool leaves_to_twin(const Entry *entry, int number);

/* Forces the entry, with its own data types and, unless the case has others, head dims. It checks
 * the result, and replays the call in a graph. */
void run_case(const Entry *entry, const char *name, AttentionSpec spec);

/* Alters a sound case before its launch, and may name a request that it spoils. */
typedef void Change(AttentionCase *test);

/* As run_case, without the replay. `samples` is as for verify_attention_case. */
void run_changed_case(const Entry *entry, const char *name, AttentionSpec spec, Change *change,
                      int samples);

Check check_decode, check_combine, check_common_combine, check_shared_common_combine,
    check_options_combine, check_shared_options_combine, check_latent, check_latent_combine,
    check_append, check_append_helper, check_lists;

void bench_host_time(const char *kernel_name, Random *random, Result *result);

/* Head dims, each option alone, and options at random. */
void check_shared_cases(const Entry *entry);

/* Each has its own combining kernel. */
void check_plain_prefixes(const Entry *entry);
void check_prefixes_with_common_options(const Entry *entry);
void check_prefixes_with_any_options(const Entry *entry);

void check_bounds(const Entry *entry);
void check_long_contexts(const Entry *entry);

/* A helper cannot be forced, so it runs with the first and the last kernel of `role`. */
void check_helper(int index, const char *role, void (*cases)(const Entry *), Random *random,
                  Verdict *verdict);
