/* What the files of the libc interceptor share. Outside `distribute`, each function only calls the real one.
 */
#pragma once

#undef _FORTIFY_SOURCE /* its inline wrappers have the names that we define */

#include "shim/base/symbol.h"
#include "shim/replica/files/files.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    _Alignas(16) void *_Atomic function;
    const char *name;
} HvdNext;

/* next.c. The search does not allocate, so an allocator may call us as it starts. */
void *hvd_libc_find(HvdNext *next);

/* The next definition of `name`. */
#define NEXT(name)                                                                \
    ({                                                                            \
        __attribute__((section("hvd_next"))) static HvdNext next = {NULL, #name}; \
        void *found = atomic_load_explicit(&next.function, memory_order_relaxed); \
        (__typeof__(&name))(found ? found : hvd_libc_find(&next));                \
    })

/* Defines `name`, which gives the value of `in_view` if `enter` lets it in. Calls made there are real ones.
 */
#define INTERPOSE(enter, type, name, parameters, arguments, in_view) \
    HVD_EXPORT type name parameters;                                 \
    type name parameters                                             \
    {                                                                \
        if (!enter())                                                \
            return NEXT(name) arguments;                             \
        type outcome = (in_view);                                    \
        hvd_files_leave();                                           \
        return outcome;                                              \
    }
#define READING(...) INTERPOSE(hvd_files_enter_reading, __VA_ARGS__)
#define CHANGING(...) INTERPOSE(hvd_files_enter, __VA_ARGS__)

/* The value of `call`, which finds the file at place.path and can be repeated. */
#define AT(folder, path, intent, call)                                             \
    ({                                                                             \
        HvdPlace place;                                                            \
        __typeof__(call) result;                                                   \
        do                                                                         \
            result = hvd_files_locate(folder, path, intent, &place) ? -1 : (call); \
        while (hvd_files_stale(&place));                                           \
        result;                                                                    \
    })

#define HERE(path, intent, call) AT(AT_FDCWD, path, intent, call)

static inline unsigned hvd_libc_following(int flags)
{
    return flags & AT_SYMLINK_NOFOLLOW ? HVD_FILE_NOFOLLOW : 0;
}

/* open.c. Call inside the view. */
int hvd_libc_open(int folder, const char *path, int flags, mode_t mode);
