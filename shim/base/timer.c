#include "shim/base/timer.h"
#include "shim/base/clock.h"
#include "shim/base/thread.h"

static void *run(void *argument)
{
    HvdTimer *timer = argument;
    for (int64_t waited = 0; timer->due; timer->due = timer->callback(waited)) {
        struct timespec until = hvd_wall_deadline(timer->due - waited);
        if (sem_timedwait(&timer->stopped, &until) == 0)
            break;
        waited = timer->due;
    }
    return NULL;
}

void hvd_timer_start(HvdTimer *timer, int64_t delay, HvdTimerCallback *callback)
{
    *timer = (HvdTimer){.due = delay, .callback = callback};
    sem_init(&timer->stopped, 0, 0);
    timer->is_started = delay && hvd_thread_start(&timer->thread, run, timer) == 0;
}

void hvd_timer_stop(HvdTimer *timer)
{
    sem_post(&timer->stopped);
    if (timer->is_started)
        pthread_join(timer->thread, NULL);
    sem_destroy(&timer->stopped);
}
