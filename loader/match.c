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
  return (row->features & KERNEL_PORTABLE) || !(query->portable_only || environment()->portable);
}

static bool accepts(const cubinet_property *property, int value) {
  return property->min <= value && value <= property->max &&
         (property->multiple == 0 || (value & (property->multiple - 1)) == 0);
}

/* How many of the demands the row meets before the first that it does not. */
static int demands_met(const KernelRow *row, const KernelQuery *query) {
  int met = 0;
  while (met < query->demand_count && accepts(&row->properties[met], query->demands[met]))
    ++met;
  return met;
}

static const KernelRow *cheapest_row(const KernelGroup *group, const KernelQuery *query,
                                     const cubinet_device *device) {
  const KernelRow *best = NULL, *rows = &kernel_table.rows[group->first_row];
  int best_cost = INT_MAX;
  for (const KernelRow *row = rows; row < rows + group->row_count; ++row) {
    if (demands_met(row, query) < query->demand_count || !row_fits(row, device) ||
        !is_allowed(row, query))
      continue;
    const int cost = query->cost != NULL ? query->cost(row, query->work) : 0;
    if (cost < best_cost) {
      best = row;
      best_cost = cost;
    }
  }
  return best;
}

/* Refusals */

static void add_value(Phrase *phrase, const cubinet_property *property, int value) {
  if (property->kind == CUBINET_PROPERTY_DTYPE)
    phrase_add(phrase, "%s", cubinet_dtype_name(value));
  else
    phrase_add(phrase, "%d", value);
}

static void add_accepted(Phrase *phrase, const cubinet_property *property) {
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
  add_value(&phrase, &row->properties[unmet], query->demands[unmet]);
  for (int i = 0; i < unmet; ++i) {
    phrase_add(&phrase, "%s%s ", i == 0 ? " (with " : ", ", row->properties[i].name);
    add_value(&phrase, &row->properties[i], query->demands[i]);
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
    const cubinet_property *next = NULL;
    for (int i = 0; i < kernel_table.row_count; ++i) {
      const KernelRow *row = &kernel_table.rows[i];
      if (!is_candidate(row, query, sm) || demands_met(row, query) != unmet)
        continue;
      const cubinet_property *property = &row->properties[unmet];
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
  if (unmet == query->demand_count)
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
  if (unmet < query->demand_count) {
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
  for (int i = 0; i < kernel_table.group_count; ++i) {
    const KernelGroup *group = &kernel_table.groups[i];
    if (group_serves(group, query, device->sm) && (*row = cheapest_row(group, query, device)))
      return CUBINET_OK;
  }
  return refuse(query, device);
}

static bool same_target(const KernelGroup *a, const KernelGroup *b) {
  return a->target.sm == b->target.sm && a->target.suffix == b->target.suffix;
}

cubinet_status find_helper(const KernelRow *main, const char *role, const KernelRow **helper) {
  for (int i = 0; i < kernel_table.group_count; ++i) {
    const KernelGroup *group = &kernel_table.groups[i];
    if (same_target(group, main->group) && strcmp(group->role, role) == 0 &&
        strcmp(group->op, main->group->op) == 0) {
      *helper = &kernel_table.rows[group->first_row];
      return CUBINET_OK;
    }
  }
  return FAIL(CUBINET_UNSUPPORTED, "there is no %s kernel to go with %s%s", role, main->name,
              filter_note().text);
}

/* Every target has the same portable variants, so the most preferred one that runs is enough. */
bool is_selectable(const KernelRow *row, const cubinet_device *device) {
  const KernelGroup *preferred = kernel_table.groups;
  while (preferred < row->group && !target_runs_on(&preferred->target, device->sm))
    ++preferred;
  return same_target(preferred, row->group) && target_runs_on(&preferred->target, device->sm) &&
         row_fits(row, device);
}
