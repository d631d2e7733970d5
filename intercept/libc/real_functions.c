/* Finds libc's own functions. */
#include "intercept/libc/internal.h"

/* The linker marks the ends of the section. */
extern HvdNext first[] __asm__("__start_hvd_next") __attribute__((visibility("hidden")));
extern HvdNext end[] __asm__("__stop_hvd_next") __attribute__((visibility("hidden")));

void *hvd_libc_find(HvdNext *next)
{
    void *function = dlsym(RTLD_NEXT, next->name);
    next->function = function;
    return function;
}

/* Later, dlsym would wipe out the program's dlerror, or might run in a signal handler. */
__attribute__((constructor)) static void find_all(void)
{
    for (HvdNext *next = first; next != end; next++)
        if (!hvd_libc_find(next))
            dlerror();
}
