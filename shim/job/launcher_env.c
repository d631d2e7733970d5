#include "shim/base/launcher.h"
#include "shim/base/digest.h"
#include "shim/base/process.h"
#include "shim/base/variable.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ANCESTORS = 32 };

typedef struct {
    const char *name, *rank, *size, *local_rank, *local_size;
    bool serves_mpi;
    bool names_no_job; /* but the ranks of a host have one ancestor */
} Kind;

/* Where the ancestors do not show which is the innermost, the first counts. */
static const Kind kinds[] = {
    {"hvdshim", "_HVDSHIM_LAUNCH_RANK", "_HVDSHIM_LAUNCH_SIZE", "_HVDSHIM_LAUNCH_RANK",
     "_HVDSHIM_LAUNCH_SIZE", .serves_mpi = false},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
     "JSM_NAMESPACE_LOCAL_SIZE", .serves_mpi = true},
    {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", .serves_mpi = true},
    {"horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE",
     .serves_mpi = false},
    {"torchrun or DeepSpeed", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", .names_no_job = true},
    {"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", true, true},
    {"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
     .serves_mpi = false},
};
enum { KINDS = sizeof kinds / sizeof *kinds };

int hvd_launcher_tasks_on_node(const char *counts, long node)
{
    for (char *end = NULL; counts && *counts >= '0' && *counts <= '9'; counts = end + (*end == ',')) {
        long tasks = strtol(counts, &end, 10), repeats = 1;
        if (!strncmp(end, "(x", 2)) {
            repeats = strtol(end + 2, &end, 10);
            end += *end == ')';
        }
        if (repeats < 1 || tasks > INT32_MAX)
            break;
        if (node < repeats)
            return (int)tasks;
        node -= repeats;
    }
    return -1;
}

static HvdIdentity job_of(const Kind *kind)
{
    HvdIdentity job = {hvd_variable_number(kind->rank), hvd_variable_number(kind->size)};
    return job.rank < 0 || job.rank >= job.size ? (HvdIdentity){0, 0} : job;
}

static HvdIdentity host_of(const Kind *kind)
{
    HvdIdentity host = {hvd_variable_number(kind->local_rank), hvd_variable_number(kind->local_size)};
    if (host.size < 0 && !strcmp(kind->name, "Slurm"))
        host.size =
            hvd_launcher_tasks_on_node(hvd_variable(kind->local_size), hvd_variable_number("SLURM_NODEID"));
    if (host.size < 0 && !strcmp(kind->rank, "RANK"))
        host.size = hvd_variable_number("LOCAL_SIZE"); /* DeepSpeed's */
    return host.rank < 0 || host.rank >= host.size ? (HvdIdentity){0, 0} : host;
}

/* Counts the ancestors that were started with the same variables, and gives the first that was not. */
static int count_wrappers(const Kind *kind, pid_t *launcher)
{
    int count = 0;
    for (*launcher = getppid(); count < MOST_ANCESTORS && hvd_process_shares(*launcher, kind->rank) &&
                                hvd_process_shares(*launcher, kind->size);
         count++)
        *launcher = hvd_process_look(*launcher).parent;
    return count;
}

static bool same(HvdIdentity a, HvdIdentity b)
{
    return a.rank == b.rank && a.size == b.size;
}

/* A wrapper may repeat its launcher's numbers under other names, and `srun --mpi=pmi2` sets two kinds. */
static bool is_echo(const Kind *kind)
{
    for (const Kind *other = kinds; !host_of(kind).size && other < kinds + KINDS; other++)
        if (host_of(other).size && same(job_of(other), job_of(kind)))
            return true;
    return false;
}

static const Kind *innermost(void)
{
    const Kind *best = NULL;
    pid_t launcher = 0;
    for (const Kind *kind = kinds; kind < kinds + KINDS; kind++)
        if (job_of(kind).size && !is_echo(kind) &&
            (!best || count_wrappers(kind, &launcher) < count_wrappers(best, &launcher)))
            best = kind;
    return best;
}

HvdLauncher hvd_launcher_find(void)
{
    const Kind *kind = innermost();
    if (!kind)
        return (HvdLauncher){.job = {0, 1}, .host = {0, 1}};
    HvdLauncher found = {kind->name, job_of(kind), host_of(kind), kind->serves_mpi};
    if (!found.host.size)
        found.host.size = 1;
    found.serves_mpi |= hvd_variable_number("PMIX_RANK") == found.job.rank; /* srun --mpi=pmix */
    for (const Kind *other = kinds; other < kinds + KINDS; other++)
        found.serves_mpi |= other->serves_mpi && same(job_of(other), found.job);
    return found;
}

pid_t hvd_launcher_pid(void)
{
    const Kind *kind = innermost();
    pid_t launcher = getppid();
    if (kind)
        count_wrappers(kind, &launcher);
    return launcher;
}

uint64_t hvd_launcher_job_key(void)
{
    static const char *const names[] = {"_HVDSHIM_LAUNCH_KEY",
                                        "PMIX_NAMESPACE",
                                        "OMPI_MCA_orte_precondition_transports",
                                        "SLURM_JOB_ID",
                                        "SLURM_STEP_ID",
                                        "LSB_JOBID",
                                        "TORCHELASTIC_RESTART_COUNT",
                                        "HOROVOD_GLOO_RENDEZVOUS_PORT"};
    if (hvd_variable(names[0]))
        return hvd_digest_text(0, getenv(names[0]));
    uint64_t key = 0;
    for (size_t i = 1; i < sizeof names / sizeof *names; i++)
        key = hvd_digest_text(key, getenv(names[i]));
    const Kind *kind = innermost();
    for (const Kind *other = kinds; kind && other < kinds + KINDS; other++)
        if (!other->names_no_job && same(job_of(other), job_of(kind)))
            return key;
    pid_t launcher = hvd_launcher_pid();
    return hvd_mix(hvd_mix(key, (uint64_t)launcher), hvd_process_look(launcher).start);
}

void hvd_launcher_excuse(void)
{
    int steward = hvd_variable_number(HVD_STEWARD_VARIABLE);
    if (steward > 1)
        kill(steward, HVD_SIGNAL_FOLLOWING);
}

static const char hidden[] = "_HVDSHIM_HIDDEN_";

/* Moves each variable that starts with `prefix` to a name without its first `dropped` bytes, behind `added`.
 */
static void move_variables(const char *prefix, size_t dropped, const char *added)
{
    for (char **entry = environ; *entry;) {
        char before[256], after[sizeof before + sizeof hidden];
        size_t length = strcspn(*entry, "=");
        if (strncmp(*entry, prefix, strlen(prefix)) != 0 || length >= sizeof before || !(*entry)[length]) {
            entry++;
            continue;
        }
        snprintf(before, sizeof before, "%.*s", (int)length, *entry);
        snprintf(after, sizeof after, "%s%s", added, before + dropped);
        hvd_variable_set(after, "%s", *entry + length + 1);
        hvd_variable_unset(before);
        entry = environ;
    }
}

void hvd_launcher_hide(void)
{
    /* clang-format off */
    static const char *const prefixes[] = {
        "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL", "MV2_COMM_WORLD_", "JSM_NAMESPACE_",
        "SLURM_PROCID=", "SLURM_LOCALID=", "SLURM_NTASKS", "SLURM_NPROCS=", "SLURM_STEP_NUM_TASKS=",
        "RANK=", "WORLD_SIZE=", "LOCAL_RANK=", "LOCAL_WORLD_SIZE=", "GROUP_RANK=", "GROUP_WORLD_SIZE=",
        "ROLE_RANK=", "ROLE_WORLD_SIZE=", "TORCHELASTIC_RUN_ID=", "LOCAL_SIZE=", "CROSS_RANK=", "CROSS_SIZE=",
        "HOROVOD_RANK=", "HOROVOD_SIZE=", "HOROVOD_LOCAL_", "HOROVOD_CROSS_",
        "_HVDSHIM_LAUNCH_", "TF_CONFIG="};
    /* clang-format on */
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        move_variables(prefixes[i], 0, hidden);
}

void hvd_launcher_reveal(void)
{
    move_variables(hidden, strlen(hidden), "");
}
