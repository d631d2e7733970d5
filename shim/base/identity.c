#include "shim/base/identity.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int number_in(const char *variable)
{
    const char *text = getenv(variable);
    if (!text || !*text)
        return -1;
    char *end = NULL;
    long number = strtol(text, &end, 10);
    return *end || number < 0 || number > INT_MAX ? -1 : (int)number;
}

HvdIdentity hvd_identity_from_launcher(void)
{
    /* Innermost first, because mpirun may run inside a Slurm step. */
    static const char *const launchers[][2] = {
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
        {"PMI_RANK", "PMI_SIZE"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    };
    for (size_t i = 0; i < sizeof launchers / sizeof *launchers; i++) {
        HvdIdentity identity = {number_in(launchers[i][0]), number_in(launchers[i][1])};
        if (identity.rank >= 0 && identity.rank < identity.size)
            return identity;
    }
    return (HvdIdentity){0, 1};
}

static void publish(const char *variable, int number)
{
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    if (number_in(variable) != number)
        setenv(variable, text, 1);
}

void hvd_identity_publish(HvdIdentity identity)
{
    publish("HVDSHIM_RANK", identity.rank);
    publish("HVDSHIM_SIZE", identity.size);
}

static void job_name(char *out, size_t size)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "PMIX_NAMESPACE"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *name = getenv(variables[i]);
        if (name && *name && !strchr(name, '/')) {
            snprintf(out, size, "%s", name);
            return;
        }
    }
    snprintf(out, size, "%d", (int)getpid());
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
