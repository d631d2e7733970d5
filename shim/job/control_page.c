#include "shim/base/slate.h"
#include "shim/base/launcher.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NAME "hvdshim-slate"

static HvdSlate *slate;
static pid_t steward;

static HvdSlate *map(int fd)
{
    HvdSlate *page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return page == MAP_FAILED ? NULL : page;
}

HvdSlate *hvd_slate_create(void)
{
    int fd = memfd_create(NAME, MFD_CLOEXEC);
    HvdSlate *page = fd >= 0 && ftruncate(fd, sizeof *page) == 0 ? map(fd) : NULL;
    if (page)
        hvd_variable_set(HVD_SLATE_VARIABLE, "/proc/%d/fd/%d", (int)getpid(), fd);
    else
        hvd_log(HVD_FATAL, "cannot share memory with the rank: %s", strerror(errno));
    return page;
}

HvdSlate *hvd_slate(void)
{
    static bool has_looked;
    const char *path = has_looked ? NULL : hvd_variable(HVD_SLATE_VARIABLE);
    char target[64] = "";
    has_looked = true;
    /* In a container, that number is another process. */
    if (!path || readlink(path, target, sizeof target - 1) < 0 || !strstr(target, NAME))
        return slate;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    steward = hvd_variable_number(HVD_STEWARD_VARIABLE);
    if (fd >= 0) {
        slate = map(fd);
        close(fd);
    }
    return slate;
}

void hvd_slate_ring(void)
{
    if (steward > 1)
        kill(steward, SIGCHLD);
}
