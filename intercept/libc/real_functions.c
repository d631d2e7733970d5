/* Looks up the real function for every use of NEXT, when the library loads. */
#include "intercept/libc/internal.h"

#include <dlfcn.h>

/* The linker marks the ends of the section. */
extern HvdNext first[] __asm__("__start_hvd_next") __attribute__((visibility("hidden")));
extern HvdNext end[] __asm__("__stop_hvd_next") __attribute__((visibility("hidden")));

/* Later, dlsym would wipe out the program's dlerror, or might run in a signal handler. */
__attribute__((constructor)) static void find_all(void)
{
    for (HvdNext *next = first; next != end; next++) {
        next->function = dlsym(RTLD_NEXT, next->name);
        dlerror(); /* this libc may lack the function */
    }
}
