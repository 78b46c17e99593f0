#include "match.h"

#include <limits.h>
#include <string.h>

#include "compatibility.h"
#include "environment.h"
#include "status.h"

static bool group_serves(const KernelGroup *group, const KernelQuery *query, int sm) {
  return target_runs_on(&group->target, sm) && strcmp(group->role, query->role) == 0 &&
         strcmp(group->op, query->op) == 0;
}

static bool is_allowed(const KernelRow *row, const KernelQuery *query) {
  if (row->backend == PORTABLE_BACKEND)
    return true;
  return !query->portable_only && !environment()->portable &&
         (row->backend <= LATEST_PROVEN_BACKEND || environment()->unproven ||
          query->forced_name != NULL);
}

static int requested(const KernelQuery *query, int property) {
  return query->request != NULL ? ((const int *)query->request)[property] : 0;
}

static bool accepts(const KernelProperty *property, int value) {
  return property->kind == CUBINET_PROPERTY_NUMBER ||
         (property->min <= value && value <= property->max &&
          (property->multiple == 0 || (value & (property->multiple - 1)) == 0));
}

/* How many of the row's properties admit the request before the first that does not. */
static int demands_met(const KernelRow *row, const KernelQuery *query) {
  int met = 0;
  while (met < row->property_count && accepts(&row->properties[met], requested(query, met)))
    ++met;
  return met;
}

const KernelRow *find_kernel(const KernelQuery *query, const cubinet_device *device) {
  const KernelRow *best = NULL;
  float best_cost = 0;
  for (const KernelGroup *group = kernel_table.groups;
       group < kernel_table.groups + kernel_table.group_count; ++group) {
    const int count = group_serves(group, query, device->sm) ? group->row_count : 0;
    for (const KernelRow *row = &kernel_table.rows[group->first_row], *end = row + count; row < end;
         ++row) {
      if (demands_met(row, query) < row->property_count || !row_fits(row, device) ||
          !is_allowed(row, query))
        continue;
      const float cost = query->cost != NULL ? query->cost(row, query->work) : 0;
      if (best == NULL || cost < best_cost) {
        best = row;
        best_cost = cost;
      }
    }
  }
  return best;
}

/* Refusals */

static void add_value(Phrase *phrase, const KernelProperty *property, int value) {
  if (property->kind == CUBINET_PROPERTY_DTYPE)
    phrase_add(phrase, "%s", cubinet_dtype_name(value));
  else
    phrase_add(phrase, "%d", value);
}

static void add_accepted(Phrase *phrase, const KernelProperty *property) {
  if (phrase->text[0] != '\0')
    phrase_add(phrase, ", ");
  add_value(phrase, property, property->min);
  if (property->max != property->min) {
    phrase_add(phrase, " to ");
    add_value(phrase, property, property->max);
  }
  if (property->multiple > 1)
    phrase_add(phrase, " in steps of %d", property->multiple);
}

/* Such as "dtype bf16 (with head_dim 128, kv_dtype fp16)". */
static Phrase describe_demand(const KernelRow *row, const KernelQuery *query, int unmet) {
  Phrase phrase = {0};
  phrase_add(&phrase, "%s ", row->properties[unmet].name);
  add_value(&phrase, &row->properties[unmet], requested(query, unmet));
  for (int i = 0; i < unmet; ++i) {
    phrase_add(&phrase, "%s%s ", i == 0 ? " (with " : ", ", row->properties[i].name);
    add_value(&phrase, &row->properties[i], requested(query, i));
  }
  phrase_add(&phrase, "%s", unmet > 0 ? ")" : "");
  return phrase;
}

static bool is_candidate(const KernelRow *row, const KernelQuery *query, int sm) {
  return group_serves(row->group, query, sm) && is_allowed(row, query);
}

/* The values of property `unmet` among the rows that get as far as it, in rising order. */
static Phrase list_accepted(const KernelQuery *query, int sm, int unmet) {
  Phrase phrase = {0};
  for (int covered = INT_MIN;;) {
    const KernelProperty *next = NULL;
    for (int i = 0; i < kernel_table.row_count; ++i) {
      const KernelRow *row = &kernel_table.rows[i];
      if (!is_candidate(row, query, sm) || demands_met(row, query) != unmet)
        continue;
      const KernelProperty *property = &row->properties[unmet];
      if (property->max > covered && (next == NULL || property->min < next->min ||
                                      (property->min == next->min && property->max > next->max)))
        next = property;
    }
    if (next == NULL)
      return phrase;
    add_accepted(&phrase, next);
    covered = next->max;
  }
}

