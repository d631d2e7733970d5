#include "shim/observe/output_files.h"
#include "shim/base/log.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool warn(const char *what, const char *path)
{
    hvd_log(HVD_WARNING, "cannot write the %s to %s: %s", what, path, strerror(errno));
    return false;
}

static bool make_folders(const char *path)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    char *last = strrchr(folder, '/');
    if (!last || access(path, W_OK) == 0)
        return true;
    last[1] = '\0';
    for (char *slash = strchr(folder + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (access(folder, F_OK) != 0 && mkdir(folder, 0777) != 0 && errno != EEXIST)
            return false;
        *slash = '/';
    }
    return access(folder, W_OK) == 0;
}

bool hvd_output_prepare(const char *what, HvdIdentity job, const char *pattern, char path[PATH_MAX])
{
    bool fits = *pattern && hvd_identity_expand_path(job, pattern, path, PATH_MAX);
    if (*pattern && !fits)
        hvd_log(HVD_WARNING, "there will be no %s: its path is longer than %d bytes", what, PATH_MAX - 1);
    if (!fits || !(job.rank || make_folders(path) || warn(what, path)))
        path[0] = '\0';
    return path[0];
}

bool hvd_output_is_plain(const char *path)
{
    struct stat status;
    return lstat(path, &status) != 0 || S_ISREG(status.st_mode);
}

bool hvd_output_write(const char *what, const char *path, void (*put)(FILE *, const void *),
                      const void *context)
{
    char temporary[PATH_MAX + 32];
    snprintf(temporary, sizeof temporary, "%s.%d.tmp", path, (int)getpid());
    FILE *out = hvd_output_is_plain(path) ? fopen(temporary, "wxe") : NULL;
    bool is_temporary = out;
    if (!out && !(out = fopen(path, "we")))
        return warn(what, path);
    put(out, context);
    bool written = !ferror(out);
    if (fclose(out) == 0 && written && (!is_temporary || rename(temporary, path) == 0))
        return true;
    warn(what, path);
    if (is_temporary)
        unlink(temporary);
    return false;
}
