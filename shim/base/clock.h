#pragma once

#include <stdint.h>
#include <time.h>

/* Times are nanoseconds throughout. */
#define HVD_MICROSECOND INT64_C(1000)
#define HVD_MILLISECOND INT64_C(1000000)
#define HVD_SECOND INT64_C(1000000000)

static inline int64_t hvd_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * HVD_SECOND + now.tv_nsec;
}

static inline struct timespec hvd_timespec(int64_t time)
{
    return (struct timespec){time / HVD_SECOND, time % HVD_SECOND};
}

static inline double hvd_seconds(int64_t time)
{
    return (double)time / HVD_SECOND;
}

/* For waits that go by the wall clock. */
static inline struct timespec hvd_wall_deadline(int64_t from_now)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return hvd_timespec(now.tv_sec * HVD_SECOND + now.tv_nsec + from_now);
}
