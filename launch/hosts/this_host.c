/* Whether a host's name or address stands for this machine. */
#include "launch/hosts/hosts.h"
#include "shim/base/env.h"

#include <ifaddrs.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/in.h>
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

bool hvd_host_is_here(const char *host)
{
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, sizeof own - 1);
    size_t length = strlen(host);
    const char *node = hvd_env("SLURMD_NODENAME");
    return !strcasecmp(host, "localhost") || (node && !strcmp(host, node)) ||
           (!strncasecmp(host, own, length) && strchr(".", own[length])) ||
           resolves_to_here(host, AI_NUMERICHOST);
}

bool hvd_host_resolves_to_here(const char *host)
{
    return resolves_to_here(host, 0);
}
