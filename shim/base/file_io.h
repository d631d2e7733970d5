/* Helpers for descriptors, links and folders. None allocates, so they are safe in a signal handler, after
 * vfork, and while the program is stuck in malloc. */
#pragma once

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Fails as libc's functions do. */
static inline int hvd_refuse(int error)
{
    errno = error;
    return -1;
}

/* Closes `fd` unless it is negative, and keeps errno. */
static inline void hvd_close(int fd)
{
    int error = errno;
    if (fd >= 0)
        close(fd);
    errno = error;
}

/* These two end their output with a zero byte, and leave it empty if they fail. */
static inline bool hvd_read_text(const char *path, char *text, size_t size)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = fd < 0 ? -1 : read(fd, text, size - 1);
    text[count < 0 ? 0 : count] = '\0';
    hvd_close(fd);
    return count > 0;
}

static inline bool hvd_read_link(const char *path, char target[PATH_MAX])
{
    ssize_t length = readlink(path, target, PATH_MAX - 1);
    target[length < 0 ? 0 : length] = '\0';
    return length >= 0;
}

typedef struct {
    char path[32];
} HvdLink;

/* The link to an open file of this process. Opening it gives a descriptor with an offset of its own. */
static inline HvdLink hvd_descriptor_link(int fd)
{
    HvdLink link;
    snprintf(link.path, sizeof link.path, "/proc/self/fd/%d", fd);
    return link;
}

static inline bool hvd_is_dots(const char *entry)
{
    return !strcmp(entry, ".") || !strcmp(entry, "..");
}

/* Reads a real folder's entries. The caller closes `fd`. If that is -1, there are no entries. */
typedef struct {
    int fd;
    ssize_t at, size;
    _Alignas(struct dirent64) char entries[2048];
} HvdFolder;

static inline HvdFolder hvd_folder_open(const char *path)
{
    return (HvdFolder){.fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
}

/* The next name other than "." and "..", or NULL. It is valid until the next call. */
static inline const char *hvd_folder_next(HvdFolder *folder)
{
    for (;;) {
        if (folder->at >= folder->size) {
            folder->at = 0;
            folder->size = getdents64(folder->fd, folder->entries, sizeof folder->entries);
        }
        if (folder->size <= 0)
            return NULL;
        const struct dirent64 *entry = (const struct dirent64 *)(folder->entries + folder->at);
        folder->at += entry->d_reclen;
        if (!hvd_is_dots(entry->d_name))
            return entry->d_name;
    }
}

/* For the folder /proc/self/fd: the next open descriptor other than the folder's own, or -1. */
static inline int hvd_folder_next_descriptor(HvdFolder *folder)
{
    for (const char *name; (name = hvd_folder_next(folder));) {
        int fd = (int)strtol(name, NULL, 10);
        if (fd != folder->fd)
            return fd;
    }
    return -1;
}
