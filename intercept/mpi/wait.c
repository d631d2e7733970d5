/* The calls that wait for or test requests. They are right without us, because the progress thread completes
 * ours. They are intercepted for speed: the caller has nothing more to post, and can do the work itself. */
#include "intercept/mpi/internal.h"

HVD_DECLARE_REAL(MPI_Wait);
HVD_DECLARE_REAL(MPI_Waitall);
HVD_DECLARE_REAL(MPI_Waitany);
HVD_DECLARE_REAL(MPI_Waitsome);
HVD_DECLARE_REAL(MPI_Test);
HVD_DECLARE_REAL(MPI_Testall);
HVD_DECLARE_REAL(MPI_Testany);
HVD_DECLARE_REAL(MPI_Testsome);
HVD_DECLARE_REAL(MPI_Request_get_status);

/* For the rest of the scope: calls that passed through, and that it completes, leave their ledgers. */
#define FOLLOW(count, requests, manner)                                                    \
    __attribute__((cleanup(settle), unused)) HvdAwaited awaited =                          \
        hvd_mpi_passed_count ? hvd_mpi_passed_find(count, requests, manner) : (HvdAwaited) \
    {                                                                                      \
        0                                                                                  \
    }

static void settle(const HvdAwaited *awaited)
{
    if (awaited->first)
        hvd_mpi_passed_settle(awaited);
}

static bool busy(void)
{
    return hvd_session.engine && hvd_engine_busy(hvd_session.engine);
}

static void lend_a_hand(void)
{
    if (!busy())
        return;
    atomic_store_explicit(&hvd_has_tested, true, memory_order_relaxed);
    hvd_engine_poll(hvd_session.engine);
}

HVD_EXPORT int MPI_Test(MpiHandle *request, int *done, MpiStatus *status)
{
    FOLLOW(1, request, HVD_TESTS);
    lend_a_hand();
    return HVD_REAL(MPI_Test)(request, done, status);
}

HVD_EXPORT int MPI_Testall(int count, MpiHandle *requests, int *done, MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_TESTS);
    lend_a_hand();
    return HVD_REAL(MPI_Testall)(count, requests, done, statuses);
}

HVD_EXPORT int MPI_Testany(int count, MpiHandle *requests, int *index, int *done, MpiStatus *status)
{
    FOLLOW(count, requests, HVD_TESTS);
    lend_a_hand();
    return HVD_REAL(MPI_Testany)(count, requests, index, done, status);
}

HVD_EXPORT int MPI_Testsome(int count, MpiHandle *requests, int *done_count, int *indices,
                            MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_TESTS);
    lend_a_hand();
    return HVD_REAL(MPI_Testsome)(count, requests, done_count, indices, statuses);
}

HVD_EXPORT int MPI_Request_get_status(MpiHandle request, int *done, MpiStatus *status)
{
    lend_a_hand();
    return HVD_REAL(MPI_Request_get_status)(request, done, status);
}

typedef struct {
    int count;
    MpiHandle *requests;
    int *index, *indices; /* `index` is the number of indices for MPI_Waitsome */
    MpiStatus *statuses;
    int error, complete; /* the second counts the first requests that are */
} Waiting;

/* Leaves the requests as they are, for the real wait to finish. That one also reports any error. */
static bool all_complete(void *context)
{
    Waiting *waiting = context;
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
    waiting->error =
        HVD_REAL(MPI_Testany)(waiting->count, waiting->requests, waiting->index, &done, waiting->statuses);
    return done || waiting->error != HVD_MPI_SUCCESS;
}

static bool some_complete(void *context)
{
    Waiting *waiting = context;
    waiting->error = HVD_REAL(MPI_Testsome)(waiting->count, waiting->requests, waiting->index,
                                            waiting->indices, waiting->statuses);
    return waiting->error != HVD_MPI_SUCCESS || *waiting->index != 0;
}

static bool work_until(bool (*finished)(void *), Waiting *waiting)
{
    return busy() && waiting->requests && hvd_engine_work_until(hvd_session.engine, finished, waiting);
}

HVD_EXPORT int MPI_Wait(MpiHandle *request, MpiStatus *status)
{
    FOLLOW(1, request, HVD_WAITS_FOR_ALL);
    work_until(all_complete, &(Waiting){.count = 1, .requests = request});
    return HVD_REAL(MPI_Wait)(request, status);
}

HVD_EXPORT int MPI_Waitall(int count, MpiHandle *requests, MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_WAITS_FOR_ALL);
    work_until(all_complete, &(Waiting){.count = count, .requests = requests});
    return HVD_REAL(MPI_Waitall)(count, requests, statuses);
}

HVD_EXPORT int MPI_Waitany(int count, MpiHandle *requests, int *index, MpiStatus *status)
{
    FOLLOW(count, requests, HVD_WAITS_FOR_ANY);
    Waiting waiting = {.count = count, .requests = requests, .index = index, .statuses = status};
    return work_until(any_complete, &waiting) ? waiting.error
                                              : HVD_REAL(MPI_Waitany)(count, requests, index, status);
}

HVD_EXPORT int MPI_Waitsome(int count, MpiHandle *requests, int *done_count, int *indices,
                            MpiStatus *statuses)
{
    FOLLOW(count, requests, HVD_WAITS_FOR_ANY);
    Waiting waiting = {count, requests, done_count, indices, statuses, HVD_MPI_SUCCESS, 0};
    return work_until(some_complete, &waiting)
               ? waiting.error
               : HVD_REAL(MPI_Waitsome)(count, requests, done_count, indices, statuses);
}
