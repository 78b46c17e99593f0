/* The commands of `cubinet`. Each returns the exit status. */
#ifndef CUBINET_CLI_COMMANDS_H
#define CUBINET_CLI_COMMANDS_H

#include "options.h"
#include "rows.h"

int list_kernels(const Options *options);
int match_request(const Options *options);
int extract_kernel(const Options *options);
int run_doctor(const Options *options);

/* One row of the table as a JSON object, the same in every command. */
void print_kernel_json(const cubinet_kernel *kernel);

#endif
