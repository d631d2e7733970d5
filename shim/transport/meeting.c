#include "shim/transport/meeting.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/transport/chair.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

HvdMeeting *hvd_meeting_open(const char *folder, int size)
{
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/meeting", folder);
    size_t bytes = (size_t)size * sizeof(HvdChair);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    /* With its blocks in place, a full disk cannot end in SIGBUS. posix_fallocate might write over a chair.
     */
    bool sized = fd >= 0 && (fallocate(fd, 0, 0, (off_t)bytes) == 0 ||
                             (errno == EOPNOTSUPP && ftruncate(fd, (off_t)bytes) == 0));
    HvdChair *chairs = sized ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
    if (chairs == MAP_FAILED)
        hvd_log(HVD_FATAL, "cannot use %s: %s; set scratch_dir in [files] to another place", path,
                strerror(errno));
    if (fd >= 0)
        close(fd);
    HvdMeeting *meeting = chairs == MAP_FAILED ? NULL : hvd_allocate(1, sizeof *meeting);
    if (meeting)
        *meeting = (HvdMeeting){.chairs = chairs, .size = size};
    return meeting;
}

void hvd_meeting_close(HvdMeeting *meeting)
{
    munmap(meeting->chairs, (size_t)meeting->size * sizeof(HvdChair));
    free(meeting);
}

void hvd_meeting_announce(HvdMeeting *meeting, int rank, HvdRankState state)
{
    meeting->chairs[rank].state = state;
}

HvdRankState hvd_meeting_claim(HvdMeeting *meeting, int rank)
{
    HvdChair *chair = &meeting->chairs[rank];
    int state = chair->state == HVD_RANK_ENDED && !chair->greetings ? HVD_RANK_ENDED : HVD_RANK_UNHEARD;
    return atomic_compare_exchange_strong(&chair->state, &state, HVD_RANK_RUNNING) ? HVD_RANK_UNHEARD
                                                                                   : (HvdRankState)state;
}

static HvdStatus await(const HvdMeeting *meeting, int rank, uint64_t greetings, int64_t start)
{
    const HvdChair *chair = &meeting->chairs[rank];
    for (;; nanosleep(&(struct timespec){0, 200 * HVD_MICROSECOND}, NULL)) {
        int state = chair->state;
        int64_t waited = hvd_now() - start;
        if (chair->greetings >= greetings && !chair->is_out)
            return HVD_OK;
        if (state == HVD_RANK_ENDED || chair->is_out) {
            hvd_log(HVD_FATAL, "rank %d has %s", rank,
                    chair->is_out || meeting->has_shrunk ? "been lost" : "ended without training");
            return HVD_FAILED;
        }
        if (state == HVD_RANK_UNHEARD && waited > meeting->patience) {
            hvd_log(HVD_FATAL,
                    "rank %d has not shown up in %.1f s. Every rank needs the shim, mode = distribute and "
                    "the same "
                    "scratch_dir; if it is only slow to start, raise start_timeout in [launch]",
                    rank, hvd_seconds(waited));
            return HVD_FAILED;
        }
    }
}

static HvdStatus wire_greet(HvdWire *wire, const void *mine, void *all, size_t size)
{
    const HvdMeeting *meeting = (HvdMeeting *)wire;
    HvdChair *own = &meeting->chairs[meeting->rank];
    uint64_t greetings = own->greetings + 1;
    memcpy(own->cards[greetings % 2], mine, size);
    own->greetings = greetings;
    int64_t start = hvd_now();
    for (int rank = 0, place = 0; rank < meeting->size; rank++) {
        if (meeting->has_shrunk && meeting->chairs[rank].is_out)
            continue;
        if (await(meeting, rank, greetings, start) != HVD_OK)
            return HVD_FAILED;
        memcpy((char *)all + (size_t)place++ * size, meeting->chairs[rank].cards[greetings % 2], size);
    }
    return HVD_OK;
}

static void wire_destroy(HvdWire *wire)
{
    hvd_meeting_close((HvdMeeting *)wire);
}

HvdWire *hvd_meeting_wire(HvdMeeting *meeting, int rank, int64_t patience)
{
    static const HvdWireOps ops = {.greet = wire_greet, .destroy = wire_destroy};
    meeting->wire.ops = &ops;
    meeting->rank = rank;
    meeting->patience = patience;
    return &meeting->wire;
}
