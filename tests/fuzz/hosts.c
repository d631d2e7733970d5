/* A host file, or a scheduler's list, is refused with a reason, or gives harmless names that can be placed.
 */
#include "launch/hosts/hosts.h"
#include "tests/fuzz/input.h"

static HvdHosts hosts;

static void check(bool valid, bool evenly)
{
    assert(valid || *hosts.why);
    int wanted = valid ? (hvd_hosts_slots(&hosts) + 1) / 2 : 0;
    valid = valid && hvd_hosts_place(&hosts, wanted, evenly);
    for (const HvdHost *host = hosts.at; valid && host < hosts.at + hosts.count; host++) {
        assert(*host->name && *host->name != '-' && !strpbrk(host->name, " \t\n;&|$`'\"\\#=,"));
        assert(host->ranks > 0 && host->ranks <= host->slots && host->slots <= HVD_MOST_SLOTS);
        wanted -= host->ranks;
    }
    assert(!wanted);
    hosts.count = hosts.entries = 0;
    hosts.why[0] = '\0';
}

static void check_allocation(char *job, char *list, char *counts)
{
    char **real = environ, *variables[] = {job, list, counts, NULL};
    environ = variables; /* setenv would keep every value */
    bool valid = !hvd_allocation_scheduler() || hvd_allocation_read(&hosts, true);
    environ = real;
    check(valid, true);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static char list[8192], counts[8192];
    check(hvd_hosts_load(&hosts, as_file(data, size)), false);
    char *text = as_text(data, size), *rest = text, *first = strsep(&rest, "\n");
    snprintf(list, sizeof list, "SLURM_JOB_NODELIST=%s", first);
    snprintf(counts, sizeof counts, "SLURM_TASKS_PER_NODE=%s", rest ? rest : "");
    check_allocation("SLURM_JOB_ID=1", list, counts);
    snprintf(list, sizeof list, "LSB_MCPU_HOSTS=%s", first);
    check_allocation("LSB_JOBID=1", list, NULL);
    free(text);
    return 0;
}
