/* A hook for memory that a page fault handler fills on first access. A system call on such memory fails with
 * EFAULT and raises no fault, so code that hands a buffer to the kernel must call the hook first. */
#pragma once

#include <stdatomic.h>
#include <sys/uio.h>

/* NULL until some code creates such memory. The function ignores all other addresses. */
extern void (*_Atomic hvd_pages_fill)(const void *address);

static inline void hvd_pages_fill_buffer(const void *address)
{
    void (*fill)(const void *) = atomic_load_explicit(&hvd_pages_fill, memory_order_relaxed);
    if (fill)
        fill(address);
}

static inline void hvd_pages_fill_vector(const struct iovec *parts, int count)
{
    for (int i = 0; hvd_pages_fill && parts && i < count; i++)
        hvd_pages_fill_buffer(parts[i].iov_base);
}
