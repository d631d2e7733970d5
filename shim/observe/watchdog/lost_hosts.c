/* Ends a wait for a host that is cut off.
 *
 * A rank that does not answer may only be busy, or stopped in a debugger. But its host's kernel still
 * acknowledges TCP segments. So during a stall we turn on keepalive for the connections that MPI, Gloo or
 * NCCL has to the other ranks' hosts, and read from the kernel whether they are acknowledged. Nothing here
 * allocates, except for listing the addresses. */
#include "shim/base/digest.h"
#include "shim/base/file_io.h"
#include "shim/observe/watchdog/internal.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/param.h>
#include <sys/socket.h>

#define CHECK_INTERVAL HVD_SECOND

/* Seconds before the first probe and between probes, and how many may go unanswered. */
typedef struct {
    int idle, interval, count;
} Keepalive;

/* MOST_PROBES is the kernel's limit, so that the kernel does not give up before we do. It also marks the
 * sockets that we probe. */
enum { MOST_PROBES = 127, LONGEST_INTERVAL = 32767 };
static const Keepalive kernel_default = {7200, 75, 9};

typedef struct {
    int fd;
    HvdWatchGroup *group;
    const HvdAddress *peer; /* the first rank on the other host */
} Connection;

/* 0 for an address that does not name a host. */
static uint32_t digest_of(const struct sockaddr *address)
{
    const void *bytes = NULL;
    size_t size = sizeof(struct in_addr);
    if (address && address->sa_family == AF_INET)
        bytes = &((const struct sockaddr_in *)address)->sin_addr;
    if (address && address->sa_family == AF_INET6) {
        const struct in6_addr *six = &((const struct sockaddr_in6 *)address)->sin6_addr;
        size = IN6_IS_ADDR_V4MAPPED(six) ? size : sizeof *six;
        bytes = IN6_IS_ADDR_LINKLOCAL(six) ? NULL : six->s6_addr + sizeof *six - size;
    }
    return bytes ? (uint32_t)hvd_digest(0, bytes, size) | 1 : 0;
}

void hvd_lost_hosts_list_addresses(HvdAddress *address)
{
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return;
    size_t count = 0;
    for (const struct ifaddrs *one = all; one && count < sizeof address->ips / sizeof *address->ips;
         one = one->ifa_next)
        count += (address->ips[count] = digest_of(one->ifa_addr)) != 0;
    freeifaddrs(all);
}

static bool has_ip(const HvdAddress *address, uint32_t ip)
{
    for (size_t i = 0; i < sizeof address->ips / sizeof *address->ips; i++)
        if (address->ips[i] == ip)
            return true;
    return false;
}

/* Finds the rank and watch group at the other end. False unless that is another host of the job. If several
 * watch groups have ranks on that host, one that the job cannot do without is preferred. */
static bool identify(Connection *connection)
{
    struct sockaddr_storage name = {0};
    if (getpeername(connection->fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}) != 0)
        return false;
    uint32_t ip = digest_of((struct sockaddr *)&name);
    if (!ip || has_ip(&hvd_watchdog.address, ip))
        return false;
    for (HvdWatchGroup *group = hvd_watchdog.watch_groups; group; group = group->next) {
        const HvdAddress *addresses = group->addresses;
        for (int rank = 0; addresses && rank < group->plan.place.size; rank++) {
            if (has_ip(&addresses[rank], ip) && (!connection->group || !connection->group->plan.is_mortal)) {
                *connection = (Connection){connection->fd, group, &addresses[rank]};
                break;
            }
        }
    }
    return connection->group;
}

typedef bool Visitor(const Connection *connection, const Connection *context);

