/* The seeds of a rank's own random stream, and of a forked child, which may train as a program of its own. */
#include "shim/base/env.h"
#include "shim/distribute/internal.h"
#include "shim/job/control_page.h"

#include <pthread.h>
#include <sys/param.h>

static _Atomic uint64_t forks;

static void count(void)
{
    forks++;
}

static void reseed(void)
{
    hvd_rank_context.seed = hvd_mix(hvd_rank_context.seed, forks);
}

/* This constructor has no priority, so it runs after the one that sets up the rank context. */
__attribute__((constructor)) static void watch_forks(void)
{
    if (hvd_rank_context.job.size)
        pthread_atfork(count, NULL, reseed);
}

uint64_t hvd_distribute_seed(uint64_t shared)
{
    static uint64_t drawn;
    if (!drawn) /* a restarted job has the same shared seeds, and must not repeat its draws */
        drawn = (uint64_t)MAX(hvd_env_number(HVD_RESTARTS_VARIABLE), 0) << 40;
    return hvd_mix(hvd_mix(shared, (uint64_t)hvd_connection->rank), drawn++);
}
