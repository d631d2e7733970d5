/* The private copies of files that rank 0 writes too. A copy is dropped as soon as the rank has closed it and
 * rank 0 has passed that point, whatever it holds, unless that is the id of one of the rank's processes. */
#include "shim/base/proc_info.h"
#include "shim/base/remove_tree.h"
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

/* The `leaf` of an entry that is still being filled in, under the shared lock. */
enum { RESERVED = 1 };
enum { LONGEST_PID_FILE = 256 };

#define EACH_COPY(copy)                          \
    for (HvdCopy *copy = hvd_rank_files->copies; \
         copy < hvd_rank_files->copies + hvd_rank_files->copies_used; copy++)

static char *name_of(const HvdCopy *copy)
{
    return hvd_rank_files->copy_names[copy - hvd_rank_files->copies];
}

bool hvd_copies_may_have(uint64_t leaf, ino_t real_inode)
{
    EACH_COPY (copy)
        if (copy->leaf == leaf || (real_inode && copy->leaf && copy->real_inode == real_inode))
            return true;
    return false;
}

HvdCopy *hvd_copies_find(const char *name)
{
    uint64_t leaf = hvd_leaf_digest(name);
    EACH_COPY (copy)
        if (copy->leaf == leaf && !strcmp(name_of(copy), name))
            return copy;
    return NULL;
}

static bool is_within(const HvdCopy *copy, const char *tree)
{
    size_t length = strlen(tree);
    return copy->leaf > RESERVED && !strncmp(name_of(copy), tree, length) &&
           strchr("/", name_of(copy)[length]);
}

/* Opens the copy anew, because the program's descriptor may only be able to append. */
static bool copy_real(const char *name, off_t bytes)
{
    char path[PATH_MAX], source[PATH_MAX];
    struct stat status;
    if (hvd_layer_path(HVD_LAYER_OWN, name, path) != 0 ||
        hvd_layer_path(HVD_LAYER_JOURNAL, name, source) != 0)
        return false;
    bool is_kept = lstat(source, &status) == 0 && S_ISREG(status.st_mode);
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool is_done = (fd >= 0 && hvd_copy_content(is_kept ? source : name, fd, bytes) == 0) || errno == ENOENT;
    if (!is_done)
        hvd_scratch_complain(name);
    hvd_close(fd);
    return is_done;
}

void hvd_copies_fill(HvdCopy *copy)
{
    if (copy && copy->hollow && copy_real(name_of(copy), copy->hollow))
        copy->hollow = 0;
}

void hvd_copies_release(HvdCopy *copy)
{
    hvd_copies_fill(copy);
    hvd_filter_add(&hvd_rank_files->own, name_of(copy));
    copy->leaf = 0;
    hvd_rank_files->changes++;
}

static HvdCopy *list(const char *name, int fd, ino_t inode)
{
    HvdCopy *copy = hvd_copies_find(name);
    for (int i = 0; !copy && i < HVD_MOST_COPIES; i++) {
        if (!atomic_compare_exchange_strong(&hvd_rank_files->copies[i].leaf, &(uint64_t){0}, RESERVED))
            continue;
        copy = &hvd_rank_files->copies[i];
        copy->hollow = 0;
        copy->real_inode = 0;
        copy->is_certain = copy->has_readers = copy->is_write_locked = false;
        stpcpy(name_of(copy), name);
        for (int used = hvd_rank_files->copies_used;
             used <= i && !atomic_compare_exchange_weak(&hvd_rank_files->copies_used, &used, i + 1);)
            continue;
    }
    if (!copy) {
        hvd_filter_add(&hvd_rank_files->own, name);
        hvd_rank_files->changes++;
        return NULL;
    }
    copy->stream = hvd_replay_stream();
    copy->pid = getpid();
    copy->fd = fd;
    copy->inode = inode;
    copy->leaf = hvd_leaf_digest(name);
    return copy;
}

void hvd_copies_add(const char *name, int fd)
{
    char path[PATH_MAX];
    struct stat status;
    if (hvd_layer_path(HVD_LAYER_OWN, name, path) == 0 && lstat(path, &status) == 0 &&
        S_ISREG(status.st_mode) && status.st_nlink == 1 && hvd_is_common(name))
        list(name, fd, status.st_ino);
}

