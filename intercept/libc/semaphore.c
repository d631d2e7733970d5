/* Named semaphores. Rank 0 uses the real ones, and every other rank those that it has made for itself. */
#include "intercept/libc/internal.h"

#include <semaphore.h>
#include <stdarg.h>

static bool find_private_name(const char *name, char own[PATH_MAX])
{
    const char *suffix = hvd_files_semaphore_suffix();
    return suffix && snprintf(own, PATH_MAX, "%s.%s", name, suffix) > 0;
}

HVD_EXPORT sem_t *sem_open(const char *name, int flags, ...)
{
    char own[PATH_MAX];
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    unsigned value = flags & O_CREAT ? va_arg(rest, unsigned) : 0;
    va_end(rest);
    if (!find_private_name(name, own))
        return NEXT(sem_open)(name, flags, mode, value);
    sem_t *semaphore = NEXT(sem_open)(own, flags, mode, value);
    /* One that the program has not made belongs to something outside the job, such as a server. */
    return semaphore == SEM_FAILED && errno == ENOENT ? NEXT(sem_open)(name, 0) : semaphore;
}

HVD_EXPORT int sem_unlink(const char *name)
{
    char own[PATH_MAX];
    return NEXT(sem_unlink)(find_private_name(name, own) ? own : name);
}
