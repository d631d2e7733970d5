/* Asking about a path. An ordered call gets rank 0's answer, whatever has happened to the file since. */
#include "shim/distribute/files/internal.h"

#include <stdlib.h>
#include <unistd.h>

HvdAnswer hvd_answer(int result, const struct stat *status)
{
    if (result < 0 || !status)
        return (HvdAnswer){.error = result < 0 ? (uint16_t)errno : 0};
    return (HvdAnswer){.mode = (uint16_t)status->st_mode,
                       .device = (uint32_t)status->st_dev,
                       .inode = status->st_ino,
                       .size = status->st_size,
                       .mtime = hvd_nanoseconds(status->st_mtim),
                       .ctime = hvd_nanoseconds(status->st_ctim)};
}

bool hvd_is_own(int folder, const char *path, bool follow, HvdNode *node)
{
    bool is_found = hvd_node_resolve(folder, path, follow, node) == 0;
    if (node->exempt || !hvd_is_common(node->name))
        return true;
    bool is_private = is_found && node->layers & HVD_IN(HVD_LAYER_OWN);
    if (hvd_rank_files->plan.has_own_data || hvd_rank_files->keeps_own)
        return is_private || hvd_layer_covers(HVD_LAYER_OWN, node->name);
    if (!is_private || !S_ISREG(node->mode))
        return is_private && !S_ISDIR(node->mode) && !S_ISLNK(node->mode);
    /* While the program writes a file, only the copy has got as far as this rank. */
    hvd_copies_drop();
    char copy[PATH_MAX];
    return hvd_copies_find(node->name) ||
           (hvd_layer_path(HVD_LAYER_OWN, node->name, copy) == 0 && hvd_names_own_process(copy));
}

static int find_in_layers(int folder, const char *path, unsigned intent, HvdResolvedPath *place,
                          struct stat *status)
{
    int result = 0;
    do {
        result = hvd_files_locate(folder, path, intent, place);
        if (result == 0)
            result = fstatat(AT_FDCWD, place->path, status, place->type || intent ? AT_SYMLINK_NOFOLLOW : 0);
    } while (hvd_files_stale(place));
    return result;
}

/* The real file, even if a layer covers it. */
static int find_real(int folder, const char *path, unsigned intent, HvdResolvedPath *place,
                     struct stat *status)
{
    char name[PATH_MAX];
    place->borrowed = place->in_layer = false;
    place->type = 0;
    if (hvd_path_absolute(folder, path, place->path) != 0 ||
        fstatat(AT_FDCWD, place->path, status, intent ? AT_SYMLINK_NOFOLLOW : 0) != 0)
        return -1;
    if (S_ISDIR(status->st_mode) && realpath(place->path, name)) {
        stpcpy(place->path, name);
        place->type = S_IFDIR;
    }
    return 0;
}

static int adopt(int folder, const char *path, unsigned intent, const HvdAnswer *theirs,
                 HvdResolvedPath *place, struct stat *status)
{
    if (theirs->error)
        return hvd_refuse(theirs->error);
    /* Any folder of that name will do, and rank 0 may have moved the real one on. */
    bool is_in_view = S_ISDIR(theirs->mode) && find_in_layers(folder, path, intent, place, status) == 0 &&
                      S_ISDIR(status->st_mode);
    int result = is_in_view ? 0 : find_real(folder, path, intent, place, status);
    if (result != 0 && !hvd_rank_files->plan.is_local) {
        hvd_revalidate(place->path);
        result = find_real(folder, path, intent, place, status);
    }
    /* The real file is gone by now. If rank 0 removed it, the journal has it. */
    if ((result != 0 || (status->st_mode & S_IFMT) != (theirs->mode & S_IFMT)) &&
        find_in_layers(folder, path, intent, place, status) != 0) {
        find_real(folder, path, intent, place, status);
        *status =
            (struct stat){.st_ino = theirs->inode, .st_nlink = 1, .st_uid = geteuid(), .st_gid = getegid()};
    }
    if (S_ISREG(theirs->mode) && hvd_rank_files->plan.is_local) {
        status->st_ino = theirs->inode;
        status->st_dev = theirs->device;
    }
    status->st_mode = theirs->mode;
    status->st_size = theirs->size;
    status->st_mtim = hvd_timespec(theirs->mtime);
    status->st_ctim = hvd_timespec(theirs->ctime);
    return 0;
}

int hvd_files_find(int folder, const char *path, unsigned intent, HvdResolvedPath *place, struct stat *status)
{
    HvdRecord record;
    HvdNode node;
    place->borrowed = place->in_layer = false;
    place->type = 0;
    if (!path)
        return hvd_refuse(EFAULT);
    bool is_virtual = hvd_files_is_virtual(path), is_ordered = hvd_replay_is_ordered() && !is_virtual;
    uint64_t key = is_ordered ? hvd_key(intent ? HVD_OPERATION_LSTAT : HVD_OPERATION_STAT, folder, path) : 0;
    if (hvd_view_is_real() || is_virtual) {
        int result = fstatat(folder, path, status, intent ? AT_SYMLINK_NOFOLLOW : 0);
        if (is_ordered)
            hvd_replay_record(HVD_RECORD_QUERY, key, hvd_answer(result, status));
        return result != 0 ? -1 : hvd_path_as_given(folder, path, place->path);
    }
    bool is_matched = is_ordered && hvd_replay_match(key, false, path, &record);
    if (is_matched)
        hvd_replay_vote(&record, HVD_VOTE_SAME);
    uint64_t leaf = hvd_shortcut_for(folder, path);
    if (hvd_is_in_no_layer(leaf, 0)) {
        int result = fstatat(folder, path, status, AT_SYMLINK_NOFOLLOW);
        HvdAnswer ours = hvd_answer(result, status);
        if ((S_ISREG(ours.mode) || ours.error == ENOENT) && hvd_is_in_no_layer(leaf, ours.inode) &&
            (!is_matched || hvd_is_unchanged(&record.answer, &ours)))
            return result != 0 ? -1 : hvd_path_as_given(folder, path, place->path);
    }
    return is_matched && !hvd_is_own(folder, path, !intent, &node)
               ? adopt(folder, path, intent, &record.answer, place, status)
               : find_in_layers(folder, path, intent, place, status);
}
