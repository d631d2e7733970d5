/* The view's entry points, which choose between rank 0's side and the others'. */
#include "shim/base/digest.h"
#include "shim/replica/files/internal.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

HvdView hvd_view;

static _Thread_local bool inside __attribute__((tls_model("initial-exec")));

void hvd_files_start(const char *journal, const char *scratch, const char *shared)
{
    snprintf(hvd_view.home[HVD_LAYER_JOURNAL], PATH_MAX, "%s", journal);
    snprintf(hvd_view.home[HVD_LAYER_OWN], PATH_MAX, "%s", scratch ? scratch : "");
    snprintf(hvd_view.shared, sizeof hvd_view.shared, ":/dev:/proc:/sys:%s:%s:%s:", journal,
             scratch ? scratch : "", shared);
    hvd_view.layers = scratch ? HVD_IN(HVD_LAYER_COUNT) - 1 : HVD_IN(HVD_LAYER_REAL);
    if (scratch)
        hvd_trap_handle();
}

bool hvd_files_enter(void)
{
    if (!hvd_view.layers || inside)
        return false;
    inside = true;
    return true;
}

bool hvd_files_enter_reading(void)
{
    return !hvd_view_is_real() && hvd_files_enter();
}

void hvd_files_leave(void)
{
    inside = false;
}

static int as_given(int folder, const char *path, char out[PATH_MAX])
{
    if (!path)
        return hvd_refuse(EFAULT);
    int length = folder == AT_FDCWD || *path == '/' || !*path
                     ? snprintf(out, PATH_MAX, "%s", path)
                     : snprintf(out, PATH_MAX, "/proc/self/fd/%d/%s", folder, path);
    return length < PATH_MAX ? 0 : hvd_refuse(ENAMETOOLONG);
}

/* A real folder that rank 0 has put in the place of an old one, and that would answer to another name. */
static bool is_impostor(const HvdNode *node)
{
    char link[PATH_MAX + 64];
    struct stat status;
    if (!S_ISDIR(node->mode) || !(node->layers & HVD_IN(HVD_LAYER_JOURNAL)) ||
        lstat(node->name, &status) != 0)
        return false;
    hvd_journal_name_link(&status, link);
    return lstat(link, &status) == 0;
}

int hvd_files_locate(int folder, const char *path, unsigned intent, HvdPlace *place)
{
    HvdNode node;
    place->borrowed = false;
    place->type = 0;
    bool follow = !(intent & (HVD_FILE_NOFOLLOW | HVD_FILE_EXCLUSIVE));
    if (hvd_view_is_real()) {
        /* Rank 0 makes the program's own call, and gets the kernel's own answer. */
        if (intent & (HVD_FILE_WRITE | HVD_FILE_CREATE) &&
            hvd_node_resolve(folder, path, follow, &node) == 0 && !node.exempt &&
            hvd_journal_prepare(&node, intent) != 0)
            return -1;
        return as_given(folder, path, place->path);
    }
    if (hvd_node_resolve(folder, path, follow, &node) != 0)
        return -1;
    if (node.exempt)
        return hvd_layer_path(HVD_LAYER_REAL, node.name, place->path);
    if (!node.layers && intent & HVD_FILE_CREATE && path[strlen(path) - 1] == '/')
        return hvd_refuse(EISDIR);

    if (node.layers ? intent & HVD_FILE_EXCLUSIVE : !(intent & HVD_FILE_CREATE))
        return hvd_refuse(node.layers ? EEXIST : ENOENT);
    place->type = node.mode & S_IFMT;
    if (!node.layers || intent & HVD_FILE_ATTRIBUTES || (intent & HVD_FILE_WRITE && S_ISREG(node.mode)))
        return hvd_scratch_prepare(&node, intent, place->path);
    /* A folder in several layers goes by the real one, where calls that we do not see still work. */
    place->borrowed = node.layers & HVD_IN(HVD_LAYER_REAL) && !is_impostor(&node);
    place->frontier = node.frontier;
    return hvd_layer_path(place->borrowed ? HVD_LAYER_REAL : hvd_node_top(&node), node.name, place->path);
}

