#include "shim/lifecycle/scratch_dirs.h"
#include "shim/base/clock.h"
#include "shim/base/digest.h"
#include "shim/base/env.h"
#include "shim/base/log.h"
#include "shim/base/remove_tree.h"
#include "shim/job/identity.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ROOM_FOR_NAME = 64 };

_Noreturn void hvd_folders_fail(const char *path, const char *key)
{
    hvd_log(HVD_FATAL, "cannot keep the job's files in %s: %s; set %s in [files] to another folder", path,
            strerror(errno), key);
    _exit(EXIT_FAILURE);
}

/* Writes "<canonical folder>/" to `path`, and returns the end of that string. */
static char *find_parent(const char *pattern, const char *key, char path[PATH_MAX])
{
    char expanded[PATH_MAX];
    const char *temporary = hvd_env("TMPDIR");
    if (!*pattern)
        snprintf(expanded, sizeof expanded, "%s",
                 temporary && access(temporary, W_OK) == 0 ? temporary : "/tmp");
    errno = ENAMETOOLONG;
    if (*pattern && !hvd_identity_expand_path((HvdIdentity){0, 1}, pattern, expanded, sizeof expanded))
        hvd_folders_fail(pattern, key);
    if (!realpath(expanded, path) || strlen(path) > PATH_MAX - ROOM_FOR_NAME)
        hvd_folders_fail(expanded, key);
    return stpcpy(path + strlen(path), path[1] ? "/" : "");
}

static void make_root(const char *home, const char *key)
{
    char root[PATH_MAX + ROOM_FOR_NAME];
    snprintf(root, sizeof root, "%s/root", home);
    if (mkdir(root, 0700) != 0 && errno != EEXIST)
        hvd_folders_fail(home, key);
}

void hvd_scratch_create(const HvdConfig *config, char path[PATH_MAX])
{
    stpcpy(find_parent(config->files_scratch_dir, "scratch_dir", path), "hvdshim-XXXXXX");
    if (!mkdtemp(path))
        hvd_folders_fail(path, "scratch_dir");
    make_root(path, "scratch_dir");
}

/* Records this host in a locked folder. Only there does a free lock prove that the folder is unused. */
static void note_host(const char *folder)
{
    char link[PATH_MAX + ROOM_FOR_NAME], host[HOST_NAME_MAX + 1] = "";
    snprintf(link, sizeof link, "%s/host", folder);
    gethostname(host, sizeof host - 1);
    (void)!symlink(host, link); /* another rank may have been first */
}

static int open_lock(const char *folder, int flags)
{
    char lock[PATH_MAX + ROOM_FOR_NAME];
    snprintf(lock, sizeof lock, "%s/lock", folder);
    return open(lock, O_RDWR | O_CLOEXEC | flags, 0600);
}

void hvd_scratch_hold(const char *scratch)
{
    if (flock(open_lock(scratch, O_CREAT), LOCK_SH) == 0)
        note_host(scratch);
}

/* Releases the lock, and removes the folder if `last`. A rename first hides it from late arrivals. */
static void remove_folder(const HvdJournalHold *hold, bool last)
{
    char doomed[PATH_MAX + ROOM_FOR_NAME], lock[PATH_MAX + ROOM_FOR_NAME];
    snprintf(doomed, sizeof doomed, "%s-%d", hold->path, (int)getpid());
    snprintf(lock, sizeof lock, "%s/lock", hold->path);
    struct stat held, named;
    if (last && fstat(hold->lock, &held) == 0 && stat(lock, &named) == 0 && held.st_ino == named.st_ino &&
        rename(hold->path, doomed) == 0)
        hvd_tree_erase(doomed);
    close(hold->lock);
    hvd_tree_erase(doomed); /* NFS keeps a folder while a file in it is open */
}

