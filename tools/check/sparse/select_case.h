/* One call of select_keys. Its scores are compared with fp64, and its lists with its own scores. */
#pragma once

#include "check/rows/case.h"

/* Given scores; RANDOM_KEYS has the call work them out. */
typedef enum ScoreKind {
  RANDOM_KEYS,
  DISTINCT_SCORES,
  FEW_SCORES,
  CLOSE_SCORES,
  ONE_NAN
} ScoreKind;

/* Requests have up to max_q_len queries and max_kv_len tokens; when timed, just so many. */
typedef struct SelectShape {
  cubinet_select_keys_args args; /* without pointers and strides */
  ScoreKind kind;
  int room; /* of a page table, in tokens; 0 for max_kv_len */
  bool has_weights, has_first_keys, is_timed;
} SelectShape;

/* `shape.more` is a SelectShape. */
cubinet_status create_select_case(RowCase *test, RowShape shape, Random *random,
                                  cubinet_plan *plan);

/* After run_row_case: without an output for the scores, the lists must be the same. */
void check_lists_without_scores(RowCase *test, Verdict *verdict);
