#include "shim/base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static HvdLogLevel least_level = HVD_WARNING;
static bool with_time;
static char rank_label[24];

void hvd_log_configure(HvdLogLevel level, bool timestamps, int rank)
{
    least_level = level;
    with_time = timestamps;
    rank_label[0] = '\0';
    if (rank >= 0)
        snprintf(rank_label, sizeof rank_label, "rank %d: ", rank);
}

static void format_time(char *out, size_t size)
{
    struct timespec now;
    struct tm parts;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t used = strftime(out, size, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    snprintf(out + used, size - used, ".%03ldZ ", now.tv_nsec / 1000000);
}

void hvd_log(HvdLogLevel level, const char *format, ...)
{
    if (level < least_level)
        return;
    int saved_errno = errno;
    char stamp[48] = "", line[2048];
    if (with_time)
        format_time(stamp, sizeof stamp);
    int used = snprintf(line, sizeof line, "%shvdshim: %s%s", stamp, rank_label,
                        level == HVD_WARNING ? "warning: " : "");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + used, sizeof line - (size_t)used, format, arguments);
    va_end(arguments);
    size_t length = strlen(line);
    line[length++] = '\n';
    while (write(STDERR_FILENO, line, length) < 0 && errno == EINTR)
        continue;
    errno = saved_errno;
}

void *hvd_allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        hvd_log(HVD_FATAL, "out of memory (%zu bytes wanted)", count * size);
    return memory;
}
