/* Finds out from /proc whether a thread of this host is blocked, waiting to read from a given file. */
#pragma once

#include <sys/stat.h>
#include <sys/types.h>

typedef enum { HVD_WAITS_NOT, HVD_WAITS, HVD_WAIT_UNKNOWN } HvdWaiting;

/* Returns HVD_WAIT_UNKNOWN if this process may not trace the thread. Does not allocate. */
HvdWaiting hvd_thread_awaits(pid_t thread, const struct stat *file);
