/* Writing the shim's output files. A failure is logged as a warning, in which `what` names the file. */
#pragma once

#include "shim/job/identity.h"

#include <limits.h>
#include <stdio.h>

/* Expands a configured path and makes its folders, so that a warning comes now and not after the training.
 * `path` is left empty, and the result false, if none is configured or it cannot be written. */
bool hvd_output_prepare(const char *what, HvdIdentity job, const char *pattern, char path[PATH_MAX]);

/* Whether the path is a regular file or is missing. Such a file is replaced atomically, by a rename. */
bool hvd_output_is_plain(const char *path);
bool hvd_output_write(const char *what, const char *path, void (*put)(FILE *out, const void *context),
                      const void *context);
