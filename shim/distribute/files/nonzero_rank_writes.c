/* The changes of a rank other than 0, made in its own layer. They fail where the real ones would. */
#include "shim/base/log.h"
#include "shim/base/remove_tree.h"
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <unistd.h>

static const unsigned below = ~HVD_IN(HVD_LAYER_OWN);

/* Rank 0 may have removed it since. */
static int may_write(const char *path)
{
    return faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0 || errno == ENOENT ? 0 : -1;
}

static int may_change_parent(const HvdNode *node)
{
    char parent[PATH_MAX];
    if (!(node->parent_layers & HVD_IN(HVD_LAYER_REAL)) || !*node->name)
        return 0;
    stpcpy(parent, node->name);
    strrchr(parent, '/')[1] = '\0';
    return may_write(parent);
}

void hvd_scratch_complain(const char *name)
{
    hvd_log(HVD_ERROR, "cannot copy %s to %s: %s; set scratch_dir in [files] to a place with room", name,
            hvd_view.home[HVD_LAYER_OWN], strerror(errno));
}

static int copy_up(const HvdNode *node, bool with_content, char path[PATH_MAX])
{
    char source[PATH_MAX];
    if (hvd_layer_prepare(HVD_LAYER_OWN, node->name, path) != 0)
        return -1;
    if (S_ISLNK(node->mode))
        hvd_rank_files->own.has_links = true;
    HvdLayer top = hvd_node_top(node);
    if (top == HVD_LAYER_OWN)
        return 0;
    hvd_layer_path(top, node->name, source);
    struct stat old;
    bool was_file = lstat(source, &old) == 0 && S_ISREG(old.st_mode);
    int result = hvd_layer_copy(HVD_LAYER_OWN, source, path, with_content);
    /* If rank 0 began to change it meanwhile, the journal has the one to copy. */
    if (top == HVD_LAYER_REAL && hvd_journal_has(node->name, strlen(node->name))) {
        if (unlink(path) != 0 && !S_ISDIR(node->mode))
            rmdir(path);
        hvd_layer_path(HVD_LAYER_JOURNAL, node->name, source);
        result = hvd_layer_copy(HVD_LAYER_OWN, source, path, with_content);
    }
    if (result != 0)
        hvd_scratch_complain(node->name);
    else if (was_file)
        hvd_readers_move(&old, path);
    return result;
}

static int make_room(const HvdNode *node, char path[PATH_MAX])
{
    struct stat status;
    if (may_change_parent(node) != 0 || hvd_layer_prepare(HVD_LAYER_OWN, node->name, path) != 0)
        return -1;
    if (lstat(path, &status) == 0 && hvd_is_whiteout(path, &status))
        unlink(path);
    return 0;
}

int hvd_scratch_prepare(const HvdNode *node, unsigned intent, char path[PATH_MAX])
{
    if (!node->layers)
        return make_room(node, path);
    if (intent & HVD_FILE_WRITE && hvd_node_top(node) == HVD_LAYER_REAL && may_write(node->name) != 0)
        return -1;
    return copy_up(node, !(intent & HVD_FILE_TRUNCATE), path);
}

static int cover(HvdNode *node, void *context);

/* Keeps what the lower layers have under this name from showing through the folder that has replaced it. */
static int cover_folder(HvdNode *node)
{
    if (hvd_node_probe(node, node->parent_layers & below) != 0)
        return -1;
    return S_ISDIR(node->mode) ? hvd_node_each(node, cover, NULL) : 0;
}

static int cover(HvdNode *node, void *context)
{
    (void)context;
    if (hvd_node_probe(node, HVD_IN(HVD_LAYER_OWN)) != 0)
        return -1;
    return S_ISDIR(node->mode) ? cover_folder(node) : hvd_layer_hide(HVD_LAYER_OWN, node->name);
}

int hvd_scratch_mkdir(HvdNode *node, mode_t mode)
{
    char path[PATH_MAX];
    if (node->layers)
        return hvd_refuse(EEXIST);
    return make_room(node, path) != 0 || mkdir(path, mode) != 0 ? -1 : cover_folder(node);
}

static int refuse_entry(HvdNode *child, void *context)
{
    (void)child, (void)context;
    return hvd_refuse(ENOTEMPTY);
}

static int hide_lower(HvdNode *node)
{
    if (hvd_node_probe(node, node->parent_layers & below) != 0)
        return -1;
    return node->layers ? hvd_layer_hide(HVD_LAYER_OWN, node->name) : 0;
}

static int check_removal(const HvdNode *node, bool is_folder)
{
    if (S_ISDIR(node->mode) != is_folder)
        return hvd_refuse(is_folder ? ENOTDIR : EISDIR);
    if (may_change_parent(node) != 0)
        return -1;
    return is_folder ? hvd_node_each(node, refuse_entry, NULL) : 0;
}

int hvd_scratch_remove(HvdNode *node, bool is_folder)
{
    if (!node->layers)
        return hvd_refuse(ENOENT);
    if (check_removal(node, is_folder) != 0)
        return -1;
    if (S_ISLNK(node->mode))
        hvd_rank_files->own.has_links = true;
    if (node->layers & HVD_IN(HVD_LAYER_OWN))
        hvd_copies_erase(node->name);
    return hide_lower(node);
}

static int copy_tree_up(HvdNode *node, void *context)
{
    char path[PATH_MAX];
    if (!node->layers || node->exempt)
        return 0;
    if (copy_up(node, true, path) != 0)
        return -1;
    return S_ISDIR(node->mode) ? hvd_node_each(node, copy_tree_up, context) : 0;
}

int hvd_scratch_rename(HvdNode *from, HvdNode *to, unsigned flags)
{
    char source[PATH_MAX], target[PATH_MAX];
    size_t length = strlen(from->name);
    bool is_folder = S_ISDIR(from->mode);
    if (!from->layers && !from->exempt)
        return hvd_refuse(ENOENT);
    if (from->exempt || to->exempt)
        return hvd_refuse(EXDEV);
    if (flags & ~(unsigned)RENAME_NOREPLACE ||
        (!strncmp(from->name, to->name, length) && to->name[length] == '/'))
        return hvd_refuse(EINVAL);
    if (to->layers && flags)
        return hvd_refuse(EEXIST);
    if (!strcmp(from->name, to->name))
        return 0;
    if ((to->layers && check_removal(to, is_folder) != 0) || may_change_parent(from) != 0 ||
        copy_tree_up(from, NULL) != 0 || make_room(to, target) != 0)
        return -1;
    if (S_ISLNK(to->mode))
        hvd_rank_files->own.has_links = true;
    if (is_folder)
        hvd_tree_erase(target); /* it holds only whiteouts */
    hvd_layer_path(HVD_LAYER_OWN, from->name, source);
    if (hvd_rename(AT_FDCWD, source, AT_FDCWD, target, 0) != 0 || hide_lower(from) != 0)
        return -1;
    return is_folder ? cover_folder(to) : 0;
}
