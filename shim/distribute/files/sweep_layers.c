/* The cleanup daemon's work: it empties the rank's layer of what unordered changes have left there. */
#include "shim/base/proc_info.h"
#include "shim/base/remove_tree.h"
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/param.h>
#include <unistd.h>

/* After this long without a change, a rank's other threads and workers count as done. */
#define QUIET (5 * HVD_SECOND)
#define SWEEP_INTERVAL (50 * HVD_MILLISECOND)

enum { LARGE_BYTES = 64 * 1024 };

static bool drop_folder(const char *name)
{
    char path[PATH_MAX];
    struct stat status;
    return *name && lstat(name, &status) == 0 && S_ISDIR(status.st_mode) &&
           !hvd_layer_covers(HVD_LAYER_JOURNAL, name) && hvd_layer_path(HVD_LAYER_OWN, name, path) == 0 &&
           rmdir(path) == 0;
}

void hvd_sweep_parents(const char *name)
{
    char above[PATH_MAX];
    stpcpy(above, name);
    do
        *strrchr(above, '/') = '\0';
    while (drop_folder(above));
    hvd_rank_files->sweeps++;
}

/* A checkpoint that another thread has saved may differ from rank 0's, if only by the time in it. Rank 0 has
 * saved the same one once it has made as many changes, or if it has written that name since. */
static bool is_superseded(const struct stat *own, const struct stat *real)
{
    return own->st_size >= LARGE_BYTES && !hvd_rank_files->plan.has_own_data && !hvd_rank_files->keeps_own &&
           hvd_nanoseconds(real->st_ctim) >= hvd_rank_files->began_by_calendar &&
           (hvd_channel->ranks[0].unordered_changes == hvd_own_progress()->unordered_changes ||
            (hvd_nanoseconds(own->st_ctim) < hvd_nanoseconds(hvd_wall_deadline(-QUIET)) &&
             hvd_nanoseconds(real->st_ctim) > hvd_nanoseconds(own->st_ctim) - QUIET));
}

/* Whether the rank would see the same without this entry, or what rank 0 has made of the same file. */
static bool is_redundant(const char *path, const char *name, const struct stat *own)
{
    char ours[PATH_MAX], theirs[PATH_MAX];
    struct stat real;
    bool exists = lstat(name, &real) == 0;
    if (hvd_is_whiteout(path, own))
        return !exists;
    if (exists && S_ISREG(own->st_mode) && S_ISREG(real.st_mode) && is_superseded(own, &real))
        return hvd_has_writers(path) <= 0 && hvd_is_common(name);
    if (!exists || (own->st_mode & S_IFMT) != (real.st_mode & S_IFMT) || own->st_size != real.st_size)
        return false;
    if (S_ISLNK(own->st_mode))
        return hvd_read_link(path, ours) && hvd_read_link(name, theirs) && !strcmp(ours, theirs);
    return S_ISREG(own->st_mode) && hvd_has_writers(path) <= 0 && hvd_have_same_content(path, name);
}

typedef bool Visit(const char *path, const char *name, const struct stat *status, HvdFilter *left);

/* Returns whether any entry of the folder is left. */
static bool visit_entries(HvdLayer layer, const char *folder, Visit *visit, HvdFilter *left)
{
    HvdListing listing = {0};
    bool any = hvd_listing_read(layer, folder, &listing) != 0;
    for (size_t i = 0; i < listing.count; i++) {
        char name[PATH_MAX], path[PATH_MAX];
        struct stat status;
        if (!hvd_is_dots(listing.entries[i]->d_name) &&
            snprintf(name, sizeof name, "%s/%s", folder, listing.entries[i]->d_name) < PATH_MAX &&
            hvd_layer_path(layer, name, path) == 0 && lstat(path, &status) == 0)
            any |= visit(path, name, &status, left);
    }
    hvd_listing_free(&listing);
    return any;
}

