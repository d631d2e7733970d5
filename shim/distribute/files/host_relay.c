/* Between hosts, the cleanup daemons copy the channel through one file for each rank in the journal's folder.
 * The ranks use files long before MPI has started, and in processes that never have it.
 *
 * A file has the rank's progress in its first page, and rank 0's has the rings behind that. Direct I/O of
 * whole pages gets past the caches of a network file system. */
#include "shim/base/digest.h"
#include "shim/distribute/files/internal.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

enum { PAGE = 4096, SLOTS_PER_PAGE = PAGE / sizeof(HvdRingSlot) };

/* How often state that no rank waits for is copied, such as the counts of collectives, which change at every
 * step. */
#define IDLE_INTERVAL (100 * HVD_MILLISECOND)

typedef struct {
    uint64_t since, reached, pid;
} Place;

typedef struct {
    uint64_t digest; /* of the rest, since a read may meet a write */
    uint64_t collectives[HVD_STREAMS], unordered_changes, recent_changes, wipes;
    struct {
        uint64_t state, readers;
        Place places[HVD_STREAMS];
    } urgent;
} Header;

typedef union {
    _Alignas(PAGE) char bytes[PAGE];
    Header header;
    HvdRingSlot slots[SLOTS_PER_PAGE];
} Page;

static int file_of(int rank)
{
    static int *files;
    char path[PATH_MAX + 64];
    if (!files && !(files = calloc((size_t)hvd_rank_files->plan.size, sizeof *files)))
        return -1;
    if (!files[rank]) {
        int flags = (rank == hvd_rank_files->plan.rank ? O_WRONLY : O_RDONLY) | O_CLOEXEC;
        hvd_relay_path(rank, path);
        hvd_revalidate(path);
        int fd = open(path, flags | O_DIRECT);
        files[rank] = (fd < 0 && errno == EINVAL ? open(path, flags) : fd) + 1;
    }
    return files[rank] - 1;
}

static uint64_t digest_of(const Header *header)
{
    return hvd_digest(0, header->collectives, sizeof *header - sizeof header->digest);
}

/* Calls `move` for each page that has one of these positions. */
static bool each_page(int ring, uint64_t from, uint64_t to, bool (*move)(int ring, size_t first, uint64_t to))
{
    from = MAX(from, to - MIN(to, HVD_RECORDS));
    for (uint64_t at = from; at < to; at += SLOTS_PER_PAGE - at % SLOTS_PER_PAGE)
        if (!move(ring, at % HVD_RECORDS / SLOTS_PER_PAGE * SLOTS_PER_PAGE, to))
            return false;
    return true;
}

static off_t offset_of(int ring, size_t first)
{
    return (off_t)(PAGE + ((size_t)ring * HVD_RECORDS + first) * sizeof(HvdRingSlot));
}

/* Records from `to` on are left out. So a reader that overlaps a later rewrite of the page still finds the
 * earlier records whole. */
static bool write_page(int ring, size_t first, uint64_t to)
{
    static Page page;
    for (size_t i = 0; i < SLOTS_PER_PAGE; i++) {
        uint64_t position = hvd_ring_read(&hvd_channel->rings[ring][first + i], &page.slots[i].record);
        page.slots[i].position = position < to ? position : 0;
    }
    return pwrite(file_of(0), &page, PAGE, offset_of(ring, first)) == PAGE;
}

static bool read_page(int ring, size_t first, uint64_t to)
{
    static Page page;
    if (pread(file_of(0), &page, PAGE, offset_of(ring, first)) != PAGE)
        return false;
    for (size_t i = 0; i < SLOTS_PER_PAGE; i++) {
        HvdRingSlot *slot = &hvd_channel->rings[ring][first + i];
        uint64_t position = page.slots[i].position;
        if (position < to && position > slot->position)
            hvd_ring_write(slot, position, &page.slots[i].record);
    }
    return true;
}

static bool send(bool is_due)
{
    static Page page;
    static Header sent;
    const HvdProgress *own = hvd_own_progress();
    Header *header = &page.header;
    /* The rank's state is read before its records. Otherwise a peer could see that it has ended, and lack its
     * last records. */
    header->urgent.state = own->state;
    header->urgent.readers = own->readers;
    header->unordered_changes = own->unordered_changes;
    header->recent_changes = own->recent_changes;
    header->wipes = own->wipes;
    for (int ring = 0; ring < HVD_STREAMS; ring++) {
        Place *place = &header->urgent.places[ring];
        place->since = own->cursors[ring].since;
        place->pid = own->cursors[ring].pid != HVD_PROCESS_ENDED;
        header->collectives[ring] = own->cursors[ring].collectives;
        place->reached = own->cursors[ring].reached;
        if (place->since != own->cursors[ring].since)
            return true;
    }
    header->digest = digest_of(header);
    bool is_urgent = memcmp(&header->urgent, &sent.urgent, sizeof sent.urgent) != 0;
    if (header->digest == sent.digest || (!is_urgent && !is_due))
        return false;
    for (int ring = 0; !hvd_rank_files->plan.rank && ring < HVD_STREAMS; ring++)
        if (!each_page(ring, sent.urgent.places[ring].reached / 4, header->urgent.places[ring].reached / 4,
                       write_page))
            return false;
    if (pwrite(file_of(hvd_rank_files->plan.rank), &page, PAGE, 0) == PAGE)
        sent = *header;
    return is_urgent;
}

static void receive(int rank)
{
    static Page page;
    HvdProgress *theirs = &hvd_channel->ranks[rank];
    const Header *header = &page.header;
    if (theirs->state == HVD_PEER_ENDED || pread(file_of(rank), &page, PAGE, 0) != PAGE ||
        header->digest != digest_of(header))
        return;
    for (int ring = 0; ring < HVD_STREAMS; ring++) {
        const Place *place = &header->urgent.places[ring];
        HvdCursor *cursor = &theirs->cursors[ring];
        if (!rank && !each_page(ring, cursor->reached / 4, place->reached / 4, read_page))
            return;
        cursor->reached = place->reached;
        cursor->collectives = header->collectives[ring];
        cursor->pid = place->pid ? HVD_PROCESS_STARTING : HVD_PROCESS_ENDED;
        cursor->since = place->since;
    }
    theirs->unordered_changes = header->unordered_changes;
    theirs->recent_changes = header->recent_changes;
    theirs->wipes = header->wipes;
    theirs->readers = header->urgent.readers;
    theirs->state = header->urgent.state;
}

bool hvd_relay(bool is_last)
{
    static int64_t last;
    bool is_due = is_last || hvd_now() - last > IDLE_INTERVAL;
    if (is_due)
        last = hvd_now();
    bool has_sent = send(is_due), is_waiting = atomic_exchange(&hvd_rank_files->is_waiting, false);
    if (!is_waiting && !is_due)
        return has_sent;
    if (hvd_rank_files->plan.rank)
        receive(0);
    for (int rank = 1; !hvd_rank_files->plan.rank && rank < hvd_rank_files->plan.size; rank++)
        receive(rank);
    return has_sent || is_waiting;
}
