/* The out-of-band channel's socket and folder. Nothing allocates: the program may be stuck in malloc. */
#include "shim/transport/oob.h"
#include "shim/base/clock.h"
#include "shim/base/file_io.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define FOLDER_PREFIX ".hvdshim-post-"

enum { NAME_BYTES = 64, SENDER_MILLISECONDS = 100, ALL_RANKS = -1 };
/* No process holds the folder, so only its age shows that its job is dead. A message is fetched or withdrawn
 * within seconds. The margin allows for a file server's clock. */
enum { ABANDONED_SECONDS = 600 };

/* Binds or connects to a rank's socket. Its name is abstract: in no file system, and gone at exit. */
static int attach(bool listens, uint64_t key, int rank)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length =
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "hvdshim/%" PRIx64 "/%d", key, rank);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length;
    const struct sockaddr *name = (struct sockaddr *)&address;
    if (fd < 0 || (listens ? bind(fd, name, size) || listen(fd, SOMAXCONN) : connect(fd, name, size)) == 0)
        return fd;
    hvd_close(fd);
    return -1;
}

/* An abstract socket has no permissions, so each end checks that the other belongs to the same user. */
static bool is_ours(int fd, pid_t *pid)
{
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0)
        return false;
    *pid = peer.pid;
    return peer.uid == geteuid();
}

void hvd_oob_open(HvdOob *oob, uint64_t key, int rank, const char *parent)
{
    *oob = (HvdOob){.key = key, .rank = rank, .listener = attach(true, key, rank)};
    if (parent && snprintf(oob->folder, PATH_MAX, "%s/" FOLDER_PREFIX "%" PRIx64, parent, key) >= PATH_MAX)
        oob->folder[0] = '\0';
}

HvdSendStatus hvd_oob_send_near(HvdOob *oob, int to, const void *message, size_t bytes, pid_t *pid)
{
    int fd = attach(false, oob->key, to);
    if (fd < 0)
        return errno == ECONNREFUSED ? HVD_OOB_NOBODY : HVD_OOB_FULL;
    HvdSendStatus status = !is_ours(fd, pid)                            ? HVD_OOB_NOBODY
                           : send(fd, message, bytes, MSG_NOSIGNAL) < 0 ? HVD_OOB_FULL
                                                                        : HVD_OOB_SENT;
    close(fd);
    return status;
}

