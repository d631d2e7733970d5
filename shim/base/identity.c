#include "shim/base/identity.h"
#include "shim/base/digest.h"
#include "shim/base/variable.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

/* Innermost first, because launchers nest. */
static const struct {
    const char *rank, *size, *local_rank, *local_size;
} launchers[] = {
    {"_HVDSHIM_LAUNCH_RANK", "_HVDSHIM_LAUNCH_SIZE", "_HVDSHIM_LAUNCH_RANK", "_HVDSHIM_LAUNCH_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"},
};

void hvd_identity_find_launcher(HvdIdentity *job, HvdIdentity *host)
{
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++) {
        *job = (HvdIdentity){hvd_variable_number(launchers[i].rank), hvd_variable_number(launchers[i].size)};
        if (job->rank < 0 || job->rank >= job->size)
            continue;
        /* Slurm writes "4(x2),3". */
        const char *local_size = hvd_variable(launchers[i].local_size);
        *host = (HvdIdentity){hvd_variable_number(launchers[i].local_rank),
                              local_size ? (int)strtol(local_size, NULL, 10) : 0};
        if (host->rank < 0 || host->rank >= host->size)
            *host = (HvdIdentity){0, 1};
        return;
    }
    *job = *host = (HvdIdentity){0, 1};
}

HvdIdentity hvd_identity_from_launcher(void)
{
    HvdIdentity job, host;
    hvd_identity_find_launcher(&job, &host);
    return job;
}

uint64_t hvd_identity_host(void)
{
    struct utsname names;
    char boot[64] = "";
    uname(&names);
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file) {
        (void)!fgets(boot, sizeof boot, file);
        fclose(file);
    }
    return hvd_digest_text(hvd_digest_text(0, names.nodename), boot);
}

static void publish(const char *variable, int number)
{
    if (hvd_variable_number(variable) != number)
        hvd_variable_set(variable, "%d", number);
}

void hvd_identity_publish(HvdIdentity identity)
{
    publish("HVDSHIM_RANK", identity.rank);
    publish("HVDSHIM_SIZE", identity.size);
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

void hvd_identity_hide(void)
{
    static const char *const prefixes[] = {"OMPI_",
                                           "PMI_",
                                           "PMIX_",
                                           "MPI_LOCAL",
                                           "MV2_COMM_WORLD_",
                                           "SLURM_PROCID=",
                                           "SLURM_LOCALID=",
                                           "SLURM_NTASKS",
                                           "SLURM_NPROCS=",
                                           "SLURM_STEP_NUM_TASKS=",
                                           "_HVDSHIM_LAUNCH_",
                                           "TF_CONFIG="};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        move_variables(prefixes[i], 0, hidden);
}

void hvd_identity_reveal(void)
{
    move_variables(hidden, strlen(hidden), "");
}

static void job_name(char *out, size_t size)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "PMIX_NAMESPACE",
                                            "_HVDSHIM_HIDDEN_PMIX_NAMESPACE"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *name = hvd_variable(variables[i]);
        if (name && !strchr(name, '/')) {
            snprintf(out, size, "%s", name);
            return;
        }
    }
    snprintf(out, size, "%d", (int)getpid());
}

uint64_t hvd_identity_job_key(void)
{
    static const char *const names[] = {"_HVDSHIM_LAUNCH_KEY", "PMIX_NAMESPACE",
                                        "OMPI_MCA_orte_precondition_transports", "SLURM_JOB_ID",
                                        "SLURM_STEP_ID"};
    uint64_t key = 0;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        key = hvd_digest_text(key, getenv(names[i]));
    /* MPICH names no job, but the ranks of a host have one parent. */
    return hvd_variable("MPI_LOCALRANKID") && !hvd_variable(names[0]) ? hvd_mix(key, (uint64_t)getppid())
                                                                      : key;
}

bool hvd_identity_expand_path(HvdIdentity identity, const char *pattern, char *out, size_t size)
{
    const char *home = getenv("HOME");
    char piece[PATH_MAX];
    size_t used = 0;
    out[0] = '\0';
    if (home && !strncmp(pattern, "~/", 2)) {
        used = (size_t)snprintf(out, size, "%s", home);
        pattern++;
    } else if (*pattern != '/' && getcwd(piece, sizeof piece)) {
        used = (size_t)snprintf(out, size, "%s/", piece);
    }
    for (; *pattern && used < size; pattern++) {
        bool escaped = *pattern == '%' && pattern[1];
        pattern += escaped;
        if (escaped && *pattern == 'r')
            snprintf(piece, sizeof piece, "%d", identity.rank);
        else if (escaped && *pattern == 'j')
            job_name(piece, sizeof piece);
        else
            snprintf(piece, sizeof piece, "%c", *pattern);
        used += (size_t)snprintf(out + used, size - used, "%s", piece);
    }
    return used < size;
}