/* Takes away whatever in the layer would hide a real file of this name. */
static void uncover(const char *name)
{
    char path[PATH_MAX];
    size_t length = hvd_layer_covers(HVD_LAYER_OWN, name);
    if (hvd_layer_path(HVD_LAYER_OWN, name, path) != 0)
        return;
    path[strlen(path) - (length ? strlen(name) - length : 0)] = '\0';
    hvd_tree_erase(path);
    hvd_rank_files->sweeps++;
}

void hvd_copies_erase(const char *name)
{
    EACH_COPY (copy)
        if (is_within(copy, name))
            copy->leaf = 0;
    uncover(name);
}

static int create(const char *name, const char *path, int flags, const HvdAnswer *real)
{
    char draft[PATH_MAX + 32];
    snprintf(draft, sizeof draft, "%s/draft-%d", hvd_view.home[HVD_LAYER_OWN], (int)gettid());
    int to = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    bool is_ready = to >= 0 && ftruncate(to, real->size) == 0 &&
                    (!real->size || hvd_only_appends(flags) || hvd_copy_content(name, to, real->size) == 0 ||
                     errno == ENOENT);
    hvd_close(to);
    /* Nothing else is open yet, so the program gets the lowest free number, as it may expect. */
    int fd = is_ready ? open(draft, flags & ~(O_CREAT | O_EXCL | O_TRUNC | O_DIRECT)) : -1;
    struct timespec mtime = hvd_timespec(real->mtime);
    if (fd >= 0 && fchmod(fd, real->mode & ALLPERMS) == 0 &&
        futimens(fd, (struct timespec[]){mtime, mtime}) == 0 &&
        hvd_rename(AT_FDCWD, draft, AT_FDCWD, path, 0) == 0)
        return fd;
    hvd_scratch_complain(name);
    int error = errno;
    unlink(draft);
    hvd_close(fd);
    return hvd_refuse(error);
}

int hvd_copies_open(const char *name, int flags, bool is_new, const HvdAnswer *real)
{
    char path[PATH_MAX];
    struct stat status, original;
    bool is_open = hvd_copies_find(name);
    if (!is_open)
        uncover(name);
    if (hvd_layer_make_parents(HVD_LAYER_OWN, name, path) != 0)
        return -1;
    int fd = is_open ? open(path, flags & ~(O_EXCL | O_DIRECT), 0600) : create(name, path, flags, real);
    if (fd < 0 || fstat(fd, &status) != 0)
        return -1;
    HvdCopy *copy = list(name, fd, status.st_ino);
    /* A reader that the program opened earlier must see this rank's writes, and not rank 0's. */
    bool has_readers = !is_open && !is_new && stat(name, &original) == 0 && hvd_readers_move(&original, path);
    off_t hollow = !is_open && hvd_only_appends(flags) ? real->size : 0;
    if (hollow && (!copy || has_readers))
        copy_real(name, hollow);
    else if (hollow)
        copy->hollow = hollow;
    if (copy) {
        copy->is_certain = true;
        copy->has_readers |= has_readers;
        copy->real_inode = real->inode;
        copy->mtime = is_open ? copy->mtime : real->mtime;
    }
    return fd;
}

void hvd_copies_refresh(const char *name, int fd, int lock_type, const HvdAnswer *real)
{
    HvdCopy *copy = hvd_copies_find(name);
    if (!copy || !copy->is_certain)
        return;
    /* Whoever held the lock before may have changed the file. */
    if (lock_type != F_UNLCK && !copy->is_write_locked && copy->mtime != real->mtime &&
        ftruncate(fd, 0) == 0 && ftruncate(fd, real->size) == 0 && real->size) {
        copy->hollow = real->size;
        if ((fcntl(fd, F_GETFL) & O_ACCMODE) != O_WRONLY)
            hvd_copies_fill(copy);
    }
    copy->mtime = real->mtime;
    copy->is_write_locked = lock_type == F_WRLCK;
}

