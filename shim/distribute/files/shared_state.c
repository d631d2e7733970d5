#include "shim/base/digest.h"
#include "shim/base/log.h"
#include "shim/base/mapped_file.h"
#include "shim/distribute/files/internal.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#define TIME_TO_SHOW_UP (5 * HVD_SECOND)

HvdChannel *hvd_channel;
HvdRankFiles *hvd_rank_files;

static char rank_path[PATH_MAX];

static bool map_channel(bool create)
{
    char path[PATH_MAX + 32];
    const HvdFilesPlan *plan = &hvd_rank_files->plan;
    snprintf(path, sizeof path, "%.*schannel-%d", (int)(basename(rank_path) - rank_path), rank_path,
             plan->number);
    hvd_channel = hvd_map_file(path, sizeof *hvd_channel + (size_t)plan->size * sizeof(HvdProgress), create);
    return hvd_channel;
}

static void name_relay(const char *journal, int number, int rank, char path[PATH_MAX + 64])
{
    snprintf(path, PATH_MAX + 64, "%s/relay-%d-%d", journal, number, rank);
}

void hvd_relay_path(int rank, char path[PATH_MAX + 64])
{
    name_relay(hvd_view.home[HVD_LAYER_JOURNAL], hvd_rank_files->plan.number, rank, path);
}

/* A script without the shim may start several programs with it, one after another. They may find the same
 * journal, so each has the next channel. */
static int take_number(const char *journal, int rank)
{
    char path[PATH_MAX + 64];
    for (int number = 0;; number++) {
        name_relay(journal, number, rank, path);
        int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        hvd_close(fd);
        if (fd >= 0 || errno != EEXIST)
            return fd < 0 ? -1 : number;
    }
}

const char *hvd_files_create(HvdFilesPlan plan, const char *journal, const char *folder)
{
    if ((plan.number = take_number(journal, plan.rank)) < 0)
        return NULL;
    snprintf(rank_path, sizeof rank_path, "%s/rank-%d-%d", folder, plan.number, plan.rank);
    if (!(hvd_rank_files = hvd_map_file(rank_path, sizeof *hvd_rank_files, true)))
        return NULL;
    struct timespec calendar = hvd_wall_deadline(0);
    hvd_rank_files->plan = plan;
    hvd_rank_files->began = hvd_now();
    hvd_rank_files->began_by_calendar = hvd_nanoseconds(calendar);
    if (!map_channel(true))
        return NULL;
    if (plan.has_leader)
        hvd_stream_claim(HVD_FIRST_STREAM);
    hvd_own_progress()->state = HVD_PEER_RUNNING;
    return rank_path;
}

void hvd_channel_open(const char *path)
{
    if (hvd_channel)
        return;
    snprintf(rank_path, sizeof rank_path, "%s", path);
    if ((hvd_rank_files = hvd_map_file(path, sizeof *hvd_rank_files, false)) && map_channel(false))
        return;
    hvd_rank_files = hvd_allocate(1, sizeof *hvd_rank_files);
    hvd_channel = mmap(NULL, sizeof *hvd_channel + sizeof(HvdProgress), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!hvd_rank_files || hvd_channel == MAP_FAILED)
        _exit(1);
}

void hvd_channel_enter(void)
{
    pid_t own = getpid();
    for (int i = 0; i < HVD_MOST_PROCESSES; i++) {
        pid_t other = hvd_rank_files->pids[i];
        if (other == own || ((!other || kill(other, 0) != 0) &&
                             atomic_compare_exchange_strong(&hvd_rank_files->pids[i], &other, own)))
            return;
    }
}

uint64_t hvd_files_count_start(uint64_t program)
{
    for (uint64_t i = 0;; i++) {
        __typeof__(*hvd_rank_files->programs) *entry =
            &hvd_rank_files->programs[(program + i) % HVD_MOST_PROGRAMS];
        uint64_t key = 0;
        /* In a full table two programs share a count, which still tells their starts apart. */
        if (atomic_compare_exchange_strong(&entry->key, &key, program) || key == program ||
            i == HVD_MOST_PROGRAMS)
            return entry->starts++;
    }
}

int hvd_layer_lock(int operation)
{
    int lock = open(rank_path, O_RDWR | O_CLOEXEC);
    while (lock >= 0 && flock(lock, operation) != 0 && errno == EINTR)
        continue;
    return lock;
}

void hvd_layer_unlock(int lock)
{
    int error = errno;
    if (lock >= 0) {
        flock(lock, LOCK_UN); /* a child that another thread has forked meanwhile has the descriptor too */
        close(lock);
    }
    errno = error;
}

bool hvd_peer_is_missing(int rank)
{
    return hvd_channel->ranks[rank].state == HVD_PEER_UNHEARD &&
           hvd_now() - hvd_rank_files->began > TIME_TO_SHOW_UP;
}

int64_t hvd_wait(HvdWait *wait)
{
    int64_t now = hvd_now();
    wait->waited += wait->last ? MIN(now - wait->last, HVD_SECOND) : 0;
    wait->last = now;
    atomic_store_explicit(&hvd_rank_files->is_waiting, true, memory_order_relaxed);
    if (wait->waited < HVD_MILLISECOND)
        sched_yield();
    else
        nanosleep(&(struct timespec){0, MIN(wait->waited / 16, HVD_MILLISECOND)}, NULL);
    return wait->waited;
}

uint64_t hvd_leaf_digest(const char *name)
{
    return hvd_digest_text(0, basename(name)) | 1ULL << 63;
}

void hvd_filter_add(HvdFilter *filter, const char *name)
{
    uint64_t leaf = hvd_leaf_digest(name);
    filter->words[leaf / 64 % HVD_FILTER_WORDS] |= 1ULL << leaf % 64;
    filter->has_names = true;
}

void hvd_filter_replace(HvdFilter *filter, const HvdFilter *with)
{
    for (int i = 0; i < HVD_FILTER_WORDS; i++)
        if (filter->words[i] != with->words[i])
            filter->words[i] = with->words[i];
    filter->has_links = with->has_links;
    filter->has_names = with->has_names;
}
