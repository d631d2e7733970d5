/* Gives a rank its share of the host's cores and GPUs, before any framework starts. */
#include "shim/base/env.h"
#include "shim/base/file_io.h"
#include "shim/lifecycle/startup.h"
#include "shim/lifecycle/visible_gpus.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

/* The lowest processor of the same core. */
static int core_of(int cpu)
{
    char path[96], text[16];
    snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    return hvd_read_text(path, text, sizeof text) ? (int)strtol(text, NULL, 10) % CPU_SETSIZE : cpu;
}

/* Finds the CPUs to share out. False if the launcher was told to place the ranks, and has done so. */
static bool find_pool(cpu_set_t *pool)
{
    cpu_set_t parents;
    CPU_ZERO(pool);
    sched_getaffinity(0, sizeof *pool, pool);
    if (sched_getaffinity(hvd_launcher_pid(), sizeof parents, &parents) != 0 || CPU_EQUAL(pool, &parents) ||
        hvd_env("_HVDSHIM_LAUNCH_RANK"))
        return true;
    if (hvd_env("OMPI_MCA_hwloc_base_binding_policy") || hvd_env("OMPI_MCA_rmaps_base_mapping_policy") ||
        hvd_env("SLURM_CPU_BIND_LIST"))
        return false;
    /* Left to itself, Open MPI binds a rank to one core, or to a socket that others have too. */
    if (!hvd_env("OMPI_COMM_WORLD_RANK"))
        return false;
    *pool = parents;
    return true;
}

/* Returns the cores per rank. Shares are equal, since scripts derive their number of workers from them. */
static int share_cores(HvdIdentity host, bool bind)
{
    static short place[CPU_SETSIZE], core[CPU_SETSIZE]; /* a core's place counts from 1 */
    cpu_set_t pool, mine;
    if (!find_pool(&pool))
        host = (HvdIdentity){0, 1};
    short cores = 0;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &pool) && !place[core[cpu] = (short)core_of(cpu)])
            place[core[cpu]] = ++cores;
    int each = cores / host.size;
    CPU_ZERO(&mine);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &pool) && (!each || !bind || (place[core[cpu]] - 1) / each == host.rank))
            CPU_SET(cpu, &mine);
    sched_setaffinity(0, sizeof mine, &mine);
    return MAX(each, 1);
}

void hvd_devices_share(const HvdConfig *config, HvdIdentity host)
{
    static const char *const limits[] = {"OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "MKL_NUM_THREADS",
                                         "OPENBLAS_NUM_THREADS"};
    /* A TensorFlow operation that calls a function blocks its inter-op thread meanwhile. With fewer such
     * threads than a single process would have, a rank could run out of them and hang. */
    cpu_set_t all;
    if (hvd_env_number("TF_NUM_INTEROP_THREADS") < 1 && sched_getaffinity(0, sizeof all, &all) == 0)
        hvd_env_set("TF_NUM_INTEROP_THREADS", "%d", CPU_COUNT(&all) > 1 ? CPU_COUNT(&all) : 2);
    int cores = share_cores(host, config->launch_bind);
    /* MKL and OpenBLAS fall back on OMP_NUM_THREADS, so their variables are only lowered. */
    for (size_t i = 0; i < sizeof limits / sizeof *limits; i++) {
        int asked = hvd_env_number(limits[i]);
        if (asked > cores || (i < 2 && asked < 1))
            hvd_env_set(limits[i], "%d", cores);
    }
    hvd_gpus_share(host);
}
