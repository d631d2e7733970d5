/* Finds a path in the layers, one part at a time, as the kernel would. */
#include "shim/distribute/files/internal.h"

#include <stdio.h>
#include <sys/param.h>
#include <unistd.h>

enum { MOST_LINKS = 40 };

static const char root[] = "/root", deleted[] = " (deleted)";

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
    size_t length = strlen(name), stem = length - MIN(length, strlen(deleted));
    /* An open file leaves its layer when the real one can take its place. */
    if (name != path && !strcmp(name + stem, deleted))
        length = stem;
    memmove(path, name, length);
    path[length] = '\0';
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

/* Rank 0 saves a node in the journal before it changes it. So if the journal has the node now, what the real
 * layer has just shown may be too new. */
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

/* Communication libraries meet their peers under these names. */
static bool is_for_peers(const char *entry)
{
    static const char *const prefixes[] = {"nccl-", "cuda.", "ucx_",      "vader_segment", "sm_segment",
                                           "psm2_", "psm3_", "open_mpi.", "sem."};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (!strncmp(entry, prefixes[i], strlen(prefixes[i])))
            return true;
    return false;
}

static bool is_exempt(const char *name)
{
    size_t length = strlen(name);
    if (!strncmp(name, "/dev/", 5) && strcmp(name, "/dev/shm") != 0 &&
        (strncmp(name, "/dev/shm/", 9) != 0 || is_for_peers(name + 9)))
        return true;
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
    snprintf(link, PATH_MAX + 64, "%s/" HVD_NAME_PREFIX "%llx", hvd_view.home[HVD_LAYER_JOURNAL],
             (unsigned long long)folder->st_ino ^ (unsigned long long)folder->st_dev << 48);
}

int hvd_files_folder_name(int folder, char out[PATH_MAX])
{
    char link[PATH_MAX + 64], first[PATH_MAX];
    struct stat status;
    HvdLink own = folder == AT_FDCWD ? (HvdLink){"/proc/self/cwd"} : hvd_descriptor_link(folder);
    if (!hvd_read_link(own.path, out))
        return hvd_refuse(EBADF);
    if (*out != '/')
        return hvd_refuse(ENOTDIR);
    /* Rank 0 may have moved or removed a folder that this rank is in. It leaves the name behind first. */
    if (!hvd_view_is_real() && without_layer(out) == out &&
        fstatat(folder, "", &status, AT_EMPTY_PATH) == 0) {
        hvd_journal_name_link(&status, link);
        if (hvd_read_link(link, first))
            stpcpy(out, first);
    }
    hvd_files_name(out);
    return 0;
}

int hvd_path_absolute(int folder, const char *path, char out[PATH_MAX])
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
        bool is_read = hvd_read_link(link, target);
        if (overtaken(node))
            return hvd_refuse(EAGAIN);
        if (!is_read)
            return -1;
    }
    const char *slash = strrchr(node->name, '/');
    int kept = *target == '/' || !slash ? 0 : (int)(slash - node->name);
    if (snprintf(link, sizeof link, "%.*s%s%s%s", kept, node->name, *target == '/' ? "" : "/", target,
                 rest) >= PATH_MAX)
        return hvd_refuse(ENAMETOOLONG);
    stpcpy(path, link);
    return 0;
}

/* A process's links in /proc lead to its folders and open files. A rank could change a real file through
 * those, unless it has opened that file for writing, and so has a copy. Puts the target in the link's place.
 */
static bool follow_process_link(const char *name, bool follow, char path[PATH_MAX])
{
    char link[PATH_MAX], target[PATH_MAX];
    struct stat own, found, named;
    for (const char *end = name; hvd_files_may_lead_out(name) && *end;) {
        end = strchrnul(end + 1, '/');
        *(char *)mempcpy(link, name, (size_t)(end - name)) = '\0';
        hvd_read_link(link, target);
        if (*target != '/' || !strncmp(target, "/proc/", 6))
            continue;
        return (follow || *end) && lstat(link, &own) == 0 && stat(link, &found) == 0 &&
               (S_ISDIR(found.st_mode) || (S_ISREG(found.st_mode) && !(own.st_mode & S_IWUSR))) &&
               stat(target, &named) == 0 && named.st_ino == found.st_ino && named.st_dev == found.st_dev &&
               snprintf(path, PATH_MAX, "%s%s", target, end) < PATH_MAX;
    }
    return false;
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
        if (!strcmp(node->name, "/proc") || !strcmp(node->name, "/sys") || hvd_files_is_virtual(node->name)) {
            if (*rest && append(node->name, rest + 1, strlen(rest + 1)) != 0)
                return -1;
            return ++*links <= MOST_LINKS && follow_process_link(node->name, follow, path);
        }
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
    node->name[0] = '\0';
    node->exempt = false;
    node->layers = node->mode = 0;
    if (!path || !*path)
        return hvd_refuse(path ? ENOENT : EFAULT);
    if (hvd_path_absolute(folder, path, rest) != 0)
        return -1;
    for (int links = 0;;) {
        uint64_t sweeps = hvd_rank_files->sweeps;
        int result = walk(rest, follow, node, &links), error = errno;
        bool unsettled = result < 0 || !node->layers || node->layers & HVD_IN(HVD_LAYER_REAL);
        if (result <= 0 && sweeps == hvd_rank_files->sweeps &&
            (node->exempt || !unsettled || !overtaken(node))) {
            errno = error;
            return result;
        }
    }
}
