/* The hosts that Slurm or LSF has given to this job. */
#include "launch/hosts/hosts.h"
#include "shim/base/env.h"
#include "shim/job/launcher_env.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Expands a Slurm pattern such as "rack[1-2]n[01-04,09]". `name` holds `used` bytes of the name so far. */
/* NOLINTNEXTLINE(misc-no-recursion): each level adds to the name */
static bool expand(HvdHosts *hosts, const char *counts, char *name, size_t used, const char *pattern)
{
    size_t plain = strcspn(pattern, "[,");
    const char *close = strchr(pattern + plain, ']');
    if (used + plain >= HVD_HOST_NAME_MAX - 16)
        return hvd_hosts_refuse(hosts, "a name is too long");
    memcpy(name + used, pattern, plain);
    used += plain;
    if (pattern[plain] != '[') {
        int slots = hvd_launcher_tasks_on_node(counts, hosts->entries);
        return hvd_hosts_add(hosts, name, used, slots < 1 ? 1 : slots);
    }
    for (const char *at = pattern + plain; at != close;) {
        int width = (int)strspn(++at, "0123456789");
        char *end = NULL;
        long first = strtol(at, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        if (!close || !width || width > 9 || last < first || last > INT32_MAX || (*end != ',' && *end != ']'))
            return hvd_hosts_refuse(hosts, "cannot read the range in \"%.80s\"", pattern);
        for (long number = first; number <= last; number++)
            if (!expand(hosts, counts, name, used + (size_t)snprintf(name + used, 16, "%0*ld", width, number),
                        close + 1))
                return false;
        at = end;
    }
    return true;
}

static bool read_slurm(HvdHosts *hosts, const char *list)
{
    const char *counts = hvd_env("SLURM_TASKS_PER_NODE");
    while (*list) {
        char name[HVD_HOST_NAME_MAX];
        if (!expand(hosts, counts, name, 0, list))
            return hvd_hosts_refuse(hosts, "SLURM_JOB_NODELIST: %s", hosts->why);
        while (*list && *list != ',')
            list = *list == '[' ? strchr(list, ']') : list + 1;
        list += *list == ',';
    }
    return true;
}

/* Reads LSB_MCPU_HOSTS, which looks like "a 4 b 4". */
static bool read_lsf(HvdHosts *hosts, const char *list)
{
    while (*(list += strspn(list, " "))) {
        size_t length = strcspn(list, " ");
        char *end = NULL;
        long slots = strtol(list + length, &end, 10);
        if (end == list + length)
            hvd_hosts_refuse(hosts, "no number of slots follows \"%.*s\"", (int)length, list);
        if (end == list + length || !hvd_hosts_add(hosts, list, length, slots))
            return hvd_hosts_refuse(hosts, "LSB_MCPU_HOSTS: %s", hosts->why);
        list = end;
    }
    return true;
}

HvdScheduler hvd_allocation_scheduler(void)
{
    if (hvd_env("SLURM_JOB_ID") && hvd_env("SLURM_JOB_NODELIST"))
        return HVD_SCHEDULER_SLURM;
    bool has_hosts = hvd_env("LSB_MCPU_HOSTS") || hvd_env("LSB_DJOB_HOSTFILE");
    return hvd_env("LSB_JOBID") && has_hosts ? HVD_SCHEDULER_LSF : HVD_SCHEDULER_NONE;
}

bool hvd_allocation_read(HvdHosts *hosts, bool has_launch_node)
{
    if (hvd_allocation_scheduler() == HVD_SCHEDULER_SLURM)
        return read_slurm(hosts, hvd_env("SLURM_JOB_NODELIST"));
    const char *list = hvd_env("LSB_MCPU_HOSTS");
    if (!(list ? read_lsf(hosts, list) : hvd_hosts_load(hosts, hvd_env("LSB_DJOB_HOSTFILE"))))
        return false;
    if (has_launch_node && hosts->count > 1 && hosts->at[0].slots == 1 && hosts->at[1].slots > 1)
        hosts->at[0].slots = 0;
    return true;
}
