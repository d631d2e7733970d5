/* Digests of a path as the program wrote it: the key of a call, and what the filters know it by. */
#include "shim/base/digest.h"
#include "shim/distribute/files/internal.h"

#include <unistd.h>

static struct {
    _Atomic uint64_t digest; /* 0 until it is needed */
    bool is_real;
} working_folder;

void hvd_files_note_chdir(void)
{
    working_folder.digest = 0;
}

static uint64_t folder_digest(int folder)
{
    char name[PATH_MAX], real[PATH_MAX];
    uint64_t digest = folder == AT_FDCWD ? working_folder.digest : 0;
    if (digest)
        return digest;
    int error = errno;
    if (hvd_files_folder_name(folder, name) != 0)
        name[0] = '\0';
    digest = hvd_digest_text(0, name) | 1;
    if (folder == AT_FDCWD) {
        working_folder.is_real = getcwd(real, sizeof real) && !strcmp(real, name);
        working_folder.digest = digest;
    }
    errno = error;
    return digest;
}

uint64_t hvd_key(uint64_t operation, int folder, const char *path)
{
    return hvd_variant(operation,
                       hvd_digest_text(hvd_mix(operation, *path == '/' ? 0 : folder_digest(folder)), path));
}

uint64_t hvd_shortcut_for(int folder, const char *path)
{
    const char *leaf = basename(path);
    if (!hvd_rank_files->plan.is_local || !*leaf || hvd_is_dots(leaf) ||
        (*path != '/' && (folder != AT_FDCWD || (folder_digest(folder) && !working_folder.is_real))))
        return 0;
    /* A path may lead into a folder of a layer, and out again. */
    const char *up = strstr(path, "/../");
    return up && (size_t)(up - path) > strspn(path, "./") ? 0 : hvd_leaf_digest(leaf);
}

bool hvd_is_in_no_layer(uint64_t leaf, ino_t inode)
{
    return leaf && !hvd_filter_may_have(&hvd_channel->journal, leaf) &&
           !hvd_filter_may_have(&hvd_rank_files->own, leaf) && !hvd_copies_may_have(leaf, inode);
}