size_t hvd_oob_receive_near(HvdOob *oob, void *message)
{
    ssize_t bytes = 0;
    for (int fd; bytes <= 0 && (fd = accept4(oob->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(fd))
        if (is_ours(fd, &(pid_t){0}) && poll(&(struct pollfd){fd, POLLIN, 0}, 1, SENDER_MILLISECONDS) > 0)
            bytes = recv(fd, message, HVD_OOB_MESSAGE_BYTES, MSG_DONTWAIT);
    return bytes > 0 ? (size_t)bytes : 0;
}

/* Checks the folder's owner, because other users may be able to write to its parent. */
static int open_folder(const char *path)
{
    struct stat status;
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || (fstat(fd, &status) == 0 && status.st_uid == geteuid()))
        return fd;
    close(fd);
    return -1;
}

/* A message is the file "to.from.bytes.number". The size in the name tells a reader when it is complete. */
HvdSendStatus hvd_oob_send_far(HvdOob *oob, int to, const void *message, size_t bytes, bool is_urgent)
{
    HvdSendStatus status = oob->by_mpi ? hvd_oob_mpi_send(to, message, bytes) : HVD_OOB_NOBODY;
    if (oob->by_mpi && (!is_urgent || hvd_oob_mpi_is_prompt()))
        return status;
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%d.%d.%zu.%u", to, oob->rank, bytes, oob->written++);
    bool written = false;
    /* A rank that finds the folder empty may remove it in between. */
    for (int attempt = 0; oob->folder[0] && !written && attempt < 8; attempt++) {
        mkdir(oob->folder, 0700);
        int folder = open_folder(oob->folder),
            fd = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
        written = fd >= 0 && write(fd, message, bytes) == (ssize_t)bytes;
        close(fd);
        close(folder);
    }
    return written ? HVD_OOB_SENT : status;
}

typedef struct {
    const char *name;
    long to, from, bytes, number;
} MessageFile;

static bool next_message(HvdFolder *folder, MessageFile *file)
{
    while ((file->name = hvd_folder_next(folder))) {
        char *rest = NULL;
        file->to = strtol(file->name, &rest, 10);
        file->from = *rest ? strtol(rest + 1, &rest, 10) : -1;
        file->bytes = *rest ? strtol(rest + 1, &rest, 10) : 0;
        file->number = *rest ? strtol(rest + 1, &rest, 10) : -1;
        if (file->bytes > 0)
            return true;
    }
    return false;
}

/* Takes one complete message for this rank out of the folder. Returns its size, or 0. */
static size_t fetch(const HvdOob *oob, void *message)
{
    HvdFolder folder = {.fd = open_folder(oob->folder)};
    size_t bytes = 0;
    for (MessageFile file; !bytes && next_message(&folder, &file);) {
        int fd = file.to == oob->rank ? openat(folder.fd, file.name, O_RDONLY | O_CLOEXEC) : -1;
        bool is_whole = fd >= 0 && read(fd, message, HVD_OOB_MESSAGE_BYTES) == file.bytes;
        hvd_close(fd);
        if (is_whole && unlinkat(folder.fd, file.name, 0) == 0)
            bytes = (size_t)file.bytes;
    }
    hvd_close(folder.fd);
    return bytes;
}

static int open_parent(const HvdOob *oob)
{
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s/", (int)(strrchr(oob->folder, '/') - oob->folder), oob->folder);
    return open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

size_t hvd_oob_receive_far(HvdOob *oob, void *message, bool reads_folder)
{
    size_t bytes = oob->by_mpi ? hvd_oob_mpi_receive(message) : 0;
    if (bytes || !reads_folder || !oob->folder[0] || (oob->by_mpi && hvd_oob_mpi_is_direct()))
        return bytes;
    /* NFS remembers that the folder was missing until its parent is opened. */
    close(open_parent(oob));
    bytes = fetch(oob, message);
    if (bytes) {
        oob->has_fetched = true;
        rmdir(oob->folder);
    }
    return bytes;
}

void hvd_oob_withdraw(HvdOob *oob, unsigned first, unsigned count)
{
    if (!count || !oob->folder[0])
        return;
    HvdFolder folder = {.fd = open_folder(oob->folder)};
    for (MessageFile file; next_message(&folder, &file);)
        if (file.from == oob->rank && (unsigned)file.number - first < count)
            unlinkat(folder.fd, file.name, 0);
    hvd_close(folder.fd);
    rmdir(oob->folder);
}

/* Deletes the messages from and to `rank`, which may be ALL_RANKS, and the folder if that empties it. */
static void discard(const char *path, int rank)
{
    HvdFolder folder = {.fd = open_folder(path)};
    for (MessageFile file; next_message(&folder, &file);)
        if (rank == ALL_RANKS || file.from == rank || file.to == rank)
            unlinkat(folder.fd, file.name, 0);
    hvd_close(folder.fd);
    rmdir(path);
}

void hvd_oob_remove_leftovers(const HvdOob *oob)
{
    char path[PATH_MAX];
    struct stat status;
    int length = (int)(basename(oob->folder) - oob->folder);
    HvdFolder parent = {.fd = open_parent(oob)};
    for (const char *name; (name = hvd_folder_next(&parent));)
        if (!strncmp(name, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) &&
            snprintf(path, sizeof path, "%.*s%s", length, oob->folder, name) < PATH_MAX &&
            lstat(path, &status) == 0 && status.st_uid == geteuid() &&
            time(NULL) - status.st_mtime >= ABANDONED_SECONDS)
            discard(path, ALL_RANKS);
    hvd_close(parent.fd);
}

static bool has_unfetched(const HvdOob *oob)
{
    HvdFolder folder = {.fd = open_folder(oob->folder)};
    bool any = false;
    for (MessageFile file; !any && next_message(&folder, &file);)
        any = file.from == oob->rank;
    hvd_close(folder.fd);
    return any;
}

void hvd_oob_close(HvdOob *oob, int64_t deadline)
{
    /* shutdown is needed because a forked child may still hold the socket. */
    shutdown(oob->listener, SHUT_RDWR);
    close(oob->listener);
    oob->listener = -1;
    while (hvd_now() < deadline &&
           ((oob->by_mpi && hvd_oob_mpi_is_sending()) || (oob->written && has_unfetched(oob))))
        nanosleep(&(struct timespec){0, 2 * HVD_MILLISECOND}, NULL);
    if (oob->folder[0])
        discard(oob->folder, oob->rank);
}
