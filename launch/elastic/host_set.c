#include "launch/elastic/elastic.h"
#include "shim/base/clock.h"
#include "shim/base/log.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define FOR_GOOD INT64_MAX

static HvdBan *ban_of(const HvdRoster *roster, const char *name)
{
    for (size_t i = 0; i < roster->ban_count; i++)
        if (!strcasecmp(roster->bans[i].name, name))
            return &roster->bans[i];
    return NULL;
}

static const HvdHost *find(const HvdHosts *hosts, const char *name)
{
    int index = hvd_hosts_find(hosts, name, strlen(name));
    return index < 0 ? NULL : &hosts->at[index];
}

static bool is_usable(const HvdRoster *roster, const HvdHost *host)
{
    const HvdBan *ban = host ? ban_of(roster, host->name) : NULL;
    return host && host->slots && (!ban || hvd_now() >= ban->until);
}

void hvd_roster_offer(const HvdRoster *roster, HvdHosts *offered)
{
    offered->count = 0;
    for (int i = 0; i < roster->used.count; i++) {
        const HvdHost *host = find(&roster->listed, roster->used.at[i].name);
        if (is_usable(roster, host))
            offered->at[offered->count++] = *host;
    }
    for (const HvdHost *host = roster->listed.at; host < roster->listed.at + roster->listed.count; host++)
        if (is_usable(roster, host) && !find(&roster->used, host->name))
            offered->at[offered->count++] = *host;
}

const HvdHost *hvd_roster_leaver(const HvdRoster *roster)
{
    for (const HvdHost *host = roster->used.at; host < roster->used.at + roster->used.count; host++) {
        const HvdHost *now = find(&roster->listed, host->name);
        if (!now || now->slots < host->ranks)
            return host;
    }
    return NULL;
}

static bool is_last(const HvdRoster *roster, const char *name)
{
    for (const HvdHost *host = roster->listed.at; host < roster->listed.at + roster->listed.count; host++)
        if (is_usable(roster, host) && strcasecmp(host->name, name) != 0)
            return false;
    return true;
}

void hvd_roster_ban(HvdRoster *roster, const HvdConfig *config, const char *name, const char *why)
{
    if (is_last(roster, name))
        return;
    HvdBan *ban = ban_of(roster, name);
    if (!ban) {
        HvdBan *more = reallocarray(roster->bans, roster->ban_count + 1, sizeof *more);
        if (!more)
            return;
        *(ban = &(roster->bans = more)[roster->ban_count++]) = (HvdBan){0};
        snprintf(ban->name, sizeof ban->name, "%s", name);
    }
    ban->length = MAX(config->elastic_cooldown, MIN(2 * ban->length, config->elastic_cooldown_max));
    ban->until = config->elastic_cooldown ? hvd_now() + ban->length : FOR_GOOD;
    if (config->elastic_cooldown)
        hvd_log(HVD_WARNING, "%s is banned for %g s, because %s", name, hvd_seconds(ban->length), why);
    else
        hvd_log(HVD_WARNING, "%s is banned, because %s; with cooldown in [elastic] it could come back", name,
                why);
}

const char *hvd_roster_describe(const HvdHosts *hosts, char text[HVD_HOSTS_WHY_MAX])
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
