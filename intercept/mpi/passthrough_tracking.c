/* Tracks collectives that MPI itself runs. They are entered in the call log, and allreduces may first be
 * compared across the ranks. */
#include "intercept/mpi/internal.h"
#include "shim/base/digest.h"

#include <pthread.h>
#include <stdlib.h>

enum { ID_BITS = 22, BUCKETS = 1024 };

/* A call as a number, and its negation. Their maxima give the highest and the lowest call of any rank. */
typedef struct {
    HvdCallEntry entry;
    long own[2], extremes[2];
} Check;

struct HvdPassed {
    HvdPassed *next;
    MpiHandle request, checking;
    int index; /* in the list that is being waited for */
    HvdCallLog *call_log;
    HvdTrack track;
    Check check;
};

_Atomic size_t hvd_mpi_passed_count;

static HvdPassed *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Check check_for(HvdCallEntry entry)
{
    long call = (long)(entry.count << 9 | entry.type << 4U | entry.op) << ID_BITS | hvd_mpi_job.rank;
    return (Check){entry, {call, -call}, {call, -call}};
}

static void judge(const Check *check)
{
    for (int end = 0; end < 2; end++) {
        long call = labs(check->extremes[end]) >> ID_BITS;
        HvdCallEntry theirs = {.count = (uint64_t)call >> 9, .type = call >> 4 & 31, .op = call & 15};
        if (hvd_entries_differ(check->entry, theirs)) {
            hvd_watchdog_mismatch(check->entry, theirs, (int)(labs(check->extremes[end]) % (1 << ID_BITS)));
            hvd_mpi_abort();
        }
    }
}

void hvd_mpi_compare(HvdCallEntry entry, MpiHandle comm)
{
    Check check = check_for(entry);
    if (hvd_mpi.Allreduce(check.own, check.extremes, 2, hvd_mpi.wide, hvd_mpi.max, comm) == HVD_MPI_SUCCESS)
        judge(&check);
}

static void finish_check(HvdPassed *passed)
{
    if (passed->checking && hvd_mpi.Wait(&passed->checking, hvd_mpi.no_status) == HVD_MPI_SUCCESS)
        judge(&passed->check);
    passed->checking = NULL;
}

static void finish(HvdPassed *passed)
{
    finish_check(passed);
    hvd_call_log_complete(passed->call_log, passed->track);
    hvd_mpi_passed_count--;
    free(passed);
}

static HvdPassed *take(MpiHandle request)
{
    pthread_mutex_lock(&lock);
    HvdPassed **link = &buckets[hvd_mix(0, (uintptr_t)request) % BUCKETS];
    while (*link && (*link)->request != request)
        link = &(*link)->next;
    HvdPassed *passed = *link;
    if (passed)
        *link = passed->next;
    pthread_mutex_unlock(&lock);
    return passed;
}

static void put(HvdPassed *passed)
{
    pthread_mutex_lock(&lock);
    HvdPassed **bucket = &buckets[hvd_mix(0, (uintptr_t)passed->request) % BUCKETS];
    passed->next = *bucket;
    *bucket = passed;
    pthread_mutex_unlock(&lock);
}

HvdPassed *hvd_mpi_passed_begin(const HvdMpiComm *record, HvdCallEntry entry, MpiHandle comm)
{
    HvdPassed *passed = hvd_allocate(1, sizeof *passed);
    if (!passed)
        hvd_mpi_abort();
    *passed = (HvdPassed){.call_log = record->call_log,
                          .track = hvd_call_log_post(record->call_log, entry, HVD_PHASE_ALLREDUCE),
                          .check = check_for(entry)};
    if (hvd_mpi_job.compares && hvd_entry_is_allreduce(entry))
        HVD_MPI(Iallreduce, passed->check.own, passed->check.extremes, 2, hvd_mpi.wide, hvd_mpi.max, comm,
                &passed->checking);
    hvd_mpi_passed_count++;
    return passed;
}

int hvd_mpi_passed_keep(HvdPassed *passed, const MpiHandle *stored, int error)
{
    if (!passed)
        return error;
    MpiHandle request = error == HVD_MPI_SUCCESS ? hvd_mpi_stored(stored, 0) : NULL;
    /* If MPI has reused the handle, its earlier call has ended in a function that we do not intercept. */
    HvdPassed *earlier = take(request);
    if (earlier)
        finish(earlier);
    if ((passed->request = request))
        put(passed);
    else
        finish(passed);
    return error;
}

HvdAwaited hvd_mpi_passed_find(int count, MpiHandle *requests, HvdAwaiting manner)
{
    HvdAwaited awaited = {.requests = requests, .waits = manner != HVD_TESTS};
    for (int index = 0; requests && index < count; index++) {
        HvdPassed *passed = take(hvd_mpi_stored(requests, index));
        if (!passed)
            continue;
        if (!awaited.waits)
            hvd_has_tested = true;
        else if (!awaited.first)
            awaited.start = hvd_wait_begin();
        /* Before the call, which may hang or fail if the ranks disagree. */
        if (manner == HVD_WAITS_FOR_ALL)
            finish_check(passed);
        awaited.has_allreduce |= hvd_entry_is_allreduce(passed->check.entry);
        passed->index = index;
        passed->next = awaited.first;
        awaited.first = passed;
    }
    return awaited;
}

void hvd_mpi_passed_settle(const HvdAwaited *awaited)
{
    if (awaited->waits)
        hvd_wait_end(awaited->has_allreduce ? awaited->start : 0);
    for (HvdPassed *passed = awaited->first, *next; passed; passed = next) {
        next = passed->next;
        if (hvd_mpi_stored(awaited->requests, passed->index) == passed->request)
            put(passed);
        else
            finish(passed);
    }
}
