/* Whether a thread of this host is blocked until a file can be read. /proc shows its system call. */
#pragma once

#include <sys/stat.h>
#include <sys/types.h>

typedef enum { HVD_WAITS_NOT, HVD_WAITS, HVD_WAIT_UNKNOWN } HvdWaiting;

/* It is unknown where this process may not trace that one. Nothing is allocated. */
HvdWaiting hvd_thread_awaits(pid_t thread, const struct stat *file);
