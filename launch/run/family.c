#include "launch/run/family.h"
#include "shim/base/process.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_GENERATIONS = 64 };

/* The next process under this one, or 0. */
static pid_t next_member(DIR *all, int generations, bool *is_keeper)
{
    for (const struct dirent *entry; all && (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        HvdProcess process = hvd_process_look(pid);
        *is_keeper = !strcmp(process.name, HVD_KEEPER_NAME);
        for (int i = 0; i < generations && process.parent; i++, process = hvd_process_look(process.parent))
            if (process.parent == getpid())
                return pid;
    }
    return 0;
}

void hvd_family_signal(int number, bool generations)
{
    /* All are found first: the children of one that dies at once would count as ours. */
    pid_t *members = NULL;
    size_t count = 0;
    bool is_keeper = false;
    DIR *all = opendir("/proc");
    for (pid_t pid, *more; (pid = next_member(all, generations ? MOST_GENERATIONS : 1, &is_keeper));)
        if (!is_keeper && (more = reallocarray(members, count + 1, sizeof *members)))
            (members = more)[count++] = pid;
    for (size_t i = 0; i < count; i++)
        kill(members[i], number);
    free(members);
    if (all)
        closedir(all);
}

bool hvd_family_has_keeper(void)
{
    bool is_keeper = false, found = false;
    DIR *all = opendir("/proc");
    while (!found && next_member(all, 1, &is_keeper))
        found = is_keeper;
    if (all)
        closedir(all);
    return found;
}
