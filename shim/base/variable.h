/* Environment variables. Bash replaces setenv with one that must not run before its main, so we use libc's.
 */
#pragma once

/* NULL unless it is set and not empty. */
const char *hvd_variable(const char *name);

/* -1 unless it is a number. */
int hvd_variable_number(const char *name);

__attribute__((format(printf, 2, 3))) void hvd_variable_set(const char *name, const char *format, ...);
void hvd_variable_unset(const char *name);
