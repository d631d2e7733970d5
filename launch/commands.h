#pragma once

#include <stdio.h>

enum { HVD_EXIT_USAGE = 2 };

/* Prints the usage text and returns `status`. */
int hvd_usage(FILE *out, int status);

/* Each command gets the arguments from its own name on, and returns the exit status. */
int hvd_command_config(int argc, char **argv);