static bool serves_gpu(int sm) {
  for (int i = 0; i < kernel_table.group_count; ++i)
    if (target_runs_on(&kernel_table.groups[i].target, sm))
      return true;
  return false;
}

static cubinet_status refuse(const KernelQuery *query, const cubinet_device *device) {
  const KernelRow *nearest = NULL;
  int unmet = -1;
  for (int i = 0; i < kernel_table.row_count; ++i) {
    const KernelRow *row = &kernel_table.rows[i];
    if (is_candidate(row, query, device->sm) && demands_met(row, query) > unmet) {
      nearest = row;
      unmet = demands_met(row, query);
    }
  }
  if (nearest == NULL && !serves_gpu(device->sm))
    return refuse_gpu(device->sm);
  if (nearest == NULL)
    return FAIL(CUBINET_UNSUPPORTED, "there is no %s %s kernel for sm_%d%s", query->op, query->role,
                device->sm, filter_note().text);
  if (unmet == nearest->property_count)
    return check_row_runs_on(nearest, device);
  return FAIL(CUBINET_UNSUPPORTED, "no %s kernel for sm_%d serves %s; accepted: %s%s", query->op,
              device->sm, describe_demand(nearest, query, unmet).text,
              list_accepted(query, device->sm, unmet).text, filter_note().text);
}

/* Choices */

const KernelRow *row_named(const char *name) {
  for (int i = 0; i < kernel_table.row_count; ++i)
    if (strcmp(kernel_table.rows[i].name, name) == 0)
      return &kernel_table.rows[i];
  return NULL;
}

const char *forced_in_role(const char *name, const char *op, const char *role) {
  const KernelRow *row = name != NULL ? row_named(name) : NULL;
  return row != NULL && strcmp(row->group->op, op) == 0 && strcmp(row->group->role, role) != 0
             ? NULL
             : name;
}

static cubinet_status match_forced(const KernelQuery *query, const cubinet_device *device,
                                   const KernelRow **result) {
  const KernelRow *row = row_named(query->forced_name);
  if (row == NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "kernel_name \"%.100s\" is not in the table; cubinet list-kernels shows it%s",
                query->forced_name, filter_note().text);
  if (strcmp(row->group->op, query->op) != 0 || strcmp(row->group->role, query->role) != 0)
    return FAIL(CUBINET_UNSUPPORTED, "kernel_name %s is for %s %s, and this call needs %s %s",
                row->name, row->group->op, row->group->role, query->op, query->role);
  TRY(check_row_runs_on(row, device));
  if (!is_allowed(row, query))
    return FAIL(CUBINET_UNSUPPORTED, "kernel_name %s is not portable, and only such are allowed",
                row->name);
  const int unmet = demands_met(row, query);
  if (unmet < row->property_count) {
    Phrase accepted = {0};
    add_accepted(&accepted, &row->properties[unmet]);
    return FAIL(CUBINET_UNSUPPORTED, "kernel_name %s does not serve %s; accepted: %s", row->name,
                describe_demand(row, query, unmet).text, accepted.text);
  }
  *result = row;
  return CUBINET_OK;
}

cubinet_status match_kernel(const KernelQuery *query, const cubinet_device *device,
                            const KernelRow **row) {
  if (query->forced_name != NULL)
    return match_forced(query, device, row);
  return (*row = find_kernel(query, device)) != NULL ? CUBINET_OK : refuse(query, device);
}

static float distance_from(const KernelRow *row, const void *main) {
  return strcmp(row->group->target.name, ((const KernelRow *)main)->group->target.name) != 0 ? 1
                                                                                             : 0;
}

cubinet_status find_helper(const KernelRow *main, const char *role, const cubinet_device *device,
                           const KernelRow **helper) {
  const KernelQuery query = {
      .op = main->group->op, .role = role, .cost = distance_from, .work = main};
  return match_kernel(&query, device, helper);
}

static bool runs_on(const KernelRow *row, const cubinet_device *device) {
  return target_runs_on(&row->group->target, device->sm) && row_fits(row, device);
}

/* A variant costs the same on every target, so only its most specific one that runs can win. */
bool is_selectable(const KernelRow *row, const cubinet_device *device) {
  const KernelRow *first = &kernel_table.rows[row->variant];
  while (first < row && (first->variant != row->variant || !runs_on(first, device)))
    ++first;
  return first == row && runs_on(row, device);
}
