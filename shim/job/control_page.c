#include "shim/job/control_page.h"
#include "shim/base/env.h"
#include "shim/base/file_io.h"
#include "shim/base/log.h"
#include "shim/job/launcher_env.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define NAME "hvdshim-control"

static HvdControlPage *control_page;
static pid_t agent;

static HvdControlPage *map(int fd)
{
    HvdControlPage *page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return page == MAP_FAILED ? NULL : page;
}

HvdControlPage *hvd_control_page_create(void)
{
    int fd = memfd_create(NAME, MFD_CLOEXEC);
    HvdControlPage *page = fd >= 0 && ftruncate(fd, sizeof *page) == 0 ? map(fd) : NULL;
    if (page)
        hvd_env_set(HVD_CONTROL_PAGE_VARIABLE, "/proc/%d/fd/%d", (int)getpid(), fd);
    else
        hvd_log(HVD_FATAL, "cannot share memory with the rank: %s", strerror(errno));
    return page;
}

HvdControlPage *hvd_control_page(void)
{
    static bool has_looked;
    const char *path = has_looked ? NULL : hvd_env(HVD_CONTROL_PAGE_VARIABLE);
    char target[64] = "";
    has_looked = true;
    /* In a container, the pid in the path may belong to another process. */
    if (!path || readlink(path, target, sizeof target - 1) < 0 || !strstr(target, NAME))
        return control_page;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    agent = hvd_env_number(HVD_AGENT_VARIABLE);
    control_page = fd < 0 ? NULL : map(fd);
    hvd_close(fd);
    return control_page;
}

void hvd_control_page_notify_agent(void)
{
    if (agent > 1)
        kill(agent, SIGCHLD);
}
