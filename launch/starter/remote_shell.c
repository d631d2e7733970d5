/* Runs commands on other hosts. The starter is given this program as its remote shell, because the starter
 * could not pass on a path that contains a space. */
#include "launch/base/commands.h"
#include "launch/starter/starter.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/job/identity.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

bool hvd_remote_is_by_shell(const HvdJob *job)
{
    return !job->is_local && !job->by_jsrun && (!job->scheduler || *job->config.launch_remote_shell);
}

static const char *find_shell(const HvdConfig *config)
{
    static const char *const agents[] = {"OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"};
    if (*config->launch_remote_shell)
        return config->launch_remote_shell;
    for (size_t i = 0; i < sizeof agents / sizeof *agents; i++) {
        const char *agent = hvd_env(agents[i]);
        if (agent && !strchr(agent, ':')) /* a value with a colon is Open MPI's list of choices */
            return agent;
    }
    return "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new";
}

const char *hvd_remote_without_user(const char *host)
{
    return strchr(host, '@') ? strrchr(host, '@') + 1 : host;
}

/* Names the variable that holds "user@host" for the remote shell, since some starters drop the user. */
static const char *name_of_login(const char *host, char name[64])
{
    snprintf(name, 64, "_HVDSHIM_SHELL_LOGIN_%" PRIx64, hvd_digest_text(0, hvd_remote_without_user(host)));
    return name;
}

bool hvd_remote_prepare(const HvdJob *job)
{
    const HvdConfig *config = &job->config;
    char name[64];
    for (const HvdHost *host = job->hosts.at; host < job->hosts.at + job->hosts.count; host++)
        if (strchr(host->name, '@'))
            hvd_env_set(name_of_login(host->name, name), "%s", host->name);
    HvdArgv args = {0};
    char key[PATH_MAX];
    if (!hvd_argv_split(&args, find_shell(config)) || !args.count) {
        hvd_log(HVD_FATAL, "remote_shell in [launch] is blank, or has no closing quote");
        return false;
    }
    hvd_env_set(HVD_SHELL_VARIABLE, "%s", find_shell(config));
    if (config->launch_ssh_port)
        hvd_env_set(HVD_SHELL_VARIABLE, "%s -p %d", getenv(HVD_SHELL_VARIABLE), (int)config->launch_ssh_port);
    if (!*config->launch_ssh_identity)
        return true;
    errno = ENAMETOOLONG;
    if (!hvd_identity_expand_path((HvdIdentity){0, 1}, config->launch_ssh_identity, key, sizeof key) ||
        access(key, R_OK) != 0) {
        hvd_log(HVD_FATAL, "cannot read the ssh key %s: %s", key, strerror(errno));
        return false;
    }
    hvd_argv_add_quoted(&args, key);
    hvd_env_set(HVD_SHELL_VARIABLE, "%s -i %s", getenv(HVD_SHELL_VARIABLE), args.at[args.count - 1]);
    return true;
}

int hvd_command_shell(int argc, char **argv)
{
    HvdArgv args = {0};
    char name[64];
    const char *host = hvd_env(name_of_login(argv[0], name)) ? getenv(name) : argv[0];
    if (hvd_host_resolves_to_here(host)) {
        hvd_argv_split(&args, "sh -c 'eval \"$*\"' sh");
    } else {
        hvd_argv_split(&args, getenv(HVD_SHELL_VARIABLE));
        hvd_argv_add(&args, "%s", host);
    }
    for (int i = 1; i < argc; i++)
        hvd_argv_add(&args, "%s", argv[i]);
    hvd_env_unset(HVD_SHELL_VARIABLE);
    execvp(args.at[0], args.at);
    hvd_log(HVD_FATAL, "cannot run %s: %s", args.at[0], strerror(errno));
    return HVD_EXIT_NOT_FOUND;
}
