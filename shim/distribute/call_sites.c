/* The lines of the program that collectives come from, for messages and the report. */
#include "shim/distribute/internal.h"

#include <stdio.h>
#include <stdlib.h>

static HvdSite *sites;
static size_t capacity;
static int64_t current; /* the site of the consistency checks from now on */

int64_t hvd_site_open(const char *line)
{
    size_t count = hvd_training.site_count;
    if (count == capacity) {
        HvdSite *more = reallocarray(sites, capacity = 2 * count + 64, sizeof *sites);
        if (!more)
            return hvd_distribute_refuse("out of memory");
        sites = more;
    }
    /* Hosts may have the program in different folders. */
    const char *slash = strrchr(line, '/');
    size_t length = strlen(line), room = sizeof sites->line - 1;
    sites[count] = (HvdSite){.digest = hvd_digest_text(0, slash ? slash + 1 : line)};
    snprintf(sites[count].line, sizeof sites->line, "%s", line + (length > room ? length - room : 0));
    hvd_training_set_sites(sites, count + 1);
    return (int64_t)count + 1;
}

HvdSite *hvd_site(int64_t number)
{
    static HvdSite unknown;
    return number ? &sites[number - 1] : &unknown;
}

void hvd_site_enter(int64_t number)
{
    current = number;
}

int64_t hvd_site_current(void)
{
    return current;
}
