/* Gives the program's main thread rank 0's clock. A program may stop or log by the time, and logging may
 * gather a tensor, so all ranks must decide alike. Libraries keep their own clock. */
#include "intercept/libtorch/internal.h"

#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <time.h>

enum { MOST_CALLERS = 256 };

static uintptr_t program_begin, program_end;

static int find_program(struct dl_phdr_info *program, size_t size, void *unused)
{
    (void)size, (void)unused;
    for (int i = 0; i < program->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &program->dlpi_phdr[i];
        if (part->p_type == PT_LOAD && part->p_flags & PF_X) {
            program_begin = program->dlpi_addr + part->p_vaddr;
            program_end = program_begin + part->p_memsz;
        }
    }
    return 1;
}

static bool is_shared(uintptr_t caller)
{
    static bool has_looked;
    if (hvd_rank_context.job.size < 2 || !hvd_torch_is_main_thread())
        return false;
    if (!has_looked && hvd_library_loaded("libtorch_cpu") && !hvd_library_loaded("libtorch_python"))
        dl_iterate_phdr(find_program, NULL);
    has_looked = true;
    return caller >= program_begin && caller < program_end && hvd_torch_follows() && hvd_trainer.shards &&
           !hvd_trainer.in_backward;
}

/* A rank takes only the times that rank 0 has read at the same place. */
static int64_t site_of(uintptr_t caller)
{
    static struct {
        uintptr_t caller;
        int64_t site;
    } known[MOST_CALLERS];
    size_t at = caller % MOST_CALLERS;
    for (int tries = 0; tries < MOST_CALLERS && known[at].caller && known[at].caller != caller; tries++)
        at = (at + 1) % MOST_CALLERS;
    if (!known[at].caller) {
        char name[32];
        snprintf(name, sizeof name, "program+0x%" PRIxPTR, caller - program_begin);
        known[at].caller = caller;
        known[at].site = hvd_ok(hvd_site_open(name));
    }
    return known[at].caller == caller ? known[at].site : 0;
}

static int64_t of_rank_0(int64_t value, const void *caller)
{
    if (!is_shared((uintptr_t)caller))
        return value;
    UNSEEN; /* a signal handler may read the clock meanwhile */
    hvd_ok(hvd_readings_clock(&value, site_of((uintptr_t)caller)));
    return value;
}

/* Each host's steady clock has its own origin, which deadlines need. So only elapsed time is rank 0's. */
HVD_INTERPOSE(int64_t, hvd_steady_now, "_ZNSt6chrono3_V212steady_clock3nowEv", void)
{
    static int64_t offset;
    static bool has_offset;
    int64_t own = HVD_NEXT(hvd_steady_now)();
    if (!is_shared((uintptr_t)__builtin_return_address(0)))
        return own;
    int64_t shared = of_rank_0(own, __builtin_return_address(0));
    if (!has_offset && !hvd_ranks_on_one_host())
        offset = own - shared;
    has_offset = true;
    return shared + offset;
}

HVD_INTERPOSE(int64_t, hvd_system_now, "_ZNSt6chrono3_V212system_clock3nowEv", void)
{
    return of_rank_0(HVD_NEXT(hvd_system_now)(), __builtin_return_address(0));
}

HVD_INTERPOSE(time_t, hvd_time, "time", time_t *copy)
{
    time_t seconds = of_rank_0(HVD_NEXT(hvd_time)(NULL), __builtin_return_address(0));
    return copy ? *copy = seconds : seconds;
}
