#include "launch/base/process_tree.h"
#include "shim/base/blocked_threads.h"
#include "shim/base/file_io.h"
#include "shim/base/proc_info.h"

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

bool hvd_process_tree_has(pid_t pid)
{
    return descends(hvd_process_look(pid), MOST_GENERATIONS);
}

/* Returns the next descendant of this process, or 0. *has_name says if it is alive and called `name`. */
static pid_t next_member(HvdFolder *all, int generations, const char *name, bool *has_name)
{
    for (const char *entry; (entry = hvd_folder_next(all));) {
        pid_t pid = (pid_t)strtol(entry, NULL, 10);
        HvdProcess process = hvd_process_look(pid);
        *has_name = !strcmp(process.name, name) && process.state != 'Z';
        if (descends(process, generations))
            return pid;
    }
    return 0;
}

void hvd_process_tree_signal(int number, bool generations)
{
    /* List them all first. The children of a process that dies at once would be adopted, and signalled. */
    pid_t *members = NULL;
    size_t count = 0;
    bool is_daemon = false;
    HvdFolder all = hvd_folder_open("/proc");
    for (pid_t pid, *more;
         (pid = next_member(&all, generations ? MOST_GENERATIONS : 1, HVD_CLEANUP_DAEMON_NAME, &is_daemon));)
        if (!is_daemon && (more = reallocarray(members, count + 1, sizeof *members)))
            (members = more)[count++] = pid;
    for (size_t i = 0; i < count; i++)
        kill(members[i], number);
    free(members);
    hvd_close(all.fd);
}

bool hvd_process_tree_has_child(const char *name)
{
    bool has_name = false, found = false;
    HvdFolder all = hvd_folder_open("/proc");
    while (!found && next_member(&all, 1, name, &has_name))
        found = has_name;
    hvd_close(all.fd);
    return found;
}

uint64_t hvd_process_tree_bytes_written(void)
{
    uint64_t bytes = 0;
    bool is_daemon = false;
    HvdFolder all = hvd_folder_open("/proc");
    for (pid_t pid; (pid = next_member(&all, MOST_GENERATIONS, HVD_CLEANUP_DAEMON_NAME, &is_daemon));)
        bytes += hvd_process_bytes_written(pid);
    hvd_close(all.fd);
    return bytes;
}

static bool process_awaits(pid_t pid, const struct stat *file)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", (int)pid);
    HvdFolder threads = hvd_folder_open(path);
    bool waits = false;
    for (const char *entry; !waits && (entry = hvd_folder_next(&threads));)
        waits = hvd_thread_awaits((pid_t)strtol(entry, NULL, 10), file) != HVD_WAITS_NOT;
    hvd_close(threads.fd);
    return waits;
}

bool hvd_process_tree_awaits(const struct stat *file)
{
    bool waits = false, is_daemon = false;
    HvdFolder all = hvd_folder_open("/proc");
    for (pid_t pid;
         !waits && (pid = next_member(&all, MOST_GENERATIONS, HVD_CLEANUP_DAEMON_NAME, &is_daemon));)
        waits = !is_daemon && hvd_process_look(pid).state != 'Z' && process_awaits(pid, file);
    hvd_close(all.fd);
    return waits;
}
