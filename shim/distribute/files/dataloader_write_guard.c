/* Changes to files while a data set loads samples. While a rank loads only its own samples, its changes
 * fail with EROFS, since the real files would hold only those that rank 0's samples make. */
#include "shim/base/thread.h"
#include "shim/distribute/files/internal.h"

#include <sys/mman.h>
#include <unistd.h>

enum { MOST_DIVERTED = 16 };

static HVD_TLS HvdLoading loading;
static HVD_TLS int changes, diverted_count;
static HVD_TLS struct {
    int fd, to;
} diverted[MOST_DIVERTED];

void hvd_files_loading(int now)
{
    hvd_files_aside((now != HVD_LOADING_NONE) - (loading != HVD_LOADING_NONE));
    changes = 0;
    diverted_count = 0;
    loading = (HvdLoading)now;
}

int hvd_files_has_changed(void)
{
    return changes != 0;
}

bool hvd_files_is_loading(void)
{
    return loading;
}

bool hvd_files_refuses_change(const char *path)
{
    if (!loading || strstr(path, "__pycache__"))
        return false;
    changes++;
    errno = EROFS;
    return loading == HVD_LOADING_OWN;
}

void hvd_files_divert(int fd)
{
    if (diverted_count < MOST_DIVERTED)
        diverted[diverted_count++] = (__typeof__(*diverted)){fd, -1};
}

int hvd_files_take_diverted(int fd)
{
    for (int i = 0; i < diverted_count; i++) {
        if (diverted[i].fd == fd) {
            int to = diverted[i].to;
            diverted[i] = diverted[--diverted_count];
            return to;
        }
    }
    return -1;
}

/* Whether only rank 0's writes to it are kept. That is not so for pipes, for paths under `shared`, or for the
 * shared memory in which a worker passes its batch on. */
static bool is_output(int fd)
{
    char name[PATH_MAX];
    struct stat status;
    return fd == STDOUT_FILENO ||
           (fd != STDERR_FILENO && fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && status.st_nlink &&
            hvd_descriptor_name(fd, name) && !strstr(name, "__pycache__") &&
            !strstr(name, "/dev/shm/torch_"));
}

int hvd_files_before_write(int fd)
{
    if (!loading || !hvd_files_enter())
        return fd;
    int error = errno, to = -1;
    bool counts = is_output(fd);
    for (int i = 0; (counts || fd == STDERR_FILENO) && i < diverted_count; i++) {
        if (diverted[i].fd == fd && diverted[i].to < 0)
            diverted[i].to = memfd_create("hvdshim-output", MFD_CLOEXEC);
        to = diverted[i].fd == fd ? diverted[i].to : to;
    }
    changes += to < 0 && counts;
    errno = error;
    hvd_files_leave();
    return to < 0 ? fd : to;
}
