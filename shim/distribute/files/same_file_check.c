/* Checks that another rank has opened the same file as rank 0. It may have been replaced in between. */
#include "shim/base/log.h"
#include "shim/distribute/files/internal.h"

#include <stdlib.h>
#include <unistd.h>

/* Python calls fstat on every file that it opens. While a program does, its call serves for our comparison
 * too, which saves a system call for each file of a data set. */
static struct {
    int fd;
    bool was_asked_about, is_unchecked;
    HvdAnswer theirs;
    char path[PATH_MAX];
} last = {.fd = -1};

bool hvd_is_same_file(const HvdAnswer *theirs, const HvdAnswer *ours)
{
    /* Not every network file system gives its hosts the same numbers. */
    bool seems_same = !hvd_rank_files->plan.is_local && theirs->mtime == ours->mtime;
    return theirs->error == ours->error && (theirs->mode & S_IFMT) == (ours->mode & S_IFMT) &&
           (!S_ISREG(ours->mode) || theirs->inode == ours->inode || seems_same);
}

bool hvd_is_unchanged(const HvdAnswer *theirs, const HvdAnswer *ours)
{
    return hvd_is_same_file(theirs, ours) &&
           (!S_ISREG(ours->mode) || (theirs->size == ours->size && theirs->mtime == ours->mtime));
}

_Noreturn void hvd_same_file_fail(const char *path)
{
    hvd_log(
        HVD_FATAL,
        "%s was replaced or removed from outside the job while the ranks were reading many files, so they "
        "have not read the same one",
        path);
    _exit(EXIT_FAILURE);
}

bool hvd_same_file_postpone_check(int fd, const char *path, const HvdAnswer *theirs)
{
    last.is_unchecked = last.was_asked_about && fd >= 0 && S_ISREG(theirs->mode);
    last.was_asked_about = false;
    last.fd = fd;
    if (last.is_unchecked) {
        last.theirs = *theirs;
        stpcpy(last.path, path);
    }
    return last.is_unchecked;
}

static bool is_theirs(int result, const struct stat *status)
{
    HvdAnswer ours = hvd_answer(result, status);
    return hvd_is_same_file(&last.theirs, &ours);
}

void hvd_same_file_check(void)
{
    struct stat status;
    if (!last.is_unchecked || !hvd_replay_is_ordered())
        return;
    int error = errno;
    bool has_entered = hvd_files_enter();
    last.is_unchecked = false;
    /* The descriptor may be closed by now. A name in a layer was changed within the job, after our open. */
    if (!is_theirs(fstat(last.fd, &status), &status) && !is_theirs(stat(last.path, &status), &status) &&
        hvd_is_in_no_layer(hvd_leaf_digest(last.path), 0))
        hvd_same_file_fail(last.path);
    if (has_entered)
        hvd_files_leave();
    errno = error;
}

void hvd_same_file_note_fstat(int fd, const struct stat *status)
{
    if (fd == last.fd && hvd_replay_is_ordered()) {
        last.was_asked_about = true;
        last.is_unchecked &= status->st_ino != last.theirs.inode;
        hvd_same_file_check();
    }
}
