/* Finds and signals the descendants of this process. In a subreaper, those include adopted orphans. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

/* Signals the children, or with `generations` all descendants. Cleanup daemons are spared. */
void hvd_process_tree_signal(int number, bool generations);

bool hvd_process_tree_has(pid_t pid);
bool hvd_process_tree_has_child(const char *name);

/* The bytes that the descendants have written so far, to any file, pipe or socket. */
uint64_t hvd_process_tree_bytes_written(void);

/* Whether a descendant is blocked reading this file, or may be, where /proc does not show it. */
bool hvd_process_tree_awaits(const struct stat *file);
