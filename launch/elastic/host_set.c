/* The hosts of an elastic job: which are listed, which are blacklisted, and which are in use. */
#include "launch/elastic/elastic.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define FOR_GOOD INT64_MAX

static HvdBlacklistEntry *find_entry(const HvdHostSet *set, const char *name)
{
    for (size_t i = 0; i < set->blacklist_count; i++)
        if (!strcasecmp(set->blacklist[i].name, name))
            return &set->blacklist[i];
    return NULL;
}

static const HvdHost *find(const HvdHosts *hosts, const char *name)
{
    int index = hvd_hosts_find(hosts, name, strlen(name));
    return index < 0 ? NULL : &hosts->at[index];
}

static bool is_usable(const HvdHostSet *set, const HvdHost *host)
{
    const HvdBlacklistEntry *entry = host ? find_entry(set, host->name) : NULL;
    return host && host->slots && (!entry || hvd_now() >= entry->until);
}

void hvd_host_set_offer(const HvdHostSet *set, HvdHosts *offered)
{
    offered->count = 0;
    for (int i = 0; i < set->used.count; i++) {
        const HvdHost *host = find(&set->listed, set->used.at[i].name);
        if (is_usable(set, host))
            offered->at[offered->count++] = *host;
    }
    for (const HvdHost *host = set->listed.at; host < set->listed.at + set->listed.count; host++)
        if (is_usable(set, host) && !find(&set->used, host->name))
            offered->at[offered->count++] = *host;
}

const HvdHost *hvd_host_set_find_leaving(const HvdHostSet *set)
{
    for (const HvdHost *host = set->used.at; host < set->used.at + set->used.count; host++) {
        const HvdHost *now = find(&set->listed, host->name);
        if (!now || now->slots < host->ranks)
            return host;
    }
    return NULL;
}

static bool is_last(const HvdHostSet *set, const char *name)
{
    for (const HvdHost *host = set->listed.at; host < set->listed.at + set->listed.count; host++)
        if (is_usable(set, host) && strcasecmp(host->name, name) != 0)
            return false;
    return true;
}

void hvd_host_set_blacklist(HvdHostSet *set, const HvdConfig *config, const char *name, const char *why)
{
    if (is_last(set, name))
        return;
    HvdBlacklistEntry *entry = find_entry(set, name);
    if (!entry) {
        HvdBlacklistEntry *more = reallocarray(set->blacklist, set->blacklist_count + 1, sizeof *more);
        if (!more)
            return;
        *(entry = &(set->blacklist = more)[set->blacklist_count++]) = (HvdBlacklistEntry){0};
        snprintf(entry->name, sizeof entry->name, "%s", name);
    }
    entry->length = MAX(config->elastic_cooldown, MIN(2 * entry->length, config->elastic_cooldown_max));
    entry->until = config->elastic_cooldown ? hvd_now() + entry->length : FOR_GOOD;
    if (config->elastic_cooldown)
        hvd_log(HVD_WARNING, "%s is banned for %g s, because %s", name, hvd_seconds(entry->length), why);
    else
        hvd_log(HVD_WARNING, "%s is banned, because %s; with cooldown in [elastic] it could come back", name,
                why);
}

const char *hvd_host_set_describe(const HvdHosts *hosts, char text[HVD_HOSTS_WHY_MAX])
{
    enum { MOST_NAMED = 8 };
    *text = '\0';
    for (int i = 0; i < hosts->count && i <= MOST_NAMED; i++) {
        size_t used = strlen(text);
        if (i < MOST_NAMED)
            snprintf(text + used, HVD_HOSTS_WHY_MAX - used, "%s%s:%d", i ? ", " : "", hosts->at[i].name,
                     hosts->at[i].ranks);
        else
            snprintf(text + used, HVD_HOSTS_WHY_MAX - used, " and %d more", hosts->count - i);
    }
    return text;
}
