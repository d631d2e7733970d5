/* jsrun's command line and rank file. */
#include "launch/base/commands.h"
#include "launch/starter/starter.h"
#include "shim/base/env.h"
#include "shim/base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

/* jsrun's logical CPU numbers count hardware threads. All hosts are assumed to have this host's count. */
static int count_threads_in_core(void)
{
    int count = 0;
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/topology/thread_siblings", "re");
    for (int c; file && (c = getc(file)) != EOF;)
        count += __builtin_popcountl((unsigned long)strtol((char[]){(char)c, '\0'}, NULL, 16));
    if (file)
        fclose(file);
    return count ? count : 1;
}

/* LSF's allocation has a slot for each core. A user's host list has one for each rank, so it cannot tell. */
static int count_cores(const HvdHosts *allocated, const HvdHost *host, int threads)
{
    for (const HvdHost *it = allocated->at; it < allocated->at + allocated->count; it++)
        if (!strcmp(it->name, host->name))
            return it->slots;
    return (int)sysconf(_SC_NPROCESSORS_ONLN) / threads;
}

static void write_ranks(FILE *file, const HvdHosts *hosts)
{
    static HvdHosts allocated;
    if (hvd_allocation_scheduler() == HVD_SCHEDULER_LSF)
        hvd_allocation_read(&allocated, false);
    int threads = count_threads_in_core(), rank = 0;
    fputs("overlapping_rs: allow\ncpu_index_using: logical\n", file);
    for (const HvdHost *host = hosts->at; host < hosts->at + hosts->count; host++) {
        int each = MAX(count_cores(&allocated, host, threads) / host->ranks, 1) * threads;
        fputc('\n', file);
        for (int i = 0; i < host->ranks; i++)
            fprintf(file, "rank: %d: { hostname: %s; cpu: {%d-%d} ; gpu: * ; mem: * }\n", rank++, host->name,
                    i * each, (i + 1) * each - 1);
    }
}

bool hvd_jsrun_prepare(const HvdJob *job, HvdStarter *starter)
{
    char path[PATH_MAX];
    if (!hvd_find_program("jsrun", path)) {
        hvd_log(HVD_FATAL, "starter in [launch] is jsrun, which is not on the path");
        return false;
    }
    const char *folder = hvd_env("TMPDIR");
    snprintf(starter->file, sizeof starter->file, "%s/hvdshim-ranks-XXXXXX", folder ? folder : "/tmp");
    int fd = mkstemp(starter->file);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (file)
        write_ranks(file, &job->hosts);
    if (!file || fclose(file) != 0) {
        hvd_log(HVD_FATAL, "cannot write %s: %s", starter->file, strerror(errno));
        return false;
    }
    hvd_argv_add(&starter->args, "%s", path);
    hvd_argv_add(&starter->args, "--erf_input");
    hvd_argv_add(&starter->args, "%s", starter->file);
    if (*job->config.launch_mpi_args)
        hvd_argv_add(&starter->args, "--smpiargs=%s", job->config.launch_mpi_args);
    return true;
}