/* Visits each connection to another host of the job, until `visit` returns true. Returns whether it did. */
static bool each_connection(Visitor *visit, const Connection *context)
{
    HvdFolder descriptors = hvd_folder_open("/proc/self/fd");
    bool found = false;
    for (int fd; !found && (fd = hvd_folder_next_descriptor(&descriptors)) >= 0;) {
        Connection connection = {.fd = fd};
        found = identify(&connection) && visit(&connection, context);
    }
    hvd_close(descriptors.fd);
    return found;
}

static bool is_probed(int fd)
{
    int count = 0;
    return getsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &count, &(socklen_t){sizeof count}) == 0 &&
           count == MOST_PROBES;
}

static void set_keepalive(int fd, Keepalive keepalive)
{
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &keepalive.count, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &keepalive.interval, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &keepalive.idle, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
}

static int64_t timeout(void)
{
    return hvd_watchdog.plan.config->elastic_host_timeout;
}

static bool start_probing(const Connection *connection, const Connection *context)
{
    (void)context;
    int seconds = (int)MIN(MAX(timeout() / HVD_SECOND / 10, 1), LONGEST_INTERVAL);
    if (!is_probed(connection->fd))
        set_keepalive(connection->fd, (Keepalive){seconds, seconds, MOST_PROBES});
    return false;
}

static bool stop_probing(const Connection *connection, const Connection *context)
{
    (void)context;
    if (is_probed(connection->fd))
        set_keepalive(connection->fd, kernel_default);
    return false;
}

/* Needs two unanswered segments, because a single one may still be on its way. */
static bool is_silent(int fd)
{
    struct tcp_info info = {0};
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           info.tcpi_last_ack_recv * HVD_MILLISECOND >= timeout() &&
           info.tcpi_probes + info.tcpi_retransmits > 1;
}

static bool reaches_same_host(const Connection *connection, const Connection *silent)
{
    struct tcp_info info = {0};
    return connection->peer->network == silent->peer->network &&
           getsockopt(connection->fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           info.tcpi_last_ack_recv * HVD_MILLISECOND < timeout();
}

static bool disconnect(const Connection *connection, const Connection *silent)
{
    if (connection->peer->network == silent->peer->network && is_silent(connection->fd))
        shutdown(connection->fd, SHUT_RDWR);
    return false;
}

static bool give_up_if_cut_off(const Connection *connection, const Connection *context)
{
    (void)context;
    /* A firewall may have dropped one idle connection. */
    if (!is_silent(connection->fd) || each_connection(reaches_same_host, connection))
        return false;
    bool stops = connection->group->plan.is_mortal;
    hvd_log(HVD_FATAL,
            "the host of rank %d (%.63s) is down or cut off: it has acknowledged nothing for %.0f s; %s, as "
            "host_timeout in [elastic] asks",
            connection->peer->id, connection->peer->host, hvd_seconds(timeout()),
            stops ? "stopping" : "closing the connections to it");
    if (stops)
        hvd_watchdog_abort(connection->group);
    /* The library then gives the program the error that it has for a dead peer. */
    each_connection(disconnect, connection);
    return true;
}

static bool is_stalled(int64_t now)
{
    int64_t limit = hvd_watchdog.plan.config->stall_warn_after;
    for (const HvdWatchedLog *log = hvd_watchdog.watched_logs; limit && log; log = log->next)
        for (int series = 0; !log->group->plan.on_one_host && series < HVD_SERIES_COUNT; series++)
            if (log->stall_timer[series].since && now - log->stall_timer[series].since >= limit)
                return true;
    return false;
}

void hvd_lost_hosts_check(int64_t now)
{
    static int64_t probing_since, next_check;
    if (!is_stalled(now)) {
        if (probing_since)
            each_connection(stop_probing, NULL);
        probing_since = 0;
        return;
    }
    if (now < next_check)
        return;
    next_check = now + CHECK_INTERVAL;
    if (!probing_since)
        probing_since = now;
    each_connection(start_probing, NULL);
    if (now - probing_since >= timeout() && each_connection(give_up_if_cut_off, NULL))
        probing_since = now;
}
