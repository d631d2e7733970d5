/* Rank 0 keeps the old state of a path before it changes that ahead of the other ranks. */
#include "shim/base/log.h"
#include "shim/base/remove_tree.h"
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <unistd.h>

bool hvd_journal_is_kept(const char *name)
{
    return hvd_layer_covers(HVD_LAYER_JOURNAL, name) || hvd_journal_has(name, strlen(name));
}

static void note(const HvdNode *node)
{
    hvd_filter_add(&hvd_channel->journal, node->name);
    if (S_ISLNK(node->mode))
        hvd_channel->journal.has_links = true;
}

/* Returns whether the node is a folder that the other ranks see too. */
static bool keep_name(const HvdNode *node)
{
    char path[PATH_MAX + 64];
    struct stat kept, real;
    if (!S_ISDIR(node->mode) || hvd_layer_path(HVD_LAYER_JOURNAL, node->name, path) != 0 ||
        lstat(path, &kept) != 0 || !S_ISDIR(kept.st_mode) || lstat(node->name, &real) != 0)
        return false;
    hvd_rank_files->has_moved_folders = true;
    hvd_journal_name_link(&real, path);
    (void)!symlink(node->name, path); /* fails if it has been moved before */
    return true;
}

/* Saves a node's old state. A `doomed` file is about to be removed, so nothing can change it any more, and a
 * hard link serves as its copy. */
static int keep(const HvdNode *node, bool doomed)
{
    char path[PATH_MAX];
    struct stat status;
    if (node->exempt)
        return 0;
    note(node);
    if (hvd_journal_is_kept(node->name))
        return 0;
    int result = node->layers ? hvd_layer_prepare(HVD_LAYER_JOURNAL, node->name, path)
                              : hvd_layer_hide(HVD_LAYER_JOURNAL, node->name);
    if (result == 0 && node->layers &&
        !(doomed && lstat(node->name, &status) == 0 && status.st_nlink == 1 && link(node->name, path) == 0))
        result = hvd_layer_copy(HVD_LAYER_JOURNAL, node->name, path, true);
    /* Another thread may have got ahead. And a process that outlives the job has no journal, and needs none.
     */
    int error = errno;
    if (result == 0 || hvd_journal_is_kept(node->name) || !hvd_journal_has("", 0))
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
        hvd_journal_is_kept(node->name) || faccessat(AT_FDCWD, node->name, W_OK, AT_EACCESS) != 0)
        return 0;
    if (keep(node, false) != 0)
        return -1;
    hvd_readers_await(node->name);
    return 0;
}

/* If the removal has failed, the file can be changed after all, so the journal's hard link must become a true
 * copy. */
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
    note(node);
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
    if ((!from->exempt && keep_tree(from, NULL) != 0) || hvd_journal_remove(to) != 0)
        return -1;
    return S_ISDIR(from->mode) && !to->exempt ? hvd_node_each(from, keep_arrival, to) : 0;
}

int hvd_journal_split(const char *name)
{
    char path[PATH_MAX], draft[PATH_MAX + 32];
    HvdListing real = {0};
    snprintf(draft, sizeof draft, "%s/split-%d", hvd_view.home[HVD_LAYER_JOURNAL], (int)gettid());
    if (hvd_layer_path(HVD_LAYER_JOURNAL, name, path) != 0 || mkdir(draft, 0755) != 0)
        return -1;
    int folder = open(draft, O_PATH | O_CLOEXEC), result = hvd_listing_read(HVD_LAYER_REAL, name, &real);
    for (size_t i = 0; result == 0 && i < real.count; i++) {
        hvd_filter_add(&hvd_channel->journal, real.entries[i]->d_name);
        if (!hvd_is_dots(real.entries[i]->d_name))
            result = symlinkat(HVD_WHITEOUT, folder, real.entries[i]->d_name);
    }
    if (result == 0 && hvd_rename(AT_FDCWD, draft, AT_FDCWD, path, RENAME_EXCHANGE) != 0)
        result = unlink(path) == 0 ? rename(draft, path) : -1;
    hvd_listing_free(&real);
    close(folder);
    hvd_tree_erase(draft);
    return result;
}

static int forget_names(HvdNode *node, void *context)
{
    char link[PATH_MAX + 64];
    struct stat status;
    if (!S_ISDIR(node->mode) || lstat(node->name, &status) != 0)
        return 0;
    hvd_journal_name_link(&status, link);
    unlink(link);
    return hvd_node_each(node, forget_names, context);
}

void hvd_journal_expose(const char *name)
{
    char above[PATH_MAX], path[PATH_MAX];
    HvdNode node;
    if (!hvd_rank_files->changes || !*name)
        return;
    for (size_t length; (length = hvd_layer_covers(HVD_LAYER_JOURNAL, name)) && name[length];) {
        *(char *)mempcpy(above, name, length) = '\0';
        if (hvd_journal_split(above) != 0)
            return;
    }
    if (hvd_layer_path(HVD_LAYER_JOURNAL, name, path) == 0)
        hvd_tree_erase(path);
    if (hvd_rank_files->has_moved_folders && hvd_node_resolve(AT_FDCWD, name, false, &node) == 0)
        forget_names(&node, NULL);
}