bool hvd_files_stale(const HvdPlace *place)
{
    struct stat status;
    int error = errno;
    bool stale = false;
    if (place->borrowed && S_ISDIR(place->type))
        stale = lstat(place->path, &status) == 0 ? !S_ISDIR(status.st_mode) : errno == ENOENT;
    else if (place->borrowed)
        stale = place->frontier && hvd_journal_has(place->path, place->frontier);
    errno = error;
    return stale;
}

void hvd_files_hold(const HvdPlace *place, int fd)
{
    struct flock lock = {.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = HVD_HOLD_OFFSET, .l_len = 1};
    if (fd >= 0 && place->borrowed && S_ISREG(place->type))
        fcntl(fd, F_OFD_SETLK, &lock);
}

bool hvd_files_is_borrowed(int fd)
{
    char link[32], path[PATH_MAX] = "", name[PATH_MAX];
    HvdNode node;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || *path != '/')
        return false;
    stpcpy(name, path);
    hvd_files_name(name);
    return !strcmp(name, path) && (hvd_node_resolve(AT_FDCWD, path, false, &node) != 0 || !node.exempt);
}

int hvd_files_mkdir(int folder, const char *path, mode_t mode)
{
    HvdNode node;
    if (hvd_node_resolve(folder, path, false, &node) != 0)
        return errno == ENOTDIR && node.layers && path[strlen(path) - 1] == '/' ? hvd_refuse(EEXIST) : -1;
    if (!node.exempt && !hvd_view_is_real())
        return hvd_scratch_mkdir(&node, mode);
    return hvd_journal_prepare(&node, HVD_FILE_CREATE) != 0 ? -1 : mkdirat(folder, path, mode);
}

int hvd_files_remove(int folder, const char *path, bool is_folder)
{
    HvdNode node;
    if (hvd_node_resolve(folder, path, false, &node) != 0)
        return -1;
    if (!node.exempt && !hvd_view_is_real())
        return hvd_scratch_remove(&node, is_folder);
    if (node.exempt)
        return unlinkat(AT_FDCWD, node.name, is_folder ? AT_REMOVEDIR : 0);
    return hvd_journal_remove(&node) != 0
               ? -1
               : hvd_journal_confirm(&node, unlinkat(folder, path, is_folder ? AT_REMOVEDIR : 0));
}

int hvd_files_rename(int from_folder, const char *from, int to_folder, const char *to, unsigned flags)
{
    HvdNode source, target;
    if (hvd_node_resolve(from_folder, from, false, &source) != 0 ||
        hvd_node_resolve(to_folder, to, false, &target) != 0)
        return -1;
    if (source.exempt && target.exempt)
        return hvd_rename(AT_FDCWD, source.name, AT_FDCWD, target.name, flags);
    if (!hvd_view_is_real())
        return hvd_scratch_rename(&source, &target, flags);
    int result = hvd_journal_rename(&source, &target, flags);
    return hvd_journal_confirm(&target,
                               result == 0 ? hvd_rename(from_folder, from, to_folder, to, flags) : -1);
}

int hvd_files_locate_socket(const char *path, HvdPlace *place)
{
    char link[PATH_MAX];
    if (hvd_files_locate(AT_FDCWD, path, HVD_FILE_CREATE | HVD_FILE_EXCLUSIVE, place) != 0)
        return errno == EEXIST ? hvd_refuse(EADDRINUSE) : -1;
    stpcpy(link, place->path);
    hvd_files_name(place->path);
    if (!strcmp(link, place->path)) {
        snprintf(place->path, PATH_MAX, "%s", path);
        return 0;
    }
    if (snprintf(place->path, PATH_MAX, "%s/%08" PRIx32, hvd_view.home[HVD_LAYER_OWN],
                 (uint32_t)hvd_digest_text(0, link)) >= PATH_MAX)
        return hvd_refuse(ENAMETOOLONG);
    unlink(place->path);
    return symlink(place->path, link);
}

ino_t hvd_files_folder_id(const HvdPlace *place, int fd)
{
    HvdNode node;
    if (place) {
        stpcpy(node.name, place->path);
        hvd_files_name(node.name);
    } else if (hvd_node_resolve(fd, ".", true, &node) != 0) {
        return 0;
    }
    bool exempt = place ? !place->type : node.exempt;
    return exempt ? 0 : hvd_digest_text(0, *node.name ? node.name : "/") >> 1 | 1;
}
