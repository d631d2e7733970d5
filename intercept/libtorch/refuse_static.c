/* Refuses a rank whose libtorch cannot be intercepted. Its copies would each train the same model alone. */
#include "shim/base/log.h"
#include "shim/base/symbol.h"
#include "shim/lifecycle/startup.h"

#include <errno.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A program with libtorch linked in is larger than this, and the shells and tools around it are smaller. */
enum { LEAST_BYTES = 16 << 20 };

/* Looks for a class's name, which stripping leaves, in the first object: the executable. */
static int holds_libtorch(struct dl_phdr_info *program, size_t size, void *found)
{
    static const char name[] = "N3c1019UndefinedTensorImplE";
    size_t bytes = 0;
    (void)size;
    for (int i = 0; i < program->dlpi_phnum; i++)
        bytes += program->dlpi_phdr[i].p_type == PT_LOAD ? program->dlpi_phdr[i].p_filesz : 0;
    for (int i = 0; bytes >= LEAST_BYTES && i < program->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &program->dlpi_phdr[i];
        /* NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers */
        const char *start = (const char *)(program->dlpi_addr + part->p_vaddr);
        if (part->p_type == PT_LOAD && part->p_flags & PF_R)
            *(bool *)found |= memmem(start, part->p_filesz, name, sizeof name) != NULL;
    }
    return 1;
}

__attribute__((constructor(HVD_STARTUP_PRIORITY + 1))) static void start_up(void)
{
    const char *why = NULL;
    bool is_static = false;
    if (!hvd_rank_context.job.size)
        return;
    if (!hvd_library_loaded("libtorch_cpu"))
        dl_iterate_phdr(holds_libtorch, &is_static);
#if !defined(__x86_64__)
    else
        why = "is compiled against libtorch, which can be distributed only on x86-64";
#endif
    if (is_static)
        why = "has libtorch linked in statically, where it cannot be intercepted; link it to libtorch.so";
    if (!why)
        return;
    hvd_log(HVD_FATAL, "%s %s", program_invocation_name, why);
    _exit(EXIT_FAILURE);
}
