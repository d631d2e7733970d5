/* Reading folders. The program holds a real DIR, and the merged listing is kept beside it. */
#include "intercept/libc/internal.h"

enum { MOST_OPEN = 4096 };

typedef struct {
    DIR *_Atomic handle;
    HvdListing listing;
    size_t next;
} Stream;

/* A table without a lock, which a fork could leave held. */
static Stream streams[MOST_OPEN];
static _Atomic int streams_used;

static Stream *stream_of(const DIR *handle)
{
    for (int i = 0, used = streams_used; i < used; i++)
        if (streams[i].handle == handle)
            return &streams[i];
    return NULL;
}

static int attach(DIR *handle, HvdListing listing)
{
    for (int i = 0; i < MOST_OPEN; i++) {
        DIR *none = NULL;
        if (!atomic_compare_exchange_strong(&streams[i].handle, &none, handle))
            continue;
        for (int used = streams_used;
             used <= i && !atomic_compare_exchange_weak(&streams_used, &used, i + 1);)
            continue;
        streams[i].listing = listing;
        streams[i].next = 0;
        return 0;
    }
    hvd_listing_free(&listing);
    return hvd_refuse(EMFILE);
}

static void detach(const DIR *handle)
{
    Stream *stream = handle ? stream_of(handle) : NULL;
    if (!stream)
        return;
    hvd_listing_free(&stream->listing);
    stream->handle = NULL;
}

static DIR *adopt(int fd)
{
    HvdListing listing;
    int error = errno, merged = hvd_files_list(fd, &listing);
    DIR *handle = merged < 0 ? NULL : fdopendir(fd);
    if (!handle && merged > 0)
        hvd_listing_free(&listing);
    if (handle && merged > 0 && attach(handle, listing) != 0) {
        closedir(handle);
        return NULL;
    }
    if (handle)
        errno = error;
    return handle;
}

static DIR *open_folder(const char *path)
{
    if (hvd_files_is_virtual(path))
        return opendir(path);
    int fd = hvd_files_open(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_NONBLOCK | O_CLOEXEC, 0);
    DIR *handle = fd < 0 ? NULL : adopt(fd);
    if (fd >= 0 && !handle)
        close(fd);
    return handle;
}

CHANGING(DIR *, opendir, (const char *path), (path), open_folder(path))
CHANGING(DIR *, fdopendir, (int fd), (fd), adopt(fd))

static void *next_entry(Stream *stream)
{
    return stream->next < stream->listing.count ? stream->listing.entries[stream->next++] : NULL;
}

HVD_EXPORT struct dirent *readdir(DIR *handle)
{
    Stream *stream = stream_of(handle);
    return stream ? next_entry(stream) : NEXT(readdir)(handle);
}

HVD_EXPORT struct dirent64 *readdir64(DIR *handle)
{
    Stream *stream = stream_of(handle);
    return stream ? next_entry(stream) : NEXT(readdir64)(handle);
}

HVD_EXPORT long telldir(DIR *handle)
{
    const Stream *stream = stream_of(handle);
    return stream ? (long)stream->next : NEXT(telldir)(handle);
}

HVD_EXPORT void seekdir(DIR *handle, long position)
{
    Stream *stream = stream_of(handle);
    if (stream)
        stream->next = (size_t)position;
    else
        NEXT(seekdir)(handle, position);
}

HVD_EXPORT void rewinddir(DIR *handle)
{
    HvdListing listing;
    detach(handle);
    NEXT(rewinddir)(handle);
    if (!hvd_files_enter())
        return;
    if (hvd_files_list(dirfd(handle), &listing) > 0)
        attach(handle, listing);
    hvd_files_leave();
}

HVD_EXPORT int closedir(DIR *handle)
{
    detach(handle);
    return NEXT(closedir)(handle);
}
