#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Maps a file that several processes share. With `create`, a missing file is made and filled with zeros,
 * which several processes may do at once. Returns NULL and sets errno on failure. */
void *hvd_map_file(const char *path, size_t bytes, bool create);
