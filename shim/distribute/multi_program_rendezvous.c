/* A wrapper script may run several programs that train, one after another or at once. Each must connect to
 * its own counterparts on the other ranks, which have the same seed.
 *
 * All programs use one rendezvous file, so they take turns at it, in the order in which they arrive on rank
 * 0. A file in the journal's folder says whose turn it is. Locks on that file's bytes show which programs are
 * running, since a lock ends with its process. MPI can start only once for each rank, so where the ranks
 * connect through MPI, later programs run whole. */
#include "shim/base/clock.h"
#include "shim/distribute/files/files.h"
#include "shim/distribute/internal.h"
#include "shim/transport/rendezvous_slot.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#define BYTES_FOR_SEEDS ((off_t)1 << 32) /* of each rank */

typedef struct {
    uint64_t seed, arguments;
} Turn;

static int file = -1;

static off_t first_byte(void)
{
    return (hvd_connection->rank + 1) * BYTES_FOR_SEEDS;
}

static off_t byte_of(uint64_t seed)
{
    return first_byte() + (off_t)(seed % BYTES_FOR_SEEDS);
}

static void lock(short type, off_t byte)
{
    struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
    while (fcntl(file, F_OFD_SETLKW, &range) != 0 && errno == EINTR)
        continue;
}

static bool is_locked_by_another(off_t first, off_t bytes)
{
    struct flock range = {.l_type = F_WRLCK, .l_start = first, .l_len = bytes};
    return fcntl(file, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

static const char *mpi_mark(char path[PATH_MAX + 64])
{
    snprintf(path, PATH_MAX + 64, "%s/mpi.%" PRIx64 ".%d", hvd_rank_context.journal, hvd_rank_context.key,
             hvd_connection->rank);
    return path;
}

bool hvd_programs_enlist(void)
{
    char path[PATH_MAX + 64];
    bool in_view = hvd_files_enter(), may_meet = access(mpi_mark(path), F_OK) != 0;
    snprintf(path, sizeof path, "%s/programs", hvd_rank_context.journal);
    if (hvd_ranks_on_one_host() && (file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600)) >= 0)
        lock(F_RDLCK, byte_of(hvd_rank_context.seed));
    if (in_view)
        hvd_files_leave();
    return may_meet;
}

bool hvd_programs_claim_mpi(void)
{
    char path[PATH_MAX + 64];
    int mark = open(mpi_mark(path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (mark >= 0)
        close(mark);
    if (mark >= 0 || errno != EEXIST)
        return true;
    hvd_log(HVD_FATAL, "two programs train at once, and ranks that meet through MPI can serve only one; run "
                       "each as a job of its own");
    return false;
}

static uint64_t digest_arguments(void)
{
    char chunk[4096];
    uint64_t digest = 0;
    int cmdline = open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    for (ssize_t count; cmdline >= 0 && (count = read(cmdline, chunk, sizeof chunk)) > 0;)
        digest = hvd_digest(digest, chunk, (size_t)count);
    if (cmdline >= 0)
        close(cmdline);
    return digest;
}

/* Programs that a pool of threads starts at once may get their seeds in another order on each rank. */
static bool is_counterpart(Turn turn)
{
    if (turn.arguments == digest_arguments() || hvd_ranks_own_data() ||
        !is_locked_by_another(first_byte(), BYTES_FOR_SEEDS))
        return true;
    hvd_log(HVD_FATAL, "several programs run at once, and this one has other arguments than on rank 0; start "
                       "them in one order, with the same arguments on all ranks");
    return false;
}

/* Waits for this program's turn. Also returns true if rank 0 is not running: the rendezvous reports that. */
static bool await_turn(const HvdRendezvous *rendezvous, int64_t timeout)
{
    Turn turn = {0};
    for (int64_t since = hvd_now();; nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL)) {
        uint64_t before = turn.seed;
        bool is_taken = pread(file, &turn, sizeof turn, 0) == sizeof turn && turn.seed;
        if (is_taken && turn.seed == hvd_rank_context.seed)
            return is_counterpart(turn);
        int state = rendezvous->slots[0].state;
        bool is_missed = is_taken && turn.seed == before && !is_locked_by_another(byte_of(turn.seed), 1);
        if (!is_missed && state == HVD_RANK_RUNNING)
            since = hvd_now();
        else if (state == HVD_RANK_ENDED || hvd_now() - since > timeout)
            break;
    }
    if (rendezvous->slots[0].state != HVD_RANK_RUNNING)
        return true;
    hvd_log(HVD_FATAL, "rank 0 trains in a program that this rank has not started within start_timeout in "
                       "[launch]; a wrapper must run the same programs on every rank");
    return false;
}

static bool publish(Turn turn)
{
    return pwrite(file, &turn, sizeof turn, 0) == sizeof turn;
}

bool hvd_programs_begin_turn(const HvdRendezvous *rendezvous)
{
    if (file >= 0 && hvd_connection->rank &&
        !await_turn(rendezvous, hvd_connection->config->launch_start_timeout))
        return false;
    lock(F_WRLCK, hvd_connection->rank);
    if (file >= 0 && (hvd_connection->rank || publish((Turn){hvd_rank_context.seed, digest_arguments()})))
        return true;
    hvd_log(HVD_FATAL, "cannot write in %s; set scratch_dir in [files] to another place",
            hvd_rank_context.journal);
    return false;
}

void hvd_programs_end_turn(void)
{
    if (!hvd_connection->rank)
        publish((Turn){0});
    lock(F_UNLCK, hvd_connection->rank);
}
