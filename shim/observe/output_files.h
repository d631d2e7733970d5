/* The files that the shim writes for the user. A failure is a warning, which calls the file `what`. */
#pragma once

#include "shim/base/identity.h"

#include <limits.h>
#include <stdio.h>

/* Expands a configured path and makes its folders, so that a warning comes now and not after the training.
 * `path` is left empty, and the result false, if none is configured or it cannot be written. */
bool hvd_output_prepare(const char *what, HvdIdentity job, const char *pattern, char path[PATH_MAX]);

/* Whether it is a regular file, or missing. Such a one is replaced whole, so that nobody reads half of it. */
bool hvd_output_is_plain(const char *path);
bool hvd_output_write(const char *what, const char *path, void (*put)(FILE *out, const void *context),
                      const void *context);
