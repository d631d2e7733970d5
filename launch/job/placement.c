/* Decides where the ranks go: to the named hosts, to the scheduler's allocation, or to this host. */
#include "launch/base/commands.h"
#include "launch/job/job.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/job/launcher_env.h"

#include <string.h>
#include <unistd.h>

static bool names_hosts(const HvdConfig *config)
{
    return *config->launch_hosts || *config->launch_hostfile || *config->elastic_discovery_script;
}

/* The shell of `srun --pty bash` has the variables of one task of several, but the other tasks are idle. */
static bool is_in_slurm_shell(void)
{
    return hvd_env("SLURM_PTY_PORT") && isatty(STDIN_FILENO) && hvd_launcher_pid() != getppid();
}

static bool is_one_of_several(void)
{
    return hvd_launcher_find().job.size > 1 && !is_in_slurm_shell();
}

bool hvd_placement_is_given(const HvdConfig *config, bool flags_place)
{
    HvdLauncher launcher = hvd_launcher_find();
    if (is_one_of_several()) {
        bool could_meet = launcher.serves_mpi || launcher.host.size == launcher.job.size;
        bool joins =
            !flags_place || (config->launch_np == launcher.job.size && !names_hosts(config) && could_meet);
        if (!joins && launcher.job.rank == 0)
            hvd_log(HVD_WARNING,
                    "this is one of %d processes of %s, and each starts a job of its own; for one job, give "
                    "neither -np nor hosts",
                    launcher.job.size, launcher.name);
        return joins;
    }
    bool is_worker = (config->job_mode == HVD_MODE_DISTRIBUTE && hvd_env("TF_CONFIG")) ||
                     hvd_env("DET_ALLOCATION_ID"); /* with one slot, Determined has no launcher */
    return ((launcher.name && !is_in_slurm_shell()) || is_worker) && !hvd_config_names_ranks(config);
}

static bool read_named_hosts(const HvdConfig *config, HvdHosts *hosts)
{
    bool has_list = *config->launch_hosts, has_file = *config->launch_hostfile;
    bool list_is_given = config->given[HVD_KEY_launch_hosts] != HVD_NOT_GIVEN;
    bool file_is_given = config->given[HVD_KEY_launch_hostfile] != HVD_NOT_GIVEN;
    if (*config->elastic_discovery_script && ((has_list && list_is_given) || (has_file && file_is_given)))
        return hvd_hosts_refuse(hosts, "both hosts and a discovery script are given; keep one");
    if (*config->elastic_discovery_script)
        return true;
    if (has_list && has_file && list_is_given == file_is_given)
        return hvd_hosts_refuse(hosts, "both hosts and a host file are given; keep one");
    if (has_list && (list_is_given || !has_file))
        return hvd_hosts_parse(hosts, config->launch_hosts, "hosts");
    char path[PATH_MAX];
    return hvd_identity_expand_path((HvdIdentity){0, 1}, config->launch_hostfile, path, sizeof path)
               ? hvd_hosts_load(hosts, path)
               : hvd_hosts_refuse(hosts, "the host file's path is too long");
}

bool hvd_placement_list(HvdJob *job)
{
    const HvdConfig *config = &job->config;
    HvdHosts *hosts = &job->hosts;
    char path[PATH_MAX];
    int np = (int)config->launch_np;
    /* A process that is one of several tasks may use only its own host, not the whole allocation. */
    bool is_task = is_one_of_several();
    job->scheduler = hvd_allocation_scheduler();
    job->by_jsrun = config->launch_starter == HVD_STARTER_JSRUN ||
                    (config->launch_starter == HVD_STARTER_AUTO && job->scheduler == HVD_SCHEDULER_LSF &&
                     !is_task && hvd_find_program("jsrun", path));
    bool is_allocated = job->is_allocated = !names_hosts(config) && job->scheduler && !is_task;
    if (names_hosts(config) ? !read_named_hosts(config, hosts)
                            : is_allocated && !hvd_allocation_read(hosts, job->by_jsrun))
        return false;
    if (*config->elastic_discovery_script)
        return true;
    if (!hosts->count && !np)
        return hvd_hosts_refuse(hosts, "how many ranks? Give -np N, or set np in [launch]");
    if (!hosts->count && !hvd_hosts_add(hosts, "localhost", strlen("localhost"), np))
        return hvd_hosts_refuse(hosts, "%d ranks are wanted on one host, and the maximum is %d", np,
                                HVD_MOST_SLOTS);
    /* An allocation of one task may have many cores, so allow more ranks than it has slots. */
    if (is_allocated && hosts->count == 1 && np > hosts->at[0].slots && np <= HVD_MOST_SLOTS &&
        !job->by_jsrun)
        hosts->at[0].slots = np;
    return true;
}

bool hvd_placement_fill(HvdJob *job, int ranks)
{
    HvdHosts *hosts = &job->hosts;
    job->size = ranks ? ranks : hvd_hosts_slots(hosts);
    if (!hvd_hosts_place(hosts, job->size, job->is_allocated))
        return false;
    if (is_in_slurm_shell()) /* mpirun's daemons then share the step's cores */
        hvd_env_set("SLURM_OVERLAP", "1");
    job->is_local = !job->by_jsrun;
    for (int i = 0; job->is_local && i < hosts->count; i++)
        job->is_local = hvd_host_is_here(hosts->at[i].name);
    return true;
}
