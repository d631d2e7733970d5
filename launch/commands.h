#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

enum { HVD_EXIT_USAGE = 2, HVD_LIBRARY_PATH_MAX = PATH_MAX + 32 };

/* Prints the usage text and returns `status`. */
int hvd_usage(FILE *out, int status);

/* Each command gets the arguments from its own name on, and returns the exit status. */
int hvd_command_config(int argc, char **argv);
int hvd_command_doctor(int argc, char **argv);
int hvd_command_run(int argc, char **argv);

/* What `run` becomes once it is preloaded, and the library has made ranks of it. */
#define HVD_RANK_COMMAND "_rank"
int hvd_command_rank(int argc, char **argv);

/* The library lies beside this program. Returns why it cannot be preloaded, or NULL. */
const char *hvd_find_library(char self[PATH_MAX], char library[HVD_LIBRARY_PATH_MAX]);

/* For HvdConfigRequest. */
void hvd_print_complaint(void *context, bool is_error, const char *message);
