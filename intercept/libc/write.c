/* write() and its relatives. They fill a sharded tensor's pages as in prefault_buffers.c, and let the view
 * divert what a data set logs while it loads samples. */
#include "intercept/libc/internal.h"
#include "shim/base/prefault_hook.h"

HVD_EXPORT ssize_t write(int fd, const void *buffer, size_t bytes)
{
    hvd_pages_fill_buffer(buffer);
    return NEXT(write)(hvd_files_before_write(fd), buffer, bytes);
}

HVD_EXPORT ssize_t pwrite(int fd, const void *buffer, size_t bytes, off_t offset)
{
    hvd_pages_fill_buffer(buffer);
    return NEXT(pwrite)(hvd_files_before_write(fd), buffer, bytes, offset);
}

HVD_EXPORT ssize_t pwrite64(int fd, const void *buffer, size_t bytes, off64_t offset)
{
    hvd_pages_fill_buffer(buffer);
    return NEXT(pwrite64)(hvd_files_before_write(fd), buffer, bytes, offset);
}

HVD_EXPORT ssize_t writev(int fd, const struct iovec *parts, int count)
{
    hvd_pages_fill_vector(parts, count);
    return NEXT(writev)(hvd_files_before_write(fd), parts, count);
}
