/* Reaching other hosts. A starter is given this program as its remote shell, because it could not pass on a
 * path with a space in it. */
#include "launch/commands.h"
#include "launch/run/run.h"
#include "shim/base/digest.h"
#include "shim/base/identity.h"
#include "shim/base/log.h"
#include "shim/base/variable.h"

#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_own(const struct sockaddr *address, const struct ifaddrs *interfaces)
{
    const struct sockaddr_in *four = (const void *)address;
    const struct sockaddr_in6 *six = (const void *)address;
    bool is_four = address->sa_family == AF_INET;
    bool found = is_four && ntohl(four->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    for (const struct ifaddrs *it = interfaces; it; it = it->ifa_next)
        if (it->ifa_addr && it->ifa_addr->sa_family == address->sa_family)
            found |= is_four ? four->sin_addr.s_addr == ((struct sockaddr_in *)it->ifa_addr)->sin_addr.s_addr
                             : IN6_ARE_ADDR_EQUAL(&six->sin6_addr,
                                                  &((struct sockaddr_in6 *)it->ifa_addr)->sin6_addr);
    return found;
}

static bool resolves_to_here(const char *host, int flags)
{
    struct addrinfo *addresses = NULL;
    struct ifaddrs *interfaces = NULL;
    if (getaddrinfo(host, NULL, &(struct addrinfo){.ai_flags = flags}, &addresses) != 0)
        return false;
    bool found = getifaddrs(&interfaces) == 0 && is_own(addresses->ai_addr, interfaces);
    freeifaddrs(interfaces);
    freeaddrinfo(addresses);
    return found;
}

/* It asks no name server, which could take longer than start_timeout. */
bool hvd_remote_is_here(const char *host)
{
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own - 1);
    size_t length = strlen(host);
    const char *node = hvd_variable("SLURMD_NODENAME");
    return !strcasecmp(host, "localhost") || (node && !strcmp(host, node)) ||
           (!strncasecmp(host, own, length) && strchr(".", own[length])) ||
           resolves_to_here(host, AI_NUMERICHOST);
}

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
        const char *agent = hvd_variable(agents[i]);
        if (agent && !strchr(agent, ':')) /* with one, it is Open MPI's list of choices */
            return agent;
    }
    return "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new";
}

const char *hvd_remote_without_user(const char *host)
{
    return strchr(host, '@') ? strrchr(host, '@') + 1 : host;
}

/* Not every starter can carry a user's name, so it waits for the remote shell in a variable. */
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
            hvd_variable_set(name_of_login(host->name, name), "%s", host->name);
    HvdWords words = {0};
    char key[PATH_MAX];
    if (!hvd_words_split(&words, find_shell(config)) || !words.count) {
        hvd_log(HVD_FATAL, "remote_shell in [launch] is blank, or has no closing quote");
        return false;
    }
    hvd_variable_set(HVD_SHELL_VARIABLE, "%s", find_shell(config));
    hvd_variable_set("_HVDSHIM_SHELL_PORT", "%d", (int)config->launch_ssh_port);
    if (!*config->launch_ssh_identity)
        return true;
    errno = ENAMETOOLONG;
    if (!hvd_identity_expand_path((HvdIdentity){0, 1}, config->launch_ssh_identity, key, sizeof key) ||
        access(key, R_OK) != 0) {
        hvd_log(HVD_FATAL, "cannot read the ssh key %s: %s", key, strerror(errno));
        return false;
    }
    hvd_variable_set("_HVDSHIM_SHELL_KEY", "%s", key);
    return true;
}

int hvd_command_shell(int argc, char **argv)
{
    HvdWords words = {0};
    char name[64];
    const char *host = hvd_variable(name_of_login(argv[0], name)) ? getenv(name) : argv[0];
    if (resolves_to_here(host, 0)) {
        hvd_words_split(&words, "sh -c 'eval \"$*\"' sh");
    } else {
        hvd_words_split(&words, getenv(HVD_SHELL_VARIABLE));
        if (hvd_variable_number("_HVDSHIM_SHELL_PORT") > 0) {
            hvd_words_add(&words, "-p");
            hvd_words_add(&words, "%s", getenv("_HVDSHIM_SHELL_PORT"));
        }
        if (hvd_variable("_HVDSHIM_SHELL_KEY")) {
            hvd_words_add(&words, "-i");
            hvd_words_add(&words, "%s", getenv("_HVDSHIM_SHELL_KEY"));
        }
        hvd_words_add(&words, "%s", host);
    }
    for (int i = 1; i < argc; i++)
        hvd_words_add(&words, "%s", argv[i]);
    hvd_variable_unset(HVD_SHELL_VARIABLE);
    execvp(words.at[0], words.at);
    hvd_log(HVD_FATAL, "cannot run %s: %s", words.at[0], strerror(errno));
    return HVD_EXIT_NOT_FOUND;
}
