/* Calls that hand a buffer to the kernel. If it lies in a sharded libtorch tensor that is not gathered yet,
 * the call would fail with EFAULT, so these wrappers fill its pages first. read() and write.c do the same. */
#include "intercept/libc/internal.h"
#include "shim/base/prefault_hook.h"

#include <aio.h>
#include <sys/socket.h>

/* Any argument or result of these functions fits a register. */
typedef void *Word;

static void fill_message(const struct msghdr *header)
{
    if (header)
        hvd_pages_fill_vector(header->msg_iov, (int)header->msg_iovlen);
}

static void fill_messages(const struct mmsghdr *headers, unsigned count)
{
    for (unsigned i = 0; headers && i < count; i++)
        fill_message(&headers[i].msg_hdr);
}

static void fill_request(const struct aiocb *block)
{
    if (block)
        hvd_pages_fill_buffer((const void *)block->aio_buf);
}

static void fill_requests(const struct aiocb *const *blocks, int count)
{
    for (int i = 0; blocks && i < count; i++)
        fill_request(blocks[i]);
}

/* Defines the wrapper `name`. `fill` is a call on its arguments, which are named a to g. */
#define WRAP(name, fill)                                                                      \
    HVD_EXPORT Word hvd_libc_##name(Word, Word, Word, Word, Word, Word, Word) __asm__(#name); \
    Word hvd_libc_##name(Word a, Word b, Word c, Word d, Word e, Word f, Word g)              \
    {                                                                                         \
        if (hvd_pages_fill)                                                                   \
            fill;                                                                             \
        return NEXT_OF(hvd_libc_##name, #name)(a, b, c, d, e, f, g);                          \
    }
#define BUFFER(name, argument) WRAP(name, hvd_pages_fill_buffer(argument))
#define VECTOR(name) WRAP(name, hvd_pages_fill_vector(b, (int)(intptr_t)c))
#define MESSAGE(name) WRAP(name, fill_message(b))
#define MESSAGES(name) WRAP(name, fill_messages(b, (unsigned)(uintptr_t)c))
#define REQUEST(name) WRAP(name, fill_request(a))

/* clang-format off */
BUFFER(fwrite, a) BUFFER(fwrite_unlocked, a) BUFFER(fread, a) BUFFER(fread_unlocked, a) BUFFER(__fread_chk, a)
BUFFER(pread, b) BUFFER(pread64, b) BUFFER(mq_send, b) BUFFER(getrandom, a)
BUFFER(send, b) BUFFER(sendto, b) BUFFER(recv, b) BUFFER(recvfrom, b)
VECTOR(readv) VECTOR(preadv) VECTOR(preadv64) VECTOR(preadv2) VECTOR(preadv64v2)
VECTOR(pwritev) VECTOR(pwritev64) VECTOR(pwritev2) VECTOR(pwritev64v2) VECTOR(vmsplice)
MESSAGE(sendmsg) MESSAGE(recvmsg) MESSAGES(sendmmsg) MESSAGES(recvmmsg)
REQUEST(aio_write) REQUEST(aio_write64) REQUEST(aio_read) REQUEST(aio_read64)
WRAP(lio_listio, fill_requests(b, (int)(intptr_t)c))
