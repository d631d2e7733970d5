/* The monotonic clock, and conversions between units of time. */
#pragma once

#include <stdint.h>
#include <time.h>

/* Times are nanoseconds throughout. */
#define HVD_MICROSECOND INT64_C(1000)
#define HVD_MILLISECOND INT64_C(1000000)
#define HVD_SECOND INT64_C(1000000000)

static inline int64_t hvd_nanoseconds(struct timespec time)
{
    return time.tv_sec * HVD_SECOND + time.tv_nsec;
}

static inline int64_t hvd_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return hvd_nanoseconds(now);
}

static inline struct timespec hvd_timespec(int64_t time)
{
    return (struct timespec){time / HVD_SECOND, time % HVD_SECOND};
}

static inline double hvd_seconds(int64_t time)
{
    return (double)time / HVD_SECOND;
}

/* A deadline for functions that take CLOCK_REALTIME, such as sem_timedwait. */
static inline struct timespec hvd_wall_deadline(int64_t from_now)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return hvd_timespec(hvd_nanoseconds(now) + from_now);
}
