/* The command and the library find each other from where they are, so an installed tree can be moved.
 * Symbolic links are followed. Neither function searches PATH, where another version may be. */
#pragma once

#include <limits.h>
#include <stdbool.h>

/* Both write an absolute path to `out`, which must not overlap the argument. On failure they set errno, and
 * `out` names a file for the error message: the unusable file, or the place where it was expected. */
bool hvd_install_find_library(const char *command_path, char out[PATH_MAX]);
bool hvd_install_find_command(const char *library_path, char out[PATH_MAX]);