void hvd_copies_move(const char *from, const char *to, bool is_exchange)
{
    char source[PATH_MAX], target[PATH_MAX], name[PATH_MAX];
    struct stat status;
    if (!strcmp(from, to))
        return;
    hvd_copies_erase(to);
    /* Only what the program still writes goes along. */
    EACH_COPY (copy) {
        if (is_exchange || !is_within(copy, from) ||
            hvd_layer_path(HVD_LAYER_OWN, name_of(copy), source) != 0 ||
            snprintf(name, sizeof name, "%s%s", to, name_of(copy) + strlen(from)) >= PATH_MAX ||
            lstat(name, &status) != 0 || hvd_layer_make_parents(HVD_LAYER_OWN, name, target) != 0 ||
            hvd_rename(AT_FDCWD, source, AT_FDCWD, target, 0) != 0)
            continue;
        stpcpy(name_of(copy), name);
        copy->leaf = hvd_leaf_digest(name);
        copy->real_inode = status.st_ino;
        copy->is_certain = true;
    }
    hvd_copies_erase(from);
    hvd_sweep_parents(from);
}

/* Whether rank 0 has written its file too: this process follows the writer's stream, or that stream has
 * ended. */
static bool has_passed(const HvdCopy *copy)
{
    HvdStream own = hvd_replay_stream();
    return (copy->stream.ring == own.ring && copy->stream.since == own.since) ||
           hvd_stream_has_ended(copy->stream, 0);
}

static bool is_still_open(const HvdCopy *copy)
{
    struct stat status;
    return copy->fd >= 0 && copy->pid == getpid() && fstat(copy->fd, &status) == 0 &&
           status.st_ino == copy->inode && (fcntl(copy->fd, F_GETFL) & O_ACCMODE) != O_RDONLY;
}

static bool may_be_due(const HvdCopy *copy)
{
    return copy->leaf > RESERVED && has_passed(copy) && !is_still_open(copy);
}

static bool is_own_process(pid_t pid)
{
    /* A child that has only just been forked is known by its parent. */
    pid_t parent = hvd_process_look(pid).parent;
    for (int i = 0; i < HVD_MOST_PROCESSES && hvd_rank_files->pids[i]; i++)
        if (hvd_rank_files->pids[i] == pid || hvd_rank_files->pids[i] == parent)
            return true;
    return false;
}

bool hvd_names_own_process(const char *path)
{
    static const char digits[] = "0123456789";
    char text[LONGEST_PID_FILE + 2];
    struct stat status;
    /* Closing a descriptor would drop the program's locks on a database. */
    if (lstat(path, &status) != 0 || status.st_size > LONGEST_PID_FILE ||
        !hvd_read_text(path, text, sizeof text))
        return false;
    bool is_named = false;
    for (char *at = text, *end; !is_named && *(at += strcspn(at, digits)); at = end) {
        long number = strtol(at, &end, 10);
        is_named = number > 1 && number <= INT_MAX && (at == text || at[-1] != '.') && *end != '.' &&
                   is_own_process((pid_t)number);
    }
    return is_named;
}

static void drop(HvdCopy *copy)
{
    char path[PATH_MAX];
    struct stat status;
    const char *name = name_of(copy);
    if (hvd_layer_path(HVD_LAYER_OWN, name, path) != 0 || hvd_has_writers(path) > 0)
        return;
    hvd_revalidate(name);
    bool is_written =
        copy->is_certain || (lstat(name, &status) == 0 && S_ISREG(status.st_mode) &&
                             hvd_nanoseconds(status.st_ctim) >= hvd_rank_files->began_by_calendar);
    if (!is_written || (!copy->hollow && hvd_names_own_process(path))) {
        hvd_copies_release(copy);
        return;
    }
    if (hvd_journal_is_kept(name))
        return;
    if (copy->has_readers && lstat(path, &status) == 0)
        hvd_readers_move(&status, name);
    unlink(path);
    hvd_sweep_parents(name);
    copy->leaf = 0;
}

void hvd_copies_drop(void)
{
    int error = errno, lock = -1;
    bool is_locked = false;
    EACH_COPY (copy) {
        if (!may_be_due(copy))
            continue;
        if (!is_locked)
            lock = hvd_layer_lock(LOCK_EX);
        is_locked = true;
        if (may_be_due(copy))
            drop(copy);
    }
    while (is_locked && hvd_rank_files->copies_used &&
           !hvd_rank_files->copies[hvd_rank_files->copies_used - 1].leaf)
        hvd_rank_files->copies_used--;
    hvd_layer_unlock(lock);
    errno = error;
}
