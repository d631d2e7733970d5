/* Finds a path in the layers, one part at a time, as the kernel would. */
#include "shim/replica/files/internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MOST_LINKS = 40 };

static const char root[] = "/root";

int hvd_layer_path(HvdLayer layer, const char *name, char path[PATH_MAX])
{
    const char *home = layer == HVD_LAYER_REAL ? "" : hvd_view.home[layer];
    if (strlen(home) + sizeof root + strlen(name) > PATH_MAX)
        return hvd_refuse(ENAMETOOLONG);
    stpcpy(stpcpy(stpcpy(path, home), *home ? root : ""), *home || *name ? name : "/");
    return 0;
}

/* What follows the layer's root in `path`, or `path`. */
static const char *without_layer(const char *path)
{
    for (int layer = 0; layer < HVD_LAYER_REAL; layer++) {
        size_t home = strlen(hvd_view.home[layer]), length = home + strlen(root);
        if (home && !strncmp(path, hvd_view.home[layer], home) && !strncmp(path + home, root, strlen(root)) &&
            (!path[length] || path[length] == '/'))
            return path[length] ? path + length : "/";
    }
    return path;
}

void hvd_files_name(char *path)
{
    const char *name = without_layer(path);
    memmove(path, name, strlen(name) + 1);
}

bool hvd_journal_has(const char *name, size_t length)
{
    char path[PATH_MAX];
    struct stat status;
    if (hvd_layer_path(HVD_LAYER_JOURNAL, name, path) != 0)
        return false;
    path[strlen(path) - strlen(name) + length] = '\0';
    return lstat(path, &status) == 0;
}

static bool overtaken(const HvdNode *node)
{
    return node->frontier && hvd_journal_has(node->name, node->frontier);
}

static int probe(HvdNode *node, unsigned layers)
{
    node->layers = node->mode = 0;
    for (int layer = 0; layer < HVD_LAYER_COUNT; layer++) {
        char path[PATH_MAX];
        struct stat status;
        if (!(layers & HVD_IN(layer)))
            continue;
        if (hvd_layer_path(layer, node->name, path) != 0)
            return -1;
        if (lstat(path, &status) != 0) {
            if (errno != ENOENT && errno != ENOTDIR)
                return node->layers ? 0 : -1;
            if (layer == HVD_LAYER_JOURNAL)
                node->frontier = strlen(node->name);
            continue;
        }
        if ((node->layers && !S_ISDIR(status.st_mode)) || hvd_is_whiteout(path, &status))
            break;
        node->layers |= HVD_IN(layer);
        node->mode = status.st_mode;
        if (!S_ISDIR(status.st_mode))
            break;
    }
    return 0;
}

/* Rank 0 keeps a node before it changes it, so the journal corrects what the real layer has just shown. */
static int confirm(HvdNode *node, unsigned layers, int result)
{
    bool from_real =
        layers & HVD_IN(HVD_LAYER_REAL) && (!node->layers || node->layers & HVD_IN(HVD_LAYER_REAL));
    if (!from_real || node->exempt || hvd_view_is_real() || !hvd_journal_has(node->name, strlen(node->name)))
        return result;
    node->parent_layers |= HVD_IN(HVD_LAYER_JOURNAL);
    return probe(node, layers | HVD_IN(HVD_LAYER_JOURNAL));
}

int hvd_node_probe(HvdNode *node, unsigned layers)
{
    return confirm(node, layers, probe(node, layers));
}

static bool is_exempt(const char *name)
{
    size_t length = strlen(name);
    for (const char *at = hvd_view.shared; (at = strstr(at, name)); at++)
        if (at[-1] == ':' && at[length] == ':')
            return true;
    return false;
}

static int append(char *name, const char *part, size_t length)
{
    size_t used = strlen(name);
    if (used + length + 2 > PATH_MAX)
        return hvd_refuse(ENAMETOOLONG);
    name[used] = '/';
    *(char *)mempcpy(name + used + 1, part, length) = '\0';
    return 0;
}

static int descend(HvdNode *node, const char *part, size_t length)
{
    if (append(node->name, part, length) != 0)
        return -1;
    node->parent_layers = node->layers;
    node->exempt |= is_exempt(node->name);
    return probe(node, node->exempt ? HVD_IN(HVD_LAYER_REAL) : node->layers);
}

int hvd_node_child(const HvdNode *parent, const char *entry, HvdNode *child)
{
    *child = *parent;
    return confirm(child, parent->layers, descend(child, entry, strlen(entry)));
}

