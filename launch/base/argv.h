/* Builds command lines, and quotes arguments so that they survive launchers and shells. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* `at` ends with NULL. The arguments are never freed, and running out of memory ends the process. */
typedef struct {
    char **at;
    size_t count;
} HvdArgv;

__attribute__((format(printf, 2, 3))) void hvd_argv_add(HvdArgv *args, const char *format, ...);

/* Splits at spaces as a shell would, with quotes and backslashes, but expands nothing. False if a quote is
 * not closed. */
bool hvd_argv_split(HvdArgv *args, const char *text);

/* Adds an argument, encoded so that no launcher or shell interprets it. Unwrapping decodes it in place. */
void hvd_argv_add_wrapped(HvdArgv *args, const char *word);
void hvd_argv_unwrap(char *word);

/* Adds an argument in single quotes, for a shell. */
void hvd_argv_add_quoted(HvdArgv *args, const char *word);
