/* Which files the hosts of a job have in common. */
#include "shim/distribute/files/internal.h"

#include <sys/statfs.h>

bool hvd_is_on_network(const char *path)
{
    /* NFS, Lustre, GPFS, BeeGFS, Ceph, CIFS, SMB2, Panasas, Weka and FUSE */
    static const uint32_t kinds[] = {0x6969,     0x0bd00bd0, 0x47504653, 0x19830326, 0x00c36400,
                                     0xff534d42, 0xfe534d42, 0xaad7aaea, 0x18031977, 0x65735546};
    struct statfs system;
    if (statfs(path, &system) != 0)
        return false;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if ((uint32_t)system.f_type == kinds[i])
            return true;
    return false;
}

bool hvd_is_common(const char *name)
{
    char path[PATH_MAX];
    struct stat status = {0}, journal;
    if (hvd_rank_files->plan.is_local)
        return true;
    /* Cuts the name down to what exists of it. */
    stpcpy(path, name);
    for (char *slash; stat(path, &status) != 0 && (slash = strrchr(path, '/')) && slash[slash == path];)
        slash[slash == path] = '\0';
    return (stat(hvd_view.home[HVD_LAYER_JOURNAL], &journal) == 0 && journal.st_dev == status.st_dev) ||
           hvd_is_on_network(path);
}

void hvd_revalidate(const char *name)
{
    char path[PATH_MAX];
    struct statx status;
    if (hvd_rank_files->plan.is_local || *name != '/')
        return;
    /* A folder that has changed loses its cached entries, the missing ones too. */
    stpcpy(path, name);
    strrchr(path, '/')[1] = '\0';
    statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC, STATX_MTIME, &status);
    statx(AT_FDCWD, name, AT_STATX_FORCE_SYNC, STATX_MTIME, &status);
}
