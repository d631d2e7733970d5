#pragma once

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

enum { HVD_EXIT_USAGE = 2, HVD_EXIT_CANNOT_RUN = 126, HVD_EXIT_NOT_FOUND = 127 };

/* Prints the usage text and returns `status`. */
int hvd_usage(FILE *out, int status);

/* Each command gets the arguments from its own name on, and returns the exit status. */
int hvd_command_config(int argc, char **argv);
int hvd_command_doctor(int argc, char **argv);
int hvd_command_run(char **argv);
int hvd_command_verify(char **argv);

/* What `run` starts this program as. With the variable set, any other arguments are a host and a command. */
#define HVD_PROBE_COMMAND "_probe"
#define HVD_STEWARD_COMMAND "_steward"
#define HVD_RANK_COMMAND "_rank"
#define HVD_SHELL_VARIABLE "_HVDSHIM_SHELL"
int hvd_command_probe(void);
int hvd_command_steward(int argc, char **argv);
int hvd_command_rank(int argc, char **argv);
int hvd_command_shell(int argc, char **argv);

/* preload.c. The first returns why the library cannot be preloaded, or NULL. The second says that. */
const char *hvd_find_library(char self[PATH_MAX], char library[PATH_MAX]);
bool hvd_need_library(char self[PATH_MAX], char library[PATH_MAX]);
_Noreturn void hvd_exec_preloaded(char **command);

/* names.c. `patterns` are separated by spaces. */
bool hvd_matches(const char *word, const char *patterns);
bool hvd_find_program(const char *name, char path[PATH_MAX]);
bool hvd_is_runnable(const char *path);

/* For HvdConfigRequest. */
void hvd_print_complaint(void *context, bool is_error, const char *message);
