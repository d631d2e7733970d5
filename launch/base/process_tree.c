#include "launch/run/family.h"
#include "shim/base/process.h"
#include "shim/base/waiting.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_GENERATIONS = 64 };

static bool descends(HvdProcess process, int generations)
{
    for (int i = 0; i < generations && process.parent; i++, process = hvd_process_look(process.parent))
        if (process.parent == getpid())
            return true;
    return false;
}

bool hvd_family_has(pid_t pid)
{
    return descends(hvd_process_look(pid), MOST_GENERATIONS);
}

/* The next process under this one, or 0. */
static pid_t next_member(DIR *all, int generations, const char *name, bool *has_name)
{
    for (const struct dirent *entry; all && (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        HvdProcess process = hvd_process_look(pid);
        *has_name = !strcmp(process.name, name) && process.state != 'Z';
        if (descends(process, generations))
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
    for (pid_t pid, *more;
         (pid = next_member(all, generations ? MOST_GENERATIONS : 1, HVD_KEEPER_NAME, &is_keeper));)
        if (!is_keeper && (more = reallocarray(members, count + 1, sizeof *members)))
            (members = more)[count++] = pid;
    for (size_t i = 0; i < count; i++)
        kill(members[i], number);
    free(members);
    if (all)
        closedir(all);
}

bool hvd_family_has_child(const char *name)
{
    bool has_name = false, found = false;
    DIR *all = opendir("/proc");
    while (!found && next_member(all, 1, name, &has_name))
        found = has_name;
    if (all)
        closedir(all);
    return found;
}

uint64_t hvd_family_bytes_written(void)
{
    uint64_t bytes = 0;
    bool is_keeper = false;
    DIR *all = opendir("/proc");
    for (pid_t pid; (pid = next_member(all, MOST_GENERATIONS, HVD_KEEPER_NAME, &is_keeper));)
        bytes += hvd_process_bytes_written(pid);
    if (all)
        closedir(all);
    return bytes;
}

static bool process_awaits(pid_t pid, const struct stat *file)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", (int)pid);
    DIR *threads = opendir(path);
    bool waits = false;
    for (const struct dirent *entry; threads && !waits && (entry = readdir(threads));)
        waits = *entry->d_name != '.' &&
                hvd_thread_awaits((pid_t)strtol(entry->d_name, NULL, 10), file) != HVD_WAITS_NOT;
    if (threads)
        closedir(threads);
    return waits;
}

bool hvd_family_awaits(const struct stat *file)
{
    bool waits = false, is_keeper = false;
    DIR *all = opendir("/proc");
    for (pid_t pid; !waits && (pid = next_member(all, MOST_GENERATIONS, HVD_KEEPER_NAME, &is_keeper));)
        waits = !is_keeper && hvd_process_look(pid).state != 'Z' && process_awaits(pid, file);
    if (all)
        closedir(all);
    return waits;
}
