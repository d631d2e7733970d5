/* A call on a path through syscall() goes to the function of the same name, and so through the view. */
#include "intercept/libc/internal.h"
#include "shim/base/prefault_hook.h"

#include <stdarg.h>
#include <sys/syscall.h>

/* On our processors, a function ignores integer arguments beyond its own. */
typedef int Wrapper(long, ...);

/* The libc functions that take the same arguments as their system calls. */
static Wrapper *wrapper_of(long number)
{
#define SAME(name)   \
    case SYS_##name: \
        return (Wrapper *)(void (*)(void))(name);
    /* clang-format off */
    switch (number) {
    SAME(openat) SAME(statx) SAME(chdir) SAME(truncate) SAME(mkdirat) SAME(unlinkat) SAME(renameat)
    SAME(renameat2) SAME(linkat) SAME(symlinkat) SAME(fchownat)
#ifdef SYS_open
    SAME(open) SAME(creat) SAME(access) SAME(mkdir) SAME(rmdir) SAME(unlink) SAME(rename) SAME(link)
    SAME(symlink) SAME(chmod) SAME(chown) SAME(lchown)
#endif
    default:
        return NULL;
    }
    /* clang-format on */
}

/* Which of the arguments are buffers is not known, and those that the call does not use may hold any address.
 */
static long pass_on(long number, const long word[6])
{
    for (int error = errno, filled = 0;; errno = error) {
        long result = NEXT(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
        if (result != -1 || errno != EFAULT || !hvd_pages_fill || filled == 6)
            return result;
        hvd_pages_fill((const void *)word[filled++]); /* NOLINT(performance-no-int-to-ptr) */
    }
}

/* Like libc's, it reads six arguments whether or not the caller has put the last one on its stack. */
__attribute__((no_sanitize_address)) HVD_EXPORT long syscall(long number, ...)
{
    long word[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++)
        word[i] = va_arg(rest, long);
    va_end(rest);
    Wrapper *wrapper = wrapper_of(number);
    if (!wrapper || !hvd_files_can_enter())
        return pass_on(number, word);
    return wrapper(word[0], word[1], word[2], word[3], word[4]);
}
