/* The calls that wait for or test requests. Their caller has nothing more to post, so it does the engine's
 * work itself, and completes the requests that the progress thread has finished. */
#include "intercept/mpi/internal.h"

/* Tracks passed-through requests to the end of the scope, so that completed calls leave their call logs. */
#define FOLLOW(count, requests, manner)                           \
    __attribute__((cleanup(settle), unused)) HvdAwaited awaited = \
        (hvd_mpi_passed_count ? hvd_mpi_passed_find(count, requests, manner) : (HvdAwaited){0})

/* Makes the call, and reports the routed requests that it has found failed. */
#define COMPLETING(call, count, statuses)                      \
    __extension__({                                            \
        HvdCompletion outer = hvd_mpi_completion_begin();      \
        int error = call;                                      \
        hvd_mpi_completion_end(outer, error, count, statuses); \
    })

static void settle(const HvdAwaited *awaited)
{
    if (awaited->first)
        hvd_mpi_passed_settle(awaited);
}

static void make_progress(void)
{
    if (hvd_mpi_is_busy()) {
        atomic_store_explicit(&hvd_has_tested, true, memory_order_relaxed);
        hvd_engine_poll(hvd_session.engine);
    }
    hvd_mpi_complete_finished();
    hvd_mpi_serve_watchdog();
}

HVD_EXPORT int MPI_Test(MpiHandle *request, int *done, MpiStatus *status)
{
    FOLLOW(1, request, HVD_TESTS);
    make_progress();
    return COMPLETING(HVD_REAL(MPI_Test)(request, done, status), NULL, status);
}

HVD_EXPORT int MPI_Testall(int count, MpiHandle *requests, int *done, MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_TESTS);
    make_progress();
    /* MPICH looks at the requests that have ended even if it completes none. */
    return COMPLETING(HVD_REAL(MPI_Testall)(count, requests, done, statuses),
                      &(int){error || *done ? count : 0}, statuses);
}

HVD_EXPORT int MPI_Testany(int count, MpiHandle *requests, int *index, int *done, MpiStatus *status)
{
    FOLLOW(count, requests, HVD_TESTS);
    make_progress();
    return COMPLETING(HVD_REAL(MPI_Testany)(count, requests, index, done, status), NULL, status);
}

HVD_EXPORT int MPI_Testsome(int count, MpiHandle *requests, int *done_count, int *indices,
                            MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_TESTS);
    make_progress();
    return COMPLETING(HVD_REAL(MPI_Testsome)(count, requests, done_count, indices, statuses), done_count,
                      statuses);
}

HVD_EXPORT int MPI_Request_get_status(MpiHandle request, int *done, MpiStatus *status)
{
    make_progress();
    return COMPLETING(HVD_REAL(MPI_Request_get_status)(request, done, status), NULL, status);
}

typedef struct {
    int count;
    MpiHandle *requests;
    int *index, *indices; /* `index` is the number of indices for MPI_Waitsome */
    MpiStatus *statuses;
    int error, complete; /* `complete` counts the leading requests that are known to be complete */
} Waiting;

/* Leaves the requests as they are. The real wait then finishes them, and reports any error. */
static bool all_complete(void *context)
{
    Waiting *waiting = context;
    hvd_mpi_complete_finished();
    for (; waiting->complete < waiting->count; waiting->complete++) {
        int done = 0;
        MpiStatus status;
        if (hvd_mpi.Request_get_status(hvd_mpi_stored(waiting->requests, waiting->complete), &done,
                                       &status) != HVD_MPI_SUCCESS)
            return true;
        if (!done)
            return false;
    }
    return true;
}

static bool any_complete(void *context)
{
    Waiting *waiting = context;
    int done = 0;
    hvd_mpi_complete_finished();
    waiting->error =
        HVD_REAL(MPI_Testany)(waiting->count, waiting->requests, waiting->index, &done, waiting->statuses);
    return done || waiting->error != HVD_MPI_SUCCESS;
}

static bool some_complete(void *context)
{
    Waiting *waiting = context;
    hvd_mpi_complete_finished();
    waiting->error = HVD_REAL(MPI_Testsome)(waiting->count, waiting->requests, waiting->index,
                                            waiting->indices, waiting->statuses);
    return waiting->error != HVD_MPI_SUCCESS || *waiting->index != 0;
}

static bool work_until(bool (*finished)(void *), Waiting *waiting)
{
    if (hvd_mpi_is_busy() && waiting->requests && hvd_mpi_work_until(finished, waiting))
        return true;
    hvd_mpi_complete_finished();
    hvd_mpi_serve_watchdog();
    return false;
}

HVD_EXPORT int MPI_Wait(MpiHandle *request, MpiStatus *status)
{
    FOLLOW(1, request, HVD_WAITS_FOR_ALL);
    Waiting waiting = {.count = 1, .requests = request};
    return COMPLETING((work_until(all_complete, &waiting), HVD_REAL(MPI_Wait)(request, status)), NULL,
                      status);
}

HVD_EXPORT int MPI_Waitall(int count, MpiHandle *requests, MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_WAITS_FOR_ALL);
    Waiting waiting = {.count = count, .requests = requests};
    return COMPLETING((work_until(all_complete, &waiting), HVD_REAL(MPI_Waitall)(count, requests, statuses)),
                      &count, statuses);
}

HVD_EXPORT int MPI_Waitany(int count, MpiHandle *requests, int *index, MpiStatus *status)
{
    FOLLOW(count, requests, HVD_WAITS_FOR_ANY);
    Waiting waiting = {.count = count, .requests = requests, .index = index, .statuses = status};
    return COMPLETING(work_until(any_complete, &waiting)
                          ? waiting.error
                          : HVD_REAL(MPI_Waitany)(count, requests, index, status),
                      NULL, status);
}

HVD_EXPORT int MPI_Waitsome(int count, MpiHandle *requests, int *done_count, int *indices,
                            MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_WAITS_FOR_ANY);
    Waiting waiting = {count, requests, done_count, indices, statuses, HVD_MPI_SUCCESS, 0};
    return COMPLETING(work_until(some_complete, &waiting)
                          ? waiting.error
                          : HVD_REAL(MPI_Waitsome)(count, requests, done_count, indices, statuses),
                      done_count, statuses);
}
