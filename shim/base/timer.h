/* A timeout for blocking calls that have none: a thread runs a callback if the call takes too long. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdint.h>

/* Gets the time since the start. Returns when to be called next, from the start, or 0 for never. */
typedef int64_t HvdTimerCallback(int64_t waited);

typedef struct {
    int64_t due;
    HvdTimerCallback *callback;
    sem_t stopped;
    pthread_t thread;
    bool is_started;
} HvdTimer;

/* The callback never runs if `delay` is 0, or if no thread can be started. */
void hvd_timer_start(HvdTimer *timer, int64_t delay, HvdTimerCallback *callback);
void hvd_timer_stop(HvdTimer *timer);
