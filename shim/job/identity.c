#include "shim/job/identity.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/file_io.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

uint64_t hvd_identity_host(void)
{
    struct utsname names;
    char boot[64];
    uname(&names);
    hvd_read_text("/proc/sys/kernel/random/boot_id", boot, sizeof boot);
    return hvd_digest_text(hvd_digest_text(0, names.nodename), boot);
}

static void publish(const char *variable, int number)
{
    if (hvd_env_number(variable) != number)
        hvd_env_set(variable, "%d", number);
}

void hvd_identity_publish(HvdIdentity identity)
{
    publish("HVDSHIM_RANK", identity.rank);
    publish("HVDSHIM_SIZE", identity.size);
}

static void job_name(char *out, size_t size)
{
    static const char *const variables[] = {"SLURM_JOB_ID", "LSB_JOBID", "PBS_JOBID", "PMIX_NAMESPACE",
                                            "_HVDSHIM_HIDDEN_PMIX_NAMESPACE"};
    for (size_t i = 0; i < sizeof variables / sizeof *variables; i++) {
        const char *name = hvd_env(variables[i]);
        if (name && !strchr(name, '/')) {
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
