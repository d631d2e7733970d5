/* Rank 0 keeps the old state of a path before it first changes it. */
#include "shim/base/clock.h"
#include "shim/base/log.h"
#include "shim/replica/files/internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A reader may have the file mapped for good. */
#define LONGEST_WAIT (10 * HVD_SECOND)

/* Whether the journal already says what was at `name`: by an entry, or because its folder is new. */
static bool is_kept(const char *name)
{
    char path[PATH_MAX];
    if (hvd_layer_path(HVD_LAYER_JOURNAL, name, path) != 0)
        return false;
    for (char *end = path + strlen(path) - strlen(name); *end;) {
        struct stat status;
        end = strchrnul(end + 1, '/');
        char next = *end;
        *end = '\0';
        if (lstat(path, &status) != 0)
            return false;
        if (!S_ISDIR(status.st_mode))
            return true;
        *end = next;
    }
    return true;
}

static void await_readers(const char *name)
{
    /* Closing any descriptor drops the process's POSIX locks on a file, but it has none yet: this is the
     * first time that it opens the file to write. */
    int fd = open(name, O_RDONLY | O_CLOEXEC);
    for (int64_t start = hvd_now(); fd >= 0; nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL)) {
        struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = HVD_HOLD_OFFSET, .l_len = 1};
        if (fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_RDLCK || lock.l_start != HVD_HOLD_OFFSET)
            break;
        if (hvd_now() - start > LONGEST_WAIT) {
            hvd_log(HVD_WARNING, "the program changes %s while another rank still has it open", name);
            break;
        }
    }
    if (fd >= 0)
        close(fd);
}

/* Returns whether the node is a folder that the other ranks see too. */
static bool keep_name(const HvdNode *node)
{
    char path[PATH_MAX + 64];
    struct stat kept, real;
    if (!S_ISDIR(node->mode) || hvd_layer_path(HVD_LAYER_JOURNAL, node->name, path) != 0 ||
        lstat(path, &kept) != 0 || !S_ISDIR(kept.st_mode) || lstat(node->name, &real) != 0)
        return false;
    hvd_journal_name_link(&real, path);
    (void)!symlink(node->name, path); /* fails if it has been moved before */
    return true;
}

/* If the file is `doomed`, nothing can change it any more, and a second name is as good as a copy. */
static int keep(const HvdNode *node, bool doomed)
{
    char path[PATH_MAX];
    struct stat status;
    if (node->exempt || is_kept(node->name))
        return 0;
    int result = node->layers ? hvd_layer_prepare(HVD_LAYER_JOURNAL, node->name, path)
                              : hvd_layer_hide(HVD_LAYER_JOURNAL, node->name);
    if (result == 0 && node->layers &&
        !(doomed && lstat(node->name, &status) == 0 && status.st_nlink == 1 && link(node->name, path) == 0))
        result = hvd_layer_copy(HVD_LAYER_JOURNAL, node->name, path, true);
    /* Another thread may have got ahead. And a process that outlives the job has no journal, and needs none.
     */
    int error = errno;
    if (result == 0 || is_kept(node->name) || !hvd_journal_has("", 0))
        return 0;
    hvd_log(HVD_ERROR,
            "cannot keep the old state of %s in %s: %s; set journal_dir in [files] to a place with room",
            node->name, hvd_view.home[HVD_LAYER_JOURNAL], strerror(error));
    return hvd_refuse(error);
}

int hvd_journal_prepare(const HvdNode *node, unsigned intent)
{
    if (!node->layers)
        return intent & HVD_FILE_CREATE ? keep(node, false) : 0;
    if (!(intent & HVD_FILE_WRITE) || intent & HVD_FILE_EXCLUSIVE || !S_ISREG(node->mode) ||
        is_kept(node->name) || faccessat(AT_FDCWD, node->name, W_OK, AT_EACCESS) != 0)
        return 0;
    if (keep(node, false) != 0)
        return -1;
    await_readers(node->name);
    return 0;
}

/* A doomed file that is still there can be changed after all, so its second name must become a copy. */
int hvd_journal_confirm(const HvdNode *node, int result)
{
    char path[PATH_MAX], draft[PATH_MAX + 32];
    struct stat real, kept;
    int error = errno;
    snprintf(draft, sizeof draft, "%s/survivor-%d", hvd_view.home[HVD_LAYER_JOURNAL], (int)gettid());
    if (S_ISREG(node->mode) && hvd_layer_path(HVD_LAYER_JOURNAL, node->name, path) == 0 &&
        lstat(node->name, &real) == 0 && lstat(path, &kept) == 0 && real.st_ino == kept.st_ino &&
        real.st_dev == kept.st_dev && hvd_layer_copy(HVD_LAYER_JOURNAL, node->name, draft, true) == 0)
        rename(draft, path);
    errno = error;
    return result;
}

int hvd_journal_remove(const HvdNode *node)
{
    int result = keep(node, true);
    if (result == 0)
        keep_name(node);
    return result;
}

static int keep_tree(HvdNode *node, void *context)
{
    if (keep(node, false) != 0)
        return -1;
    return keep_name(node) ? hvd_node_each(node, keep_tree, context) : 0;
}

/* `node` is about to arrive inside the folder `context`, which the other ranks must still see without it. */
static int keep_arrival(HvdNode *node, void *context)
{
    HvdNode target;
    if (hvd_node_child(context, basename(node->name), &target) != 0 || keep(&target, false) != 0)
        return -1;
    return S_ISDIR(node->mode) ? hvd_node_each(node, keep_arrival, &target) : 0;
}

int hvd_journal_rename(HvdNode *from, HvdNode *to, unsigned flags)
{
    /* The other ranks cannot follow an exchange. Callers know this answer from file systems that lack it. */
    if (flags & RENAME_EXCHANGE)
        return hvd_refuse(EINVAL);
    if (from->exempt && hvd_node_probe(from, HVD_IN(HVD_LAYER_REAL)) != 0)
        return -1;
    if (!from->layers)
        return hvd_refuse(ENOENT);
    if ((!from->exempt && keep_tree(from, NULL) != 0) || hvd_journal_remove(to) != 0 ||
        (S_ISDIR(from->mode) && !to->exempt && hvd_node_each(from, keep_arrival, to) != 0))
        return -1;
    return 0;
}
