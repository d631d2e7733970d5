/* The command and the library find each other from where they are, so an installed tree can be moved.
 * Symbolic links are followed. Neither function searches PATH, where another version may be. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Both give an absolute path. If they fail, they set errno, and `out` names a file for the message:
 * the one that cannot be used, or else the place beside the given file. `out` must not be the given path. */
bool hvd_home_find_library(const char *command_path, char out[PATH_MAX]);
bool hvd_home_find_command(const char *library_path, char out[PATH_MAX]);
