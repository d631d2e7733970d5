/* Writing to descriptors, and creating folders. */
#include "launch/base/commands.h"

#include <errno.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

bool hvd_write_all(int fd, const char *text, size_t length)
{
    while (length) {
        ssize_t count = write(fd, text, length);
        if (count < 0 && errno == EAGAIN)
            poll(&(struct pollfd){fd, POLLOUT, 0}, 1, -1);
        else if (count < 0 && errno != EINTR)
            return false;
        text += count > 0 ? count : 0;
        length -= count > 0 ? (size_t)count : 0;
    }
    return true;
}

void hvd_make_parents(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')) && slash[1]; *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
}
