/* Unix sockets in folders that exist only in a rank's view. Data loaders pass their batches through those. */
#include "intercept/libc/internal.h"

#include <sys/socket.h>
#include <sys/un.h>

typedef int Call(int fd, __CONST_SOCKADDR_ARG address, socklen_t length);

static int call_in_view(Call *call, bool binding, int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    const size_t head = offsetof(struct sockaddr_un, sun_path);
    const struct sockaddr_un *asked = address.__sockaddr_un__;
    struct sockaddr_un found = {.sun_family = AF_UNIX};
    char path[sizeof found.sun_path + 1] = "";
    HvdResolvedPath place;
    if (!asked || length <= head || length > sizeof found || asked->sun_family != AF_UNIX ||
        !*asked->sun_path || !(binding ? hvd_files_enter() : hvd_files_enter_reading()))
        return call(fd, address, length);
    memcpy(path, asked->sun_path, length - head);
    int result =
        binding ? hvd_files_locate_socket(path, &place) : hvd_files_locate(AT_FDCWD, path, 0, &place);
    hvd_files_leave();
    if (result != 0)
        return -1;
    if (place.borrowed || !strcmp(place.path, path))
        return call(fd, address, length);
    if (strlen(place.path) >= sizeof found.sun_path)
        return hvd_refuse(ENAMETOOLONG);
    stpcpy(found.sun_path, place.path);
    return call(fd, &found, sizeof found);
}

HVD_EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    return call_in_view(NEXT(bind), true, fd, address, length);
}

HVD_EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
    return call_in_view(NEXT(connect), false, fd, address, length);
}
