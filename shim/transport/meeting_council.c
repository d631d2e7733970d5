/* Rank 0 counts the votes. The job cannot go on without it anyway, and so one verdict reaches everybody. */
#include "shim/base/process.h"
#include "shim/transport/chair.h"
#include "shim/transport/council.h"

#include <unistd.h>

static HvdMeeting *meeting;
static const char *place;

/* False if that chair's rank has exited first. */
static bool await(const HvdChair *chair, const _Atomic uint64_t *word, uint64_t number)
{
    for (int64_t start = *word / 2 < number ? hvd_now() : 0; *word / 2 < number;)
        if (hvd_council_rest(start) > 10 * HVD_MILLISECOND && hvd_process_has_exited(chair->pid))
            break;
    return *word / 2 >= number;
}

static void count_votes(uint64_t number)
{
    HvdChair *chairs = meeting->chairs, *end = chairs + meeting->size;
    bool passes = true;
    for (const HvdChair *chair = chairs; chair < end; chair++)
        passes &= chair->is_out || (await(chair, &chair->ballot, number) && chair->ballot % 2);
    for (HvdChair *chair = chairs; !passes && chair < end; chair++)
        chair->is_out = chair->is_out || chair->ballot / 2 < number || hvd_process_has_exited(chair->pid);
    chairs->verdict = 2 * number + passes;
}

static HvdStatus vote(bool is_for)
{
    HvdChair *first = meeting->chairs, *own = first + meeting->rank;
    uint64_t number = own->ballot / 2 + 1;
    own->ballot = 2 * number + is_for;
    if (own == first)
        count_votes(number);
    return !await(first, &first->verdict, number) ? HVD_FAILED : first->verdict % 2 ? HVD_OK : HVD_DECLINED;
}

static HvdWire *shrink(int *ids, int *count)
{
    *count = 0;
    for (int rank = 0; rank < meeting->size; rank++)
        if (!meeting->chairs[rank].is_out)
            ids[(*count)++] = rank;
    HvdMeeting *next = hvd_meeting_open(place, meeting->size);
    if (!next)
        return NULL;
    next->has_shrunk = true;
    return hvd_meeting_wire(next, meeting->rank, meeting->patience);
}

const HvdCouncil *hvd_meeting_council(const char *folder, int rank, int size, int64_t patience)
{
    static const HvdCouncil council = {vote, shrink, NULL};
    if (!(meeting = hvd_meeting_open(place = folder, size)))
        return NULL;
    meeting->rank = rank;
    meeting->patience = patience;
    meeting->chairs[rank].pid = getpid();
    return &council;
}
