/* Descriptors that another rank has open on a real file which is about to change. */
#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* Rank 0 asks whether a file is open by publishing a number: a counter in the low bits, and the digest of the
 * file's name in the rest. */
#define COUNT_BITS UINT64_C(0xffff)

/* Whether `fd` is open on the file `from`, or on another version of it under the same name: an earlier copy
 * in one of the layers, or the original of the journal's copy. */
static bool is_version_of(int fd, const struct stat *status, const struct stat *from, const char *name)
{
    char path[PATH_MAX];
    if (status->st_ino == from->st_ino && status->st_dev == from->st_dev)
        return true;
    hvd_read_link(hvd_descriptor_link(fd).path, path);
    size_t length = strlen(path);
    hvd_files_name(path);
    bool is_in_layer = strlen(path) < length;
    return !strcmp(path, name) &&
           (is_in_layer || hvd_nanoseconds(status->st_mtim) == hvd_nanoseconds(from->st_mtim));
}

static void move_mapping(const char *line, ino_t inode, int to)
{
    unsigned long start = 0, end = 0, offset = 0, mapped = 0;
    /* NOLINTNEXTLINE(cert-err34-c): the kernel has written these numbers */
    if (sscanf(line, "%lx-%lx r--s %lx %*s %lu", &start, &end, &offset, &mapped) == 4 && mapped == inode)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        (void)mmap((void *)start, end - start, PROT_READ, MAP_SHARED | MAP_FIXED, to, (off_t)offset);
}

/* Remaps the process's shared mappings of the file. Python keeps a descriptor for each, so moving a
 * descriptor is the time to look. */
static void move_mappings(ino_t inode, int to)
{
    char chunk[2048], line[128];
    size_t used = 0;
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    for (ssize_t count; maps >= 0 && (count = read(maps, chunk, sizeof chunk)) > 0;) {
        for (ssize_t i = 0; i < count; i++) {
            line[used] = chunk[i];
            used += used < sizeof line - 1;
            if (chunk[i] == '\n') {
                line[used] = '\0';
                move_mapping(line, inode, to);
                used = 0;
            }
        }
    }
    hvd_close(maps);
}

static bool move_one(int fd, ino_t inode, const char *to)
{
    int flags = fcntl(fd, F_GETFL);
    int other = (flags & (O_ACCMODE | O_PATH)) == O_RDONLY ? open(to, O_RDONLY | O_CLOEXEC) : -1;
    if (other < 0)
        return false;
    move_mappings(inode, other);
    lseek(other, lseek(fd, 0, SEEK_CUR), SEEK_SET);
    dup3(other, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    close(other);
    return true;
}

bool hvd_readers_move(const struct stat *from, const char *to)
{
    char name[PATH_MAX];
    struct stat status;
    stpcpy(name, to);
    hvd_files_name(name);
    bool any = false;
    HvdFolder folder = hvd_folder_open("/proc/self/fd");
    for (int fd; (fd = hvd_folder_next_descriptor(&folder)) >= 0;)
        if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && is_version_of(fd, &status, from, name))
            any |= move_one(fd, status.st_ino, to);
    hvd_close(folder.fd);
    return any;
}

static bool has_answered(int rank, uint64_t question)
{
    const HvdProgress *progress = &hvd_channel->ranks[rank];
    /* A rank that waits in a collective has done all the reading that comes before. */
    return progress->readers == question || progress->state != HVD_PEER_RUNNING ||
           hvd_replay_waits_for_us(rank);
}

void hvd_readers_await(const char *name)
{
    _Atomic uint64_t *asked = &hvd_own_progress()->readers;
    uint64_t question = (hvd_digest_text(0, name) & ~COUNT_BITS) | (hvd_rank_files->changes & COUNT_BITS);
    int64_t timeout = hvd_rank_files->plan.timeout;
    HvdWait wait = {0};
    while (!atomic_compare_exchange_strong(asked, &(uint64_t){0}, question))
        if (hvd_wait(&wait) > timeout) /* the process that asked before has been killed */
            *asked = 0;
    wait.waited = 0;
    for (int rank = 1; rank < hvd_rank_files->plan.size && wait.waited <= timeout; rank++)
        while (!has_answered(rank, question) && hvd_wait(&wait) <= timeout)
            continue;
    if (wait.waited > timeout)
        hvd_log(HVD_WARNING, "rank 0 has waited %.0f s for the other ranks to close %s, and now changes it",
                hvd_seconds(wait.waited), name);
    atomic_compare_exchange_strong(asked, &question, 0);
}

static bool has_open(pid_t pid, uint64_t question)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    HvdFolder folder = hvd_folder_open(path);
    bool is_open = false;
    for (const char *entry; !is_open && (entry = hvd_folder_next(&folder));) {
        char name[PATH_MAX] = "";
        is_open = readlinkat(folder.fd, entry, name, sizeof name - 1) > 0 &&
                  (hvd_digest_text(0, name) ^ question) <= COUNT_BITS;
    }
    hvd_close(folder.fd);
    return is_open;
}

bool hvd_readers_answer(void)
{
    uint64_t question = hvd_channel->ranks[0].readers;
    bool is_asked = question && question != hvd_own_progress()->readers, is_open = false;
    for (int i = 0; is_asked && !is_open && i < HVD_MOST_PROCESSES && hvd_rank_files->pids[i]; i++)
        is_open = has_open(hvd_rank_files->pids[i], question);
    if (is_asked && !is_open)
        hvd_own_progress()->readers = question;
    hvd_rank_files->is_in_the_way = is_open;
    return is_asked;
}