void hvd_journal_name_link(const struct stat *folder, char link[PATH_MAX + 64])
{
    snprintf(link, PATH_MAX + 64, "%s/name-%llx", hvd_view.home[HVD_LAYER_JOURNAL],
             (unsigned long long)folder->st_ino ^ (unsigned long long)folder->st_dev << 48);
}

int hvd_files_folder_name(int folder, char out[PATH_MAX])
{
    char link[PATH_MAX + 64] = "/proc/self/cwd", first[PATH_MAX];
    struct stat status;
    if (folder != AT_FDCWD)
        snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    ssize_t length = readlink(link, out, PATH_MAX - 1);
    if (length < 0 || *out != '/')
        return hvd_refuse(length < 0 ? EBADF : ENOTDIR);
    out[length] = '\0';
    /* Rank 0 may have moved or removed a folder that this rank is in. It leaves the name behind first. */
    if (!hvd_view_is_real() && without_layer(out) == out &&
        fstatat(folder, "", &status, AT_EMPTY_PATH) == 0) {
        hvd_journal_name_link(&status, link);
        if ((length = readlink(link, first, sizeof first - 1)) > 0)
            *(char *)mempcpy(out, first, (size_t)length) = '\0';
    }
    hvd_files_name(out);
    return 0;
}

static int make_absolute(int folder, const char *path, char out[PATH_MAX])
{
    out[0] = '\0';
    if (*path != '/' && hvd_files_folder_name(folder, out) != 0)
        return -1;
    path += *path == '/';
    return append(out, path, strlen(path));
}

/* Replaces the node's last part by where it leads, and puts `rest` behind. `rest` lies inside `path`. */
static int redirect(HvdNode *node, bool is_link, const char *rest, char path[PATH_MAX])
{
    char link[PATH_MAX], target[PATH_MAX] = ".";
    if (is_link) {
        hvd_layer_path(hvd_node_top(node), node->name, link);
        ssize_t length = readlink(link, target, sizeof target - 1);
        if (overtaken(node))
            return hvd_refuse(EAGAIN);
        if (length < 0)
            return -1;
        target[length] = '\0';
    }
    const char *slash = strrchr(node->name, '/');
    int kept = *target == '/' || !slash ? 0 : (int)(slash - node->name);
    if (snprintf(link, sizeof link, "%.*s%s%s%s", kept, node->name, *target == '/' ? "" : "/", target,
                 rest) >= PATH_MAX)
        return hvd_refuse(ENAMETOOLONG);
    stpcpy(path, link);
    return 0;
}

/* Returns 1 if it has rewritten `path`, which then needs another walk. */
static int walk(char path[PATH_MAX], bool follow, HvdNode *node, int *links)
{
    node->name[0] = '\0';
    node->exempt = false;
    node->layers = node->parent_layers = hvd_view.layers;
    node->mode = S_IFDIR;
    node->frontier = 0;
    for (const char *part = without_layer(path), *rest; *(part += strspn(part, "/")); part = rest) {
        rest = strchrnul(part, '/');
        size_t length = (size_t)(rest - part);
        if (!S_ISDIR(node->mode))
            return hvd_refuse(node->layers ? ENOTDIR : ENOENT);
        if (length == 1 && *part == '.')
            continue;
        if (length == 2 && !strncmp(part, "..", 2))
            return redirect(node, false, rest, path) == 0 ? 1 : -1;
        if (descend(node, part, length) != 0)
            return -1;
        /* The links there are the kernel's to follow. */
        if (!strcmp(node->name, "/proc") || !strcmp(node->name, "/dev") || !strcmp(node->name, "/sys"))
            return *rest ? append(node->name, rest + 1, strlen(rest + 1)) : 0;
        if (S_ISLNK(node->mode) && (follow || *rest)) {
            if (++*links > MOST_LINKS)
                return hvd_refuse(ELOOP);
            return redirect(node, true, rest, path) == 0 ? 1 : -1;
        }
        if (*rest && node->layers && !S_ISDIR(node->mode))
            return hvd_refuse(ENOTDIR);
    }
    return 0;
}

int hvd_node_resolve(int folder, const char *path, bool follow, HvdNode *node)
{
    char rest[PATH_MAX];
    if (!path || !*path)
        return hvd_refuse(path ? ENOENT : EFAULT);
    if (make_absolute(folder, path, rest) != 0)
        return -1;
    for (int links = 0;;) {
        int result = walk(rest, follow, node, &links), error = errno;
        bool unsettled = result < 0 || !node->layers || node->layers & HVD_IN(HVD_LAYER_REAL);
        if (result <= 0 && (node->exempt || !unsettled || !overtaken(node))) {
            errno = error;
            return result;
        }
    }
}
