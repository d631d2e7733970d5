/* What the files of the libc interceptor share. Outside `distribute`, each function only calls the real one.
 */
#pragma once

#undef _FORTIFY_SOURCE /* its inline wrappers have the names that we define */

#include "shim/base/file_io.h"
#include "shim/base/symbol.h"
#include "shim/distribute/files/files.h"

typedef struct {
    _Alignas(16) void *_Atomic function;
    const char *name;
} HvdNext;

/* The real function behind `wrapper`, which is exported as `symbol`. real_functions.c fills in the entry when
 * the library loads. An earlier call finds libc's without allocating, so an allocator may call us as it
 * starts. */
#define NEXT_OF(wrapper, symbol)                                                   \
    ({                                                                             \
        __attribute__((section("hvd_next"))) static HvdNext next = {NULL, symbol}; \
        (__typeof__(&wrapper))hvd_symbol_real(&next.function, symbol);             \
    })
#define NEXT(name) NEXT_OF(name, #name)

/* Defines the wrapper `name`. If `enter` succeeds it returns the value of `in_view`, whose own libc calls
 * reach the real functions. Otherwise it returns the value of `outside`. */
#define WRAPPER(enter, type, name, parameters, outside, in_view) \
    HVD_EXPORT type name parameters;                             \
    type name parameters                                         \
    {                                                            \
        if (!enter())                                            \
            return outside;                                      \
        type outcome = (in_view);                                \
        hvd_files_leave();                                       \
        return outcome;                                          \
    }
#define INTERPOSE(enter, type, name, parameters, arguments, in_view) \
    WRAPPER(enter, type, name, parameters, NEXT(name) arguments, in_view)
#define READING(...) INTERPOSE(hvd_files_enter_reading, __VA_ARGS__)
#define CHANGING(...) INTERPOSE(hvd_files_enter, __VA_ARGS__)

/* Resolves the path into `place`, and gives the value of `call`. That must only read the file at place.path,
 * since it is repeated if the file changes layers meanwhile. */
#define AT(folder, path, intent, call)                                                                \
    ({                                                                                                \
        HvdResolvedPath place;                                                                        \
        struct stat found;                                                                            \
        __typeof__(call) result = hvd_files_find(folder, path, intent, &place, &found) ? -1 : (call); \
        while (hvd_files_stale(&place))                                                               \
            result = hvd_files_locate(folder, path, intent, &place) ? -1 : (call);                    \
        result;                                                                                       \
    })

#define HERE(path, intent, call) AT(AT_FDCWD, path, intent, call)

static inline unsigned hvd_libc_following(int flags)
{
    return flags & AT_SYMLINK_NOFOLLOW ? HVD_FILE_NOFOLLOW : 0;
}

static inline bool hvd_libc_is_locking(int command)
{
    return command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
}
