/* A compiled program may write a sharded tensor straight from its memory. */
#include "intercept/libc/internal.h"
#include "shim/base/pages.h"

#include <sys/socket.h>
#include <sys/uio.h>

static const void *filled(const void *buffer)
{
    void (*fill)(const void *) = atomic_load_explicit(&hvd_pages_fill, memory_order_relaxed);
    if (fill)
        fill(buffer);
    return buffer;
}

HVD_EXPORT ssize_t write(int fd, const void *buffer, size_t bytes)
{
    return NEXT(write)(fd, filled(buffer), bytes);
}

HVD_EXPORT ssize_t pwrite(int fd, const void *buffer, size_t bytes, off_t offset)
{
    return NEXT(pwrite)(fd, filled(buffer), bytes, offset);
}

HVD_EXPORT ssize_t pwrite64(int fd, const void *buffer, size_t bytes, off64_t offset)
{
    return NEXT(pwrite64)(fd, filled(buffer), bytes, offset);
}

HVD_EXPORT ssize_t writev(int fd, const struct iovec *parts, int count)
{
    for (int i = 0; hvd_pages_fill && parts && i < count; i++)
        filled(parts[i].iov_base);
    return NEXT(writev)(fd, parts, count);
}

HVD_EXPORT ssize_t send(int fd, const void *buffer, size_t bytes, int flags)
{
    return NEXT(send)(fd, filled(buffer), bytes, flags);
}

HVD_EXPORT size_t fwrite(const void *buffer, size_t size, size_t count, FILE *file)
{
    return NEXT(fwrite)(filled(buffer), size, count, file);
}
