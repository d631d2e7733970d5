/* Messages on standard error. Each is one write, so ranks do not interleave, and none allocates. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* In the order of the choices of [log] level. */
typedef enum { HVD_TRACE, HVD_DEBUG, HVD_INFO, HVD_WARNING, HVD_ERROR, HVD_FATAL } HvdLogLevel;

/* Call before any thread of ours starts. A negative rank is left out of messages. */
void hvd_log_configure(HvdLogLevel level, bool timestamps, int rank);

__attribute__((format(printf, 2, 3))) void hvd_log(HvdLogLevel level, const char *format, ...);

/* Like hvd_log, and then prints `lines`, each of which ends in a newline. */
__attribute__((format(printf, 3, 4))) void hvd_log_block(HvdLogLevel level, const char *lines,
                                                         const char *format, ...);

/* Writes the current time in UTC, followed by a space. */
void hvd_log_format_time(char *out, size_t size);

/* calloc that logs its failure. */
void *hvd_allocate(size_t count, size_t size);