static void remove_if_abandoned(const char *folder)
{
    char link[PATH_MAX + ROOM_FOR_NAME], noted[HOST_NAME_MAX + 1] = "", host[HOST_NAME_MAX + 1] = "";
    struct stat status;
    snprintf(link, sizeof link, "%s/host", folder);
    gethostname(host, sizeof host - 1);
    if (lstat(folder, &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
        readlink(link, noted, sizeof noted - 1) < 0 || strcmp(noted, host) != 0)
        return;
    HvdJournalHold hold = {.lock = open_lock(folder, 0)};
    stpcpy(hold.path, folder);
    remove_folder(&hold, flock(hold.lock, LOCK_EX | LOCK_NB) == 0);
}

void hvd_folders_remove_abandoned(const char *own)
{
    char path[PATH_MAX];
    int parent = (int)(basename(own) - own);
    snprintf(path, sizeof path, "%.*s", parent, own);
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if ((!fnmatch("hvdshim-??????", entry->d_name, 0) ||
             !fnmatch(".hvdshim-????????????????", entry->d_name, 0)) &&
            snprintf(path + parent, sizeof path - (size_t)parent, "%s", entry->d_name) < ROOM_FOR_NAME)
            remove_if_abandoned(path);
    if (folder)
        closedir(folder);
}

/* Whether the journal was left by an earlier TF_CONFIG job with the same key, whose cleanup daemons were
 * killed. Unlike remove_if_abandoned, this ignores the host's name, which a restarted container may have
 * changed. */
static bool is_left_over(const HvdJournalHold *hold)
{
    char draw[PATH_MAX + ROOM_FOR_NAME];
    struct stat status;
    snprintf(draw, sizeof draw, "%s/draw", hold->path);
    return lstat(draw, &status) == 0 && flock(hold->lock, LOCK_EX | LOCK_NB) == 0;
}

const char *hvd_journal_path(const HvdConfig *config, uint64_t key, bool one_host, char path[PATH_MAX])
{
    bool in_scratch = one_host && !*config->files_journal_dir;
    const char *setting = in_scratch ? "scratch_dir" : "journal_dir";
    const char *parent = *config->files_journal_dir ? config->files_journal_dir : ".";
    char *name = find_parent(in_scratch ? config->files_scratch_dir : parent, setting, path);
    snprintf(name, ROOM_FOR_NAME, ".hvdshim-%016" PRIx64, hvd_mix(key, geteuid()));
    return setting;
}

void hvd_journal_hold(const HvdConfig *config, uint64_t key, bool one_host, HvdJournalHold *hold)
{
    const char *setting = hvd_journal_path(config, key, one_host, hold->path);
    /* Retry, because a rank that has already ended may be removing the folder right now. */
    for (int tries = 0;; tries++) {
        struct stat status;
        if (mkdir(hold->path, 0700) != 0 && errno != EEXIST)
            hvd_folders_fail(hold->path, setting);
        if (lstat(hold->path, &status) == 0 && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid())) {
            errno = EPERM;
            hvd_folders_fail(hold->path, setting);
        }
        hold->lock = open_lock(hold->path, O_CREAT);
        if (hold->lock < 0 && (errno != ENOENT || tries > 100))
            hvd_folders_fail(hold->path, setting);
        if (hold->lock < 0)
            continue;
        if (!tries && is_left_over(hold)) {
            remove_folder(hold, true);
            continue;
        }
        flock(hold->lock, LOCK_SH);
        if (fstat(hold->lock, &status) != 0 || status.st_nlink)
            break;
        close(hold->lock);
    }
    make_root(hold->path, setting);
    note_host(hold->path);
}

void hvd_journal_release(HvdJournalHold *hold, int64_t timeout, bool is_first)
{
    flock(hold->lock, LOCK_UN);
    int64_t deadline = hvd_now() + timeout;
    int result = 0;
    while ((result = flock(hold->lock, LOCK_EX | LOCK_NB)) != 0 && errno == EWOULDBLOCK &&
           hvd_now() < deadline)
        nanosleep(&(struct timespec){0, HVD_MILLISECOND}, NULL);
    remove_folder(hold, result == 0 || (errno != EWOULDBLOCK && is_first));
}

uint64_t hvd_journal_draw(const HvdJournalHold *hold)
{
    char path[PATH_MAX + ROOM_FOR_NAME], text[ROOM_FOR_NAME] = "";
    snprintf(path, sizeof path, "%s/draw", hold->path);
    snprintf(text, sizeof text, "%016" PRIx64, hvd_draw());
    /* A symbolic link is created atomically with its content, so the first process sets the number. */
    if ((symlink(text, path) != 0 && errno != EEXIST) || readlink(path, text, sizeof text - 1) < 0)
        hvd_folders_fail(path, "scratch_dir");
    return strtoull(text, NULL, 16);
}
