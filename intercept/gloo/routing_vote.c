/* Whether a group is routed. Its ranks decide that together, in its first allreduce. */
#include "intercept/gloo/internal.h"
#include "shim/base/log.h"
#include "shim/base/version.h"
#include "shim/replica/seat.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct {
    uint64_t host;
    HvdAddress address;
    bool traces;
    int64_t settings[HVD_KEY_COUNT];
} Card;

/* It can only greet, as ranks on one host need no more. */
typedef struct {
    HvdWire wire;
    HvdGlooGroup *group;
} Wire;

static HvdIdentity job;
static _Atomic size_t buffer_bytes; /* of all groups: each has an engine, for its own rank 0's settings */

void hvd_gloo_group_start(HvdGlooGroup *group)
{
    if (hvd_seat.job.size) {
        hvd_log(HVD_FATAL, HVD_DISTRIBUTED_ALREADY("starts a Gloo process group"));
        _exit(EXIT_FAILURE);
    }
    job = hvd_session_attend(group->identity, "Gloo");
    group->id = job.rank;
    group->config = hvd_session.config;
    if (group->config.intercept_gloo == HVD_INTERCEPT_OFF)
        hvd_gloo_group_decline(group, HVD_PASS_SETTING);
}

void hvd_gloo_group_decline(HvdGlooGroup *group, HvdPassReason reason)
{
    static const char *const warnings[HVD_PASS_COUNT] = {
        [HVD_PASS_LIBRARY] = "this build of PyTorch is laid out in a way that the shim does not know",
        [HVD_PASS_PEER] = "some rank lacks the shim, or has another shim, PyTorch or gloo setting",
    };
    static _Atomic bool warned[HVD_PASS_COUNT];
    reason = group->config.intercept_gloo == HVD_INTERCEPT_ROUTE ? reason : HVD_PASS_SETTING;
    if (warnings[reason] && !atomic_exchange(&warned[reason], true))
        hvd_log(HVD_WARNING, "Gloo's allreduces pass through: %s", warnings[reason]);
    hvd_gloo_group_release(group);
    group->reason = reason;
    group->state = HVD_GLOO_PASSING;
}

static HvdStatus wire_greet(HvdWire *wire, const void *mine, void *all, size_t size)
{
    const HvdGlooGroup *group = ((Wire *)wire)->group;
    hvd_gloo_gather(group->call, group->identity, mine, all, size);
    return HVD_OK;
}

static void wire_destroy(HvdWire *wire)
{
    free(wire);
}

static HvdStatus open_group(HvdGlooGroup *group, const int *hosts, const int *ids)
{
    static const HvdWireOps ops = {.greet = wire_greet, .destroy = wire_destroy};
    group->engine = hvd_engine_create(&group->config, NULL);
    Wire *wire = group->engine ? hvd_allocate(1, sizeof *wire) : NULL;
    if (!wire)
        return HVD_FAILED;
    hvd_engine_be_polite(group->engine);
    *wire = (Wire){{.ops = &ops}, group};
    HvdMembers members = {group->identity.rank, group->identity.size, hosts, ids, group->ledger};
    size_t elsewhere = buffer_bytes;
    hvd_engine_charge(group->engine, elsewhere);
    HvdGroup *opened = hvd_group_open(group->engine, &members, &wire->wire);
    buffer_bytes += group->buffer_bytes = hvd_engine_charge(group->engine, 0) - elsewhere;
    HVD_LOCKED(&hvd_gloo_lock);
    return (group->group = opened) ? hvd_group_settle(opened) : HVD_FAILED;
}

static void gather_number(void *context, int64_t mine, int64_t *all)
{
    const HvdGlooGroup *group = context;
    hvd_gloo_gather(group->call, group->identity, &mine, all, sizeof mine);
}

static void free_cards(Card **cards)
{
    free(*cards);
}

void hvd_gloo_group_form(HvdGlooGroup *group)
{
    int size = group->identity.size, host_count = 0;
    Card mine = {.host = hvd_identity_host(), .address = hvd_address_here(job.rank), .traces = hvd_tracing};
    hvd_config_export(&group->config, mine.settings);
    HVD_FINALLY(free_cards) Card *cards = hvd_allocate((size_t)size, sizeof mine + 2 * sizeof(int));
    if (!cards)
        return;
    hvd_gloo_gather(group->call, group->identity, &mine, cards, sizeof mine);
    hvd_config_import(&group->config, cards->settings);
    int *hosts = (int *)(cards + size), *ids = hosts + size;
    for (int rank = 0; rank < size; rank++) {
        while (cards[hosts[rank]].host != cards[rank].host)
            hosts[rank]++;
        host_count += hosts[rank] == rank;
        ids[rank] = cards[rank].address.id;
    }
    if (size == job.size)
        hvd_session.report.hosts = host_count;

    hvd_circle_introduce(group->circle, &cards->address, sizeof *cards);
    if (host_count > 1 && cards->traces)
        hvd_circle_align_clocks(group->circle, size, gather_number, group);
    bool routes = group->config.intercept_gloo == HVD_INTERCEPT_ROUTE;
    group->compares = hvd_watch_compares(&group->config, !routes);

    bool wanted = routes && host_count == 1 && group->config.engine_shared_memory;
    HvdStatus status = wanted ? open_group(group, hosts, ids) : HVD_DECLINED;
    if (status == HVD_OK)
        group->state = HVD_GLOO_ROUTED;
    else if (status == HVD_DECLINED)
        hvd_gloo_group_decline(group, host_count > 1 ? HVD_PASS_HOSTS
                                      : wanted       ? HVD_PASS_MEMORY
                                                     : HVD_PASS_SETTING);
    if (group->identity.rank == 0)
        hvd_log(HVD_INFO, "version " HVD_VERSION " %s the allreduces of a Gloo group; ranks: %d, hosts: %d",
                status == HVD_OK ? "routes" : "passes on", size, host_count);
}

void hvd_gloo_group_release(HvdGlooGroup *group)
{
    pthread_mutex_lock(&hvd_gloo_lock);
    group->group = NULL;
    pthread_mutex_unlock(&hvd_gloo_lock);
    if (group->engine)
        hvd_engine_destroy(group->engine);
    buffer_bytes -= group->buffer_bytes;
    group->buffer_bytes = 0;
    group->engine = NULL;
}