static bool sweep_entry(const char *path, const char *name, const struct stat *status, HvdFilter *left)
{
    struct stat now;
    bool is_folder = S_ISDIR(status->st_mode), is_listed = hvd_copies_find(name), is_gone = false;
    bool is_due = is_folder ? !visit_entries(HVD_LAYER_OWN, name, sweep_entry, left)
                            : !is_listed && !hvd_journal_is_kept(name) && is_redundant(path, name, status);
    if (is_due) {
        int lock = hvd_layer_lock(LOCK_EX);
        is_gone = is_folder ? drop_folder(name)
                            : lstat(path, &now) == 0 && now.st_ino == status->st_ino &&
                                  hvd_nanoseconds(now.st_ctim) == hvd_nanoseconds(status->st_ctim) &&
                                  !hvd_copies_find(name) && !hvd_journal_is_kept(name) &&
                                  (!S_ISREG(now.st_mode) || hvd_has_writers(path) <= 0) && unlink(path) == 0;
        hvd_rank_files->sweeps++;
        hvd_layer_unlock(lock);
    }
    if (!is_gone) {
        hvd_filter_add(left, name);
        if (S_ISLNK(status->st_mode) &&
            (!hvd_is_whiteout(path, status) || (lstat(name, &now) == 0 && S_ISLNK(now.st_mode))))
            left->has_links = true;
    }
    return !is_gone;
}

static bool sweep_scratch(HvdFilter *left)
{
    uint64_t changes = hvd_rank_files->changes;
    /* Waits for changes in progress, which the new filter would miss. */
    hvd_layer_unlock(hvd_layer_lock(LOCK_EX));
    bool any = visit_entries(HVD_LAYER_OWN, "", sweep_entry, left);
    int lock = hvd_layer_lock(LOCK_EX);
    if (changes == hvd_rank_files->changes)
        hvd_filter_replace(&hvd_rank_files->own, left);
    hvd_layer_unlock(lock);
    return any;
}

/* The other ranks must not come upon a half-written file. */
static bool is_being_written(const char *path, const char *name, const struct stat *status, HvdFilter *unused)
{
    if (S_ISDIR(status->st_mode))
        return visit_entries(HVD_LAYER_REAL, name, is_being_written, unused);
    int has_writers = S_ISREG(status->st_mode) ? hvd_has_writers(path) : 0;
    return has_writers < 0 ? hvd_nanoseconds(hvd_wall_deadline(-QUIET)) < hvd_nanoseconds(status->st_mtim)
                           : has_writers;
}

static bool wipe_entry(const char *path, const char *name, const struct stat *status, HvdFilter *left)
{
    struct stat real;
    bool is_left =
        !S_ISDIR(status->st_mode) && lstat(name, &real) == 0 && is_being_written(name, name, &real, NULL);
    if (S_ISDIR(status->st_mode) || (is_left && S_ISDIR(real.st_mode) && hvd_journal_split(name) == 0))
        is_left = visit_entries(HVD_LAYER_JOURNAL, name, wipe_entry, left);
    if (is_left)
        hvd_filter_add(left, name);
    else
        hvd_tree_erase(path);
    return is_left;
}

static void erase_notes(void)
{
    HvdFolder home = hvd_folder_open(hvd_view.home[HVD_LAYER_JOURNAL]);
    for (const char *entry; (entry = hvd_folder_next(&home));)
        if (!strncmp(entry, HVD_ORDER_PREFIX, strlen(HVD_ORDER_PREFIX)) ||
            !strncmp(entry, HVD_NAME_PREFIX, strlen(HVD_NAME_PREFIX)))
            unlinkat(home.fd, entry, 0);
    hvd_close(home.fd);
    hvd_rank_files->has_moved_folders = false;
}

/* Whether no rank needs the journal any more. For an ordered change, all ranks must have met at a later
 * point. Other threads never meet, so for theirs the other ranks must have made as many changes as rank 0, or
 * all must have been quiet for a while. */
