/* Environment variables. These functions call libc's setenv and unsetenv directly, because Bash defines its
 * own, which must not run before Bash's main. */
#pragma once

/* NULL if the variable is unset or empty. */
const char *hvd_env(const char *name);

/* -1 unless the variable holds a number from 0 to INT_MAX. */
int hvd_env_number(const char *name);

__attribute__((format(printf, 2, 3))) void hvd_env_set(const char *name, const char *format, ...);
void hvd_env_unset(const char *name);
