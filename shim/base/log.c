#include "shim/base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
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

/* Computes the date itself, because gmtime_r may allocate. */
void hvd_log_format_time(char *out, size_t size)
{
    enum { DAY = 86400 };
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int year = 1970, month = 1, day = (int)(now.tv_sec / DAY), second = (int)(now.tv_sec % DAY);
    for (;;) {
        bool is_leap = year % 4 == 0 && (year % 100 || year % 400 == 0);
        int days = month == 2 ? 28 + is_leap : 30 + (month + month / 8) % 2;
        if (day < days)
            break;
        day -= days;
        year += month / 12;
        month = month % 12 + 1;
    }
    snprintf(out, size, "%d-%02d-%02dT%02d:%02d:%02d.%03dZ ", year, month, day + 1, second / 3600,
             second / 60 % 60, second % 60, (int)(now.tv_nsec / 1000000));
}

static void put(HvdLogLevel level, const char *lines, const char *format, va_list arguments)
{
    int saved_errno = errno;
    char stamp[96] = "", line[2048];
    if (with_time)
        hvd_log_format_time(stamp, sizeof stamp);
    int used = snprintf(line, sizeof line, "%shvdshim: %s%s", stamp, rank_label,
                        level == HVD_WARNING ? "warning: " : "");
    vsnprintf(line + used, sizeof line - (size_t)used, format, arguments);
    size_t length = strlen(line);
    line[length++] = '\n';
    struct iovec parts[] = {{line, length}, {(void *)lines, strlen(lines)}};
    while (writev(STDERR_FILENO, parts, 2) < 0 && errno == EINTR)
        continue;
    errno = saved_errno;
}

void hvd_log(HvdLogLevel level, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (level >= least_level)
        put(level, "", format, arguments);
    va_end(arguments);
}

void hvd_log_block(HvdLogLevel level, const char *lines, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (level >= least_level)
        put(level, lines, format, arguments);
    va_end(arguments);
}

void *hvd_allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);
    if (!memory)
        hvd_log(HVD_FATAL, "out of memory (%zu bytes wanted)", count * size);
    return memory;
}
