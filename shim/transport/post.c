/* Nothing here allocates: the program may be stuck in malloc. */
#include "shim/transport/post.h"
#include "shim/base/clock.h"

#include <dirent.h>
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

enum { NAME_BYTES = 64, SENDER_MILLISECONDS = 100 };

/* An abstract name, which is in no file system and goes with its process. */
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
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

/* Such a name has no permissions, so both ends look who is at the other. */
static bool is_ours(int fd, pid_t *pid)
{
    struct ucred peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0)
        return false;
    *pid = peer.pid;
    return peer.uid == geteuid();
}

void hvd_post_open(HvdPost *post, uint64_t key, int rank, const char *parent)
{
    *post = (HvdPost){.key = key, .rank = rank, .listener = attach(true, key, rank)};
    if (parent && snprintf(post->folder, PATH_MAX, "%s/.hvdshim-%" PRIx64, parent, key) >= PATH_MAX)
        post->folder[0] = '\0';
}

HvdDelivery hvd_post_send_near(HvdPost *post, int to, const void *letter, size_t bytes, pid_t *pid)
{
    int fd = attach(false, post->key, to);
    if (fd < 0)
        return errno == ECONNREFUSED ? HVD_POST_NOBODY : HVD_POST_FULL;
    HvdDelivery delivery = !is_ours(fd, pid)                           ? HVD_POST_NOBODY
                           : send(fd, letter, bytes, MSG_NOSIGNAL) < 0 ? HVD_POST_FULL
                                                                       : HVD_POST_SENT;
    close(fd);
    return delivery;
}

size_t hvd_post_receive_near(HvdPost *post, void *letter)
{
    ssize_t bytes = 0;
    for (int fd; bytes <= 0 && (fd = accept4(post->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(fd))
        if (is_ours(fd, &(pid_t){0}) && poll(&(struct pollfd){fd, POLLIN, 0}, 1, SENDER_MILLISECONDS) > 0)
            bytes = recv(fd, letter, HVD_LETTER_BYTES, MSG_DONTWAIT);
    return bytes > 0 ? (size_t)bytes : 0;
}

/* Others may write to the parent. */
static int open_folder(const HvdPost *post)
{
    struct stat status;
    int fd = open(post->folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || (fstat(fd, &status) == 0 && status.st_uid == geteuid()))
        return fd;
    close(fd);
    return -1;
}

/* A letter is the file "to.from.bytes.number". With its size in its name, it needs no renaming to be whole.
 */
HvdDelivery hvd_post_send_far(HvdPost *post, int to, const void *letter, size_t bytes)
{
    if (post->by_mpi)
        return hvd_mpi_post_send(to, letter, bytes);
    char name[NAME_BYTES];
    snprintf(name, sizeof name, "%d.%d.%zu.%u", to, post->rank, bytes, post->written++);
    bool written = false;
    /* A rank that closes may remove the folder in between. */
    for (int attempt = 0; post->folder[0] && !written && attempt < 2; attempt++) {
        mkdir(post->folder, 0700);
        int folder = open_folder(post),
            fd = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
        written = fd >= 0 && write(fd, letter, bytes) == (ssize_t)bytes;
        close(fd);
        close(folder);
    }
    return written ? HVD_POST_SENT : HVD_POST_NOBODY;
}

typedef struct {
    int folder;
    const char *name;
    long to, from, bytes;
} Envelope;

/* Until `visit` returns something other than 0, which is then the result. */
static size_t each_envelope(const HvdPost *post, size_t (*visit)(const HvdPost *, const Envelope *, void *),
                            void *context)
{
    _Alignas(struct dirent64) char entries[4096];
    Envelope envelope = {.folder = open_folder(post)};
    size_t result = 0;
    for (ssize_t size; !result && (size = getdents64(envelope.folder, entries, sizeof entries)) > 0;) {
        for (char *at = entries; !result && at < entries + size; at += ((struct dirent64 *)at)->d_reclen) {
            char *rest = NULL;
            envelope.name = ((struct dirent64 *)at)->d_name;
            envelope.to = strtol(envelope.name, &rest, 10);
            envelope.from = *rest ? strtol(rest + 1, &rest, 10) : -1;
            envelope.bytes = *rest ? strtol(rest + 1, &rest, 10) : 0;
            result = envelope.bytes > 0 ? visit(post, &envelope, context) : 0;
        }
    }
    close(envelope.folder);
    return result;
}

static size_t fetch(const HvdPost *post, const Envelope *envelope, void *letter)
{
    int fd = envelope->to == post->rank ? openat(envelope->folder, envelope->name, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0)
        return 0;
    bool is_whole = read(fd, letter, HVD_LETTER_BYTES) == envelope->bytes;
    close(fd);
    return is_whole && unlinkat(envelope->folder, envelope->name, 0) == 0 ? (size_t)envelope->bytes : 0;
}

size_t hvd_post_receive_far(HvdPost *post, void *letter)
{
    if (post->by_mpi)
        return hvd_mpi_post_receive(letter);
    if (!post->folder[0])
        return 0;
    /* NFS remembers that the folder was missing until its parent is opened. */
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%.*s/", (int)(strrchr(post->folder, '/') - post->folder), post->folder);
    close(open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return each_envelope(post, fetch, letter);
}

static size_t is_unfetched(const HvdPost *post, const Envelope *envelope, void *context)
{
    (void)context;
    return envelope->from == post->rank;
}

static size_t discard(const HvdPost *post, const Envelope *envelope, void *context)
{
    (void)context;
    if (envelope->from == post->rank || envelope->to == post->rank)
        unlinkat(envelope->folder, envelope->name, 0);
    return 0;
}

void hvd_post_close(HvdPost *post, int64_t deadline)
{
    /* A forked child may have the socket too. */
    shutdown(post->listener, SHUT_RDWR);
    close(post->listener);
    post->listener = -1;
    while (hvd_now() < deadline && ((post->by_mpi && hvd_mpi_post_is_sending()) ||
                                    (post->written && each_envelope(post, is_unfetched, NULL))))
        nanosleep(&(struct timespec){0, 2 * HVD_MILLISECOND}, NULL);
    if (!post->folder[0])
        return;
    each_envelope(post, discard, NULL);
    rmdir(post->folder);
}
