/* The processes under this one, which as a subreaper also has the orphans. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

/* Sends a signal to the children, or to all `generations`. Keepers are spared. */
void hvd_family_signal(int number, bool generations);

bool hvd_family_has(pid_t pid);
bool hvd_family_has_child(const char *name);

/* By all of them so far, to any file, pipe or socket. */
uint64_t hvd_family_bytes_written(void);

/* Whether one of them waits to read this file, or may do so unseen. */
bool hvd_family_awaits(const struct stat *file);