static bool have_all_passed(void)
{
    static uint64_t *before, total;
    static int64_t quiet_since;
    int size = hvd_rank_files->plan.size;
    if (!before && !(before = calloc((size_t)size, sizeof *before)))
        return false;
    uint64_t sum = 0, own = hvd_own_progress()->unordered_changes - before[0];
    bool are_level = true, is_met = hvd_rank_files->passed == hvd_rank_files->changes;
    for (int rank = 0; rank < size; rank++) {
        const HvdProgress *progress = &hvd_channel->ranks[rank];
        sum += progress->unordered_changes;
        are_level &= progress->unordered_changes - before[rank] >= own || progress->state == HVD_PEER_ENDED;
        is_met &= progress->state != HVD_PEER_UNHEARD;
    }
    for (int ring = 0; ring < HVD_STREAMS; ring++)
        is_met &= !hvd_own_progress()->cursors[ring].is_ahead || hvd_stream_is_free(ring);
    if (sum != total)
        quiet_since = hvd_now();
    total = sum;
    if (!is_met || (!are_level && hvd_now() - quiet_since < QUIET))
        return false;
    for (int rank = 0; own && rank < size; rank++)
        before[rank] = hvd_channel->ranks[rank].unordered_changes;
    return true;
}

static bool wipe_journal(HvdFilter *left)
{
    if (!have_all_passed())
        return true;
    int lock = hvd_layer_lock(LOCK_EX);
    bool any = true;
    if (have_all_passed()) {
        any = visit_entries(HVD_LAYER_JOURNAL, "", wipe_entry, left);
        erase_notes();
        hvd_filter_replace(&hvd_channel->journal, left);
        hvd_own_progress()->wipes++;
    }
    hvd_layer_unlock(lock);
    return any;
}

/* Entries that could not be removed are tried again at growing intervals, and sooner after any new change. */
static void sweep(void)
{
    static HvdFilter left;
    static uint64_t seen;
    static int64_t earliest, latest = INT64_MAX, interval;
    int64_t now = hvd_now();
    uint64_t news = hvd_rank_files->changes +
                    (hvd_view_is_real() ? hvd_rank_files->passed : (uint64_t)hvd_channel->ranks[0].wipes);
    if (now < earliest || (news == seen && now < latest))
        return;
    interval = news == seen ? MIN(2 * interval, QUIET) : SWEEP_INTERVAL;
    seen = news;
    memset(&left, 0, sizeof left);
    bool any = hvd_view_is_real() ? wipe_journal(&left) : sweep_scratch(&left);
    earliest = now + MAX(SWEEP_INTERVAL, 10 * (hvd_now() - now));
    latest = any ? now + interval : INT64_MAX;
}

/* A process that a signal has ended could not say so itself. */
static void notice_ends(void)
{
    static int64_t last;
    if (hvd_now() - last < 100 * HVD_MILLISECOND)
        return;
    last = hvd_now();
    for (int ring = 0; ring < HVD_STREAMS; ring++) {
        _Atomic pid_t *entry = &hvd_own_progress()->cursors[ring].pid;
        pid_t pid = *entry;
        if (pid > 0 && hvd_process_has_exited(pid))
            atomic_compare_exchange_strong(entry, &pid, HVD_PROCESS_ENDED);
    }
}

int64_t hvd_files_tend(void)
{
    static int64_t last_busy;
    if (!hvd_rank_files->plan.has_leader)
        return SWEEP_INTERVAL;
    bool is_busy = !hvd_view_is_real() && hvd_readers_answer();
    if (!hvd_rank_files->plan.is_local)
        is_busy |= hvd_relay(false);
    if (is_busy)
        last_busy = hvd_now();
    notice_ends();
    sweep();
    return hvd_now() - last_busy < 50 * HVD_MILLISECOND ? 100 * HVD_MICROSECOND : 10 * HVD_MILLISECOND;
}

void hvd_files_end(void)
{
    hvd_own_progress()->state = HVD_PEER_ENDED;
    if (!hvd_rank_files->plan.is_local)
        hvd_relay(true);
}
